//! The threads that decode a long LIST, one for each shard. An allocator gives every thread pages of
//! its own, so a shard's objects lie together, and whole pages are freed when the shard leaves.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::mpsc::{SyncSender, sync_channel};

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::protocol::{Cause, Shard};

/// Beyond this many, shards share threads.
const MOST_THREADS: Shard = 16;

type Job = Box<dyn FnOnce() + Send>;

/// The threads end when this is dropped.
#[derive(Default)]
pub(super) struct Decoders(BTreeMap<Shard, SyncSender<Job>>);

impl Decoders {
    pub(super) async fn run<T: Send + 'static>(
        &mut self,
        shard: Shard,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Cause> {
        let thread = match self.0.entry(shard % MOST_THREADS) {
            Entry::Occupied(running) => running.into_mut(),
            Entry::Vacant(place) => place.insert(start()?),
        };
        let (done, result) = oneshot::channel();
        // The channel has room, because each job is awaited before the next is sent. If the thread has
        // panicked, the job is dropped with `done`, and `result` fails.
        let _ = thread.try_send(Box::new(move || _ = done.send(job())));
        result.await.map_err(|_| Cause::new("decoding panicked"))
    }
}

fn start() -> Result<SyncSender<Job>, Cause> {
    let ((sender, jobs), runtime) = (sync_channel::<Job>(1), Handle::current());
    let work = move || {
        let _in_runtime = runtime.enter();
        jobs.into_iter().for_each(|job| job());
    };
    let started = std::thread::Builder::new().name("decoder".into()).spawn(work);
    started.map(|_| sender).map_err(|error| Cause::new(format!("cannot start a thread: {error}")))
}
