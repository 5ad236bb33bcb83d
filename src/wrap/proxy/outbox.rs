//! The events on their way to one of the operator's watches. It has no limit of its own: whoever fills it
//! must look at [`Outbox::unread`] first.

use std::collections::VecDeque;

use futures::{Stream, stream};
use tokio::sync::watch;

/// Events are gathered in chunks of this size. One growing buffer would be freed in many different sizes,
/// which the allocator could seldom reuse.
const CHUNK: usize = 16 << 10;

#[derive(Default)]
struct Contents {
    chunks: VecDeque<Vec<u8>>,
    unread: usize,
    is_ended: bool,
}

/// Dropping it ends the stream, after what is unread.
#[derive(Default)]
pub(super) struct Outbox(watch::Sender<Contents>);

impl Outbox {
    /// How many bytes the client has not read yet.
    pub(super) fn unread(&self) -> usize {
        self.0.borrow().unread
    }

    /// Adds the event that `parts` make up.
    pub(super) fn push(&self, parts: &[&[u8]]) {
        let length = parts.iter().map(|part| part.len()).sum::<usize>();
        self.0.send_modify(|Contents { chunks, unread, .. }| {
            let with_room = chunks.pop_back_if(|last| last.len() + length <= CHUNK);
            let mut chunk = with_room.unwrap_or_else(|| Vec::with_capacity(length.max(CHUNK)));
            parts.iter().for_each(|part| chunk.extend_from_slice(part));
            chunks.push_back(chunk);
            *unread += length;
        });
    }

    pub(super) async fn emptied(&self) {
        let _ = self.0.subscribe().wait_for(|contents| contents.unread == 0).await;
    }

    /// Each chunk holds only whole events.
    pub(super) fn stream(&self) -> impl Stream<Item = Vec<u8>> + use<> {
        stream::unfold(self.0.clone(), async |outbox| {
            let _ = outbox.subscribe().wait_for(|contents| contents.unread > 0 || contents.is_ended).await;
            let mut taken = None;
            outbox.send_modify(|contents| {
                taken = contents.chunks.pop_front().inspect(|chunk| contents.unread -= chunk.len());
            });
            Some((taken?, outbox))
        })
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.0.send_modify(|contents| contents.is_ended = true);
    }
}
