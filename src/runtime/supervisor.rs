//! Every long-lived task runs under this. One that ends, panics or blocks its thread is noticed,
//! which fails `/livez` and makes the replica give up its shards.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::protocol::secs;

/// A task is hung after this many one-second looks that found it in the same poll. Counting looks,
/// not time, keeps a paused process from failing itself when it wakes.
const HUNG_AFTER_LOOKS: u32 = 10;

pub(crate) type Task = AbortOnDropHandle<()>;

#[derive(Default)]
pub(crate) struct Supervisor {
    watched: Mutex<Vec<Watched>>,
    fault: OnceLock<String>,
    broken: CancellationToken,
}

struct Watched {
    name: String,
    /// Counts up on entering and on leaving a poll, so it is odd while one is under way.
    polls: Weak<AtomicU64>,
    last_seen: u64,
    looks: u32,
}

impl Supervisor {
    /// Runs `work`, which must never end, until the returned handle is dropped.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        name: String,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Task {
        let polls = Arc::new(AtomicU64::new(0));
        let watched = Watched { name: name.clone(), polls: Arc::downgrade(&polls), last_seen: 0, looks: 0 };
        self.watched.lock().push(watched);
        let mut work = Box::pin(AssertUnwindSafe(work).catch_unwind());
        let counted = std::future::poll_fn(move |context| {
            polls.fetch_add(1, Ordering::Relaxed);
            let progress = work.poll_unpin(context);
            polls.fetch_add(1, Ordering::Relaxed);
            progress
        });
        let supervisor = Arc::clone(self);
        AbortOnDropHandle::new(tokio::spawn(async move {
            let how = if counted.await.is_ok() { "ended" } else { "panicked" };
            supervisor.fail(format!("task \"{name}\" {how}"));
        }))
    }

    /// Records that only a restart will help.
    pub(crate) fn fail(&self, fault: String) {
        if self.fault.set(fault.clone()).is_ok() {
            tracing::error!(%fault, "this replica is broken: it gives up its shards and fails /livez");
            self.broken.cancel();
        }
    }

    pub(crate) fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    pub(crate) async fn broken(&self) {
        self.broken.cancelled().await;
    }

    pub(crate) async fn look_for_hung_tasks(&self) {
        loop {
            tokio::time::sleep(secs(1)).await;
            self.watched.lock().retain_mut(|task| {
                let Some(polls) = task.polls.upgrade().map(|polls| polls.load(Ordering::Relaxed)) else {
                    return false;
                };
                task.looks = if polls % 2 == 1 && polls == task.last_seen { task.looks + 1 } else { 0 };
                task.last_seen = polls;
                if task.looks >= HUNG_AFTER_LOOKS {
                    self.fail(format!("task \"{}\" is hung", task.name));
                }
                true
            });
        }
    }
}
