//! The events on their way to one of the operator's watches.

use std::convert::Infallible;

use bytes::Bytes;
use futures::{Stream, stream};
use tokio::sync::watch;

/// Once this much is unread, no more is taken.
const CAPACITY: usize = 1 << 20;

#[derive(Default)]
struct Contents {
    unread: Vec<u8>,
    is_ended: bool,
}

/// Dropping it ends the stream, after what is unread.
#[derive(Default)]
pub(super) struct Outbox(watch::Sender<Contents>);

impl Outbox {
    pub(super) fn is_full(&self) -> bool {
        self.0.borrow().unread.len() >= CAPACITY
    }

    /// Adds the line that `parts` make up.
    pub(super) fn push(&self, parts: &[&[u8]]) {
        self.0.send_modify(|contents| {
            parts.iter().for_each(|part| contents.unread.extend_from_slice(part));
            contents.unread.push(b'\n');
        });
    }

    pub(super) async fn emptied(&self) {
        let _ = self.0.subscribe().wait_for(|contents| contents.unread.is_empty()).await;
    }

    pub(super) fn stream(&self) -> impl Stream<Item = Result<Bytes, Infallible>> + use<> {
        stream::unfold(self.0.clone(), async |outbox| {
            let _ = outbox
                .subscribe()
                .wait_for(|contents| !contents.unread.is_empty() || contents.is_ended)
                .await;
            let mut taken = Vec::new();
            outbox.send_modify(|contents| taken = std::mem::take(&mut contents.unread));
            (!taken.is_empty()).then(|| (Ok(taken.into()), outbox))
        })
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.0.send_modify(|contents| contents.is_ended = true);
    }
}
