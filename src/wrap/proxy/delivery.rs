//! The operator's side of a relayed watch: the head of its answer, and the events that it gets.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use tokio::sync::oneshot;

use super::outbox::Outbox;
use super::request::Asked;
use crate::feed::chain::Reader;
use crate::feed::wire::{Event, EventType, Garbled, Page};
use crate::protocol::Ending;
use crate::wrap::encoding::{Encoding, Events};
use crate::wrap::instance::Instance;
use crate::wrap::page::namespace_of_row;
use crate::wrap::refusal::Refusal;

/// When the client has left this many bytes of events unread, the short watch is given up. The next one
/// resumes from the first event that had no room.
pub(super) const MOST_UNREAD: usize = 1 << 20;

type Head = Result<Encoding, Refusal>;

pub(super) struct Delivery {
    pub(super) instance: Arc<Instance>,
    pub(super) outbox: Outbox,
    head: Option<oneshot::Sender<Head>>,
    /// The encoding that the head has promised, once it is sent.
    encoding: Encoding,
    /// Whether the watch that is being read has that encoding too. If not, its first event ends it. An `ERROR`
    /// event, such as a 410, is understood in either.
    is_readable: bool,
    wants_bookmarks: bool,
    wants_tables: bool,
    /// The version of the last event that the client was sent.
    pub(super) got_to: String,
}

impl Delivery {
    pub(super) fn new(instance: Arc<Instance>, asked: &Asked) -> (Self, oneshot::Receiver<Head>) {
        let ((head, answered), outbox) = (oneshot::channel(), Outbox::default());
        let (head, encoding) = (Some(head), Encoding::Json);
        let (wants_bookmarks, wants_tables) = (asked.flag("allowWatchBookmarks"), asked.wants_table());
        let got_to = asked.parameter("resourceVersion");
        (
            Self {
                instance,
                outbox,
                head,
                encoding,
                is_readable: true,
                wants_bookmarks,
                wants_tables,
                got_to,
            },
            answered,
        )
    }

    /// `None` until the head is sent.
    pub(super) fn encoding(&self) -> Option<Encoding> {
        self.head.is_none().then_some(self.encoding)
    }

    /// Sends the head of the answer, unless that has been done. Returns whether the head says `encoding`.
    pub(super) fn send_head(&mut self, encoding: Encoding) -> bool {
        if let Some(head) = self.head.take() {
            self.encoding = encoding;
            let _ = head.send(Ok(encoding));
        }
        self.encoding == encoding
    }

    /// Answers with an HTTP error or, if the head has been sent already, sends it as an `ERROR` event.
    pub(super) fn refuse(&mut self, refusal: Refusal) {
        match self.head.take() {
            Some(head) => _ = head.send(Err(refusal)),
            None => self.outbox.push(&[&self.encoding.error(&refusal.status())]),
        }
    }

    fn shows(&self, event: &Event<'_>) -> bool {
        let view = &self.instance.view;
        let of_row =
            (self.wants_tables && view.is_sharded()).then(|| namespace_of_row(event.bytes)).flatten();
        view.shows(of_row.as_deref().unwrap_or(&event.meta.namespace))
    }

    pub(super) fn send_too_old(&mut self) {
        self.send_head(Encoding::Json);
        self.outbox.push(&[&self.encoding.too_old()]);
    }

    pub(super) fn send_added(&mut self, page: &Page, item: &Bytes) {
        self.outbox.push(&[&page.added(item)]);
        self.got_to = page.skim(item).unwrap_or_default().resource_version.into_owned();
    }

    pub(super) fn send_end_of_list(&mut self, page: &Page, kind: &str) {
        self.outbox.push(&[&page.end_of_list(kind)]);
        self.got_to.clone_from(&page.version);
    }
}

impl Reader for Delivery {
    type Events = Events;

    fn begin(&mut self, head: &HeaderMap) -> Events {
        self.is_readable = self.send_head(Encoding::of(head));
        Events::new(Encoding::of(head))
    }

    fn take(&mut self, event: Event<'_>, advance: impl FnOnce()) -> Result<(), Ending> {
        if !self.is_readable {
            return Err(Garbled.into());
        }
        let is_bookmark = event.r#type == EventType::Bookmark;
        let is_wanted = if is_bookmark { self.wants_bookmarks } else { self.shows(&event) };
        if is_wanted {
            if self.outbox.unread() >= MOST_UNREAD {
                return Err(Ending::Interrupted);
            }
            self.outbox.push(&[event.bytes, self.encoding.ending()]);
            self.got_to = event.meta.resource_version.into_owned();
        }
        advance();
        Ok(())
    }
}
