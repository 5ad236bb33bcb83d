//! Whether the API server enforces the deadlines of writes.
//!
//! A write tells the server its time-out, which runs from when the head arrives. The network may hold a write up for
//! any time before that. So the head goes alone, with `Expect: 100-continue`. The server's "100" shows that its clock
//! is running, and only then is the body sent. A proxy that says "100" by itself voids this, and one that passes no
//! "100" on would let no write through.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{Method, StatusCode};
use tokio::sync::Notify;

use super::rights::{REVIEWS, unreadable};
use crate::client::{Failure, Handshake, Pool, request};
use crate::protocol::{Moment, secs};
use crate::runtime::ring_link::RingLink;

/// A proxy can be put in the way, or taken out, while a replica runs.
const CHECK_EVERY: Duration = secs(600);

#[derive(Default)]
pub(crate) struct Deadlines {
    are_void: AtomicBool,
    /// A write has had no "100".
    pub(super) doubt: Notify,
}

impl Deadlines {
    pub(crate) fn are_void(&self) -> bool {
        self.are_void.load(Ordering::Relaxed)
    }

    pub(crate) async fn check_for_ever(&self, pool: Pool, ring: &RingLink) {
        loop {
            let found = ask(&pool, ring).await;
            if let Some(are_void) = found.filter(|&it| self.are_void.swap(it, Ordering::Relaxed) != it) {
                match are_void {
                    true => {
                        tracing::warn!("a proxy voids `Expect: 100-continue`, so a crash is taken over later")
                    }
                    false => tracing::info!("the API server enforces the deadlines of writes again"),
                }
                ring.wake();
            }
            tokio::time::sleep(secs(2)).await;
            let next = if found.is_some() { CHECK_EVERY } else { ring.timing().period * 2 };
            let _ = tokio::time::timeout(next, self.doubt.notified()).await;
        }
    }
}

/// Whether they are void, or `None` if that cannot be told.
/// Everybody may post an access review, and it changes nothing.
async fn ask(pool: &Pool, ring: &RingLink) -> Option<bool> {
    let deadline = || Moment::now() + ring.timing().write_timeout() + ring.timing().read_delay();
    let plain = unreadable(Method::POST, REVIEWS);
    let (handshake, mut expecting) = (Handshake::default(), plain.clone());
    handshake.attach(&mut expecting);
    let answer = tokio::select! {
        biased;
        () = handshake.invited() => return Some(true),
        answer = pool.call(expecting, deadline()) => answer.map(|answer| answer.status()),
    };
    match answer {
        Ok(StatusCode::UNSUPPORTED_MEDIA_TYPE) => Some(false),
        Ok(StatusCode::EXPECTATION_FAILED) => Some(true),
        // Something waits for the body, unless the server merely does not answer just now.
        Err(Failure::Deadline) => {
            let sent = Moment::now();
            let is_answered =
                pool.call(plain, deadline()).await.is_ok() && Moment::now().since(sent) < secs(1);
            if !is_answered {
                return None;
            }
            let (handshake, mut again) = (Handshake::default(), request(Method::POST, REVIEWS, "?"));
            handshake.attach(&mut again);
            tokio::select! {
                biased;
                () = handshake.invited() => None,
                answer = pool.call(again, deadline()) => matches!(answer, Err(Failure::Deadline)).then_some(true),
            }
        }
        _ => None,
    }
}
