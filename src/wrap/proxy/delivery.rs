//! The operator's side of a relayed watch: the head of its answer, and the events that it gets.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::outbox::Outbox;
use super::pages::Page;
use crate::feed::skim;
use crate::feed::wire::{EventType, Meta};
use crate::wrap::chain::Reader;
use crate::wrap::encoding::Encoding;
use crate::wrap::instance::Instance;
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

#[derive(Deserialize)]
struct Typed {
    kind: Option<IgnoredAny>,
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

    pub(super) fn send_added(&mut self, page: &Page, item: &[u8]) {
        // The objects in a list of a built-in kind do not say what they are.
        let opening = match serde_json::from_slice(item) {
            Ok(Typed { kind: Some(_) }) => "{".into(),
            _ => format!(r#"{{"kind":{},"apiVersion":{},"#, json!(kind_in(page)), json!(page.api_version)),
        };
        let fields = item.get(1..).unwrap_or_default();
        self.outbox.push(&[br#"{"type":"ADDED","object":"#, opening.as_bytes(), fields, b"}\n"]);
        self.got_to = skim(item).unwrap_or_default().resource_version.into_owned();
    }

    pub(super) fn send_bookmark(&mut self, page: &Page, annotations: Value) {
        let metadata = json!({"resourceVersion": page.version, "annotations": annotations});
        let object = json!({"kind": kind_in(page), "apiVersion": page.api_version, "metadata": metadata});
        self.outbox.push(&[json!({"type": "BOOKMARK", "object": object}).to_string().as_bytes(), b"\n"]);
        self.got_to.clone_from(&page.version);
    }
}

fn kind_in(page: &Page) -> &str {
    page.kind.strip_suffix("List").unwrap_or(&page.kind)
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
