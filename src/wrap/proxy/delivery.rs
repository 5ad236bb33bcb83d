//! The operator's side of a relayed watch: the head of its answer, and the events that it gets.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::outbox::Outbox;
use crate::feed::wire::{EventType, Meta};
use crate::wrap::chain::Reader;
use crate::wrap::encoding::Encoding;
use crate::wrap::instance::Instance;
use crate::wrap::page::Page;
use crate::wrap::refusal::Refusal;

/// With this many bytes of events unread, a window is given up.
pub(super) const MOST_UNREAD: usize = 1 << 20;

type Head = Result<Encoding, Refusal>;

pub(super) struct Delivery {
    pub(super) instance: Arc<Instance>,
    pub(super) outbox: Outbox,
    head: Option<oneshot::Sender<Head>>,
    /// That of the head, once it is sent.
    encoding: Encoding,
    wants_bookmarks: bool,
    /// The version of the last event that it was sent.
    pub(super) got_to: String,
}

impl Delivery {
    pub(super) fn new(
        instance: Arc<Instance>,
        wants_bookmarks: bool,
        got_to: String,
    ) -> (Self, oneshot::Receiver<Head>) {
        let ((head, answered), outbox) = (oneshot::channel(), Outbox::default());
        (
            Self { instance, outbox, head: Some(head), encoding: Encoding::Json, wants_bookmarks, got_to },
            answered,
        )
    }

    /// `None` until the head is sent.
    pub(super) fn encoding(&self) -> Option<Encoding> {
        self.head.is_none().then_some(self.encoding)
    }

    /// Returns false if it is too late for that.
    pub(super) fn refuse(&mut self, refusal: Refusal) -> bool {
        self.head.take().map(|head| _ = head.send(Err(refusal))).is_some()
    }

    pub(super) fn send_too_old(&mut self) {
        self.begin(Encoding::Json);
        self.outbox.push(&[&self.encoding.too_old()]);
    }

    pub(super) fn send_added(&mut self, page: &Page, item: &Bytes) {
        self.outbox.push(&[&page.added(item)]);
        self.got_to = page.skim(item).unwrap_or_default().resource_version.into_owned();
    }

    pub(super) fn send_end_of_list(&mut self, page: &Page) {
        self.outbox.push(&[&page.end_of_list()]);
        self.got_to.clone_from(&page.version);
    }
}

impl Reader for Delivery {
    /// The first encoding stands.
    fn begin(&mut self, encoding: Encoding) -> bool {
        if let Some(head) = self.head.take() {
            self.encoding = encoding;
            let _ = head.send(Ok(encoding));
        }
        self.encoding == encoding
    }

    fn take(&mut self, event_type: EventType, meta: &Meta<'_>, event: &[u8]) -> bool {
        let is_bookmark = event_type == EventType::Bookmark;
        let is_for_it =
            if is_bookmark { self.wants_bookmarks } else { self.instance.view.shows(&meta.namespace) };
        if is_for_it && self.outbox.unread() >= MOST_UNREAD {
            return false;
        }
        if is_for_it {
            self.outbox.push(&[event, self.encoding.ending()]);
            meta.resource_version.as_ref().clone_into(&mut self.got_to);
        }
        true
    }
}
