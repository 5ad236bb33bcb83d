//! One of the operator's watches, served from a chain of short ones. It sees none of their errors but
//! a 410, and is ended now and then to see whether it comes back.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;
use http::{Response, StatusCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::outbox::Outbox;
use super::pages::{Page, Pages};
use super::request::Asked;
use crate::feed::skim;
use crate::feed::wire::{EventType, Meta};
use crate::protocol::{Moment, secs};
use crate::wrap::chain::{Chain, Reader, Window};
use crate::wrap::instance::Instance;
use crate::wrap::refusal::{Refusal, status, with_json_head};
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;
use crate::wrap::watchers::{Client, State, WatcherId};

/// client-go takes a watch that ends within a second for a failure.
const SHORTEST: Duration = secs(2);

/// With this many bytes of events unread, a window is given up. A page can wait without loss, and so sooner.
const MOST_UNREAD: usize = 1 << 20;
const MOST_UNREAD_OF_A_LIST: usize = 128 << 10;

pub(super) async fn answer(
    shared: &Arc<Shared>,
    instance: &Arc<Instance>,
    watched: Watched,
    asked: &Asked,
) -> Result<Response<Body>, Refusal> {
    let (version, is_streaming_list) = (asked.parameter("resourceVersion"), asked.flag("sendInitialEvents"));
    let is_own = !asked.is_impersonating();
    let client = if is_own { asked.client() } else { Client::Other };
    let (id, progress, cursor) =
        instance.watchers.lock().open(&watched, client, &version, shared.context().timing(), Moment::now());
    let (head, answered) = oneshot::channel();
    let delivery = Delivery {
        instance: Arc::clone(instance),
        outbox: Outbox::default(),
        head: Some(head),
        wants_bookmarks: asked.flag("allowWatchBookmarks"),
        got_to: version.clone(),
    };
    let needs_list = is_streaming_list || ["", "0"].contains(&&*version);
    let wants_objects = is_streaming_list || asked.parameter("sendInitialEvents").is_empty();
    let mut pages = Pages::new(watched.clone(), asked.json_headers(true), instance.view.clone());
    pages.limit = (!wants_objects).then_some(1);
    let mut chain = Chain::new(shared, watched, asked.json_headers(false), progress);
    chain.cursor = if needs_list { String::new() } else { cursor };
    let events = delivery.outbox.stream();
    let (shared, ends_as, missing_since) = (Arc::clone(shared), State::Closed, None);
    let relay = Relay { shared, id, client, is_own, chain, ends_as, missing_since, delivery };
    let start = needs_list.then_some(Start { pages, wants_objects, is_streaming_list });
    let task = AbortOnDropHandle::new(tokio::spawn(relay.run(start, asked.timeout())));
    if let Ok(refusal) = answered.await {
        return Err(refusal);
    }
    // The relay lives as long as the client reads.
    Ok(with_json_head(StatusCode::OK, Body::from_stream(events.inspect(move |_| _ = &task))))
}

/// Every client answers this event with a LIST, which then tells it how things stand.
pub(super) fn too_old() -> String {
    json!({"type": "ERROR", "object": status(StatusCode::GONE, "too old resource version")}).to_string()
}

struct Relay {
    shared: Arc<Shared>,
    id: WatcherId,
    client: Client,
    /// It is made with the operator's own rights.
    is_own: bool,
    chain: Chain,
    ends_as: State,
    /// Since when the server has denied knowing the kind.
    missing_since: Option<Moment>,
    delivery: Delivery,
}

/// The client's side of a relay.
struct Delivery {
    instance: Arc<Instance>,
    outbox: Outbox,
    /// Takes a refusal to answer with. Dropping it answers with a stream.
    head: Option<oneshot::Sender<Refusal>>,
    wants_bookmarks: bool,
    /// The version of the last event that it was sent.
    got_to: String,
}

/// How a watch begins that has no version to go on from.
struct Start {
    pages: Pages,
    wants_objects: bool,
    is_streaming_list: bool,
}

/// The watch cannot go on, and the client has been told.
struct Over;

impl Reader for Delivery {
    fn begin(&mut self) {
        self.head = None;
    }

    fn take(&mut self, event_type: EventType, meta: &Meta<'_>, line: &[u8]) -> bool {
        let is_for_it = if event_type == EventType::Bookmark {
            self.wants_bookmarks
        } else {
            self.instance.view.shows(&meta.namespace)
        };
        if is_for_it && self.outbox.unread() >= MOST_UNREAD {
            return false;
        }
        if is_for_it {
            self.outbox.push(&[line]);
            meta.resource_version.as_ref().clone_into(&mut self.got_to);
        }
        true
    }
}

impl Relay {
    async fn run(mut self, start: Option<Start>, timeout: Option<Duration>) {
        let relayed = async {
            if let Some(start) = start {
                self.list(start).await?;
            }
            self.watch().await
        };
        if !matches!(tokio::time::timeout(timeout.unwrap_or(Duration::MAX), relayed).await, Ok(Err(Over))) {
            self.ends_as = State::Ended;
        }
    }

    fn set(&self, state: State) {
        self.delivery.instance.watchers.lock().set(self.id, state, None, Moment::now());
    }

    /// Makes the watch one of those that the ring proves.
    fn make_known(&self) {
        if self.is_own {
            self.delivery.instance.watchers.lock().learn(&self.chain.watched);
        }
    }

    /// Fetches nothing while the client is behind, so that it costs no memory and stalls no connection.
    async fn await_room(&self, most_unread: usize, then: State) {
        if self.delivery.outbox.unread() >= most_unread {
            self.set(State::Behind);
            self.delivery.outbox.emptied().await;
            self.set(then);
        }
    }

    async fn watch(&mut self) -> Result<(), Over> {
        let began = Moment::now();
        self.set(State::Watching);
        loop {
            self.await_room(MOST_UNREAD, State::Watching).await;
            self.chain.pause().await;
            if self.client != Client::Other {
                self.make_known();
            }
            let window = self.chain.window(&mut self.delivery).await;
            let may_end = self.client != Client::Other && Moment::now().since(began) >= SHORTEST;
            match window {
                Window::Refused(refusal) => self.absorb(refusal)?,
                Window::Gone => return Err(self.demand_list()),
                Window::Proven if may_end => return Ok(()),
                Window::Proven | Window::Unproven => {
                    self.missing_since = None;
                    self.delivery.begin();
                    self.make_known();
                }
            }
        }
    }

    /// Hides a refusal that may pass. One that comes first is the client's own business, unless it is
    /// of something that the operator is known to rely on.
    fn absorb(&mut self, refusal: Refusal) -> Result<(), Over> {
        let (now, code) = (Moment::now(), refusal.code());
        let is_missing = code == StatusCode::NOT_FOUND;
        self.missing_since = is_missing.then(|| self.missing_since.unwrap_or(now));
        // A server that is starting denies knowing kinds that exist.
        let may_be_back =
            self.missing_since.is_some_and(|since| now.since(since) < self.shared.context().timing().period);
        let may_pass = refusal.is_fault() || code == StatusCode::TOO_MANY_REQUESTS || may_be_back;
        let is_known = self.is_own && self.delivery.instance.watchers.lock().knows(&self.chain.watched);
        if !may_pass || (self.delivery.head.is_some() && !is_known) {
            return Err(self.pass_on(refusal));
        }
        self.delivery.begin();
        Ok(())
    }

    fn pass_on(&mut self, refusal: Refusal) -> Over {
        let Some(head) = self.delivery.head.take() else { return self.demand_list() };
        let _ = head.send(refusal);
        Over
    }

    fn demand_list(&mut self) -> Over {
        self.delivery.outbox.push(&[too_old().as_bytes()]);
        self.chain.cursor.clear();
        Over
    }

    /// Sends what exists as events. They come from a LIST, which every server and etcd can give.
    async fn list(
        &mut self,
        Start { mut pages, wants_objects, is_streaming_list }: Start,
    ) -> Result<(), Over> {
        self.set(State::Listing);
        loop {
            self.chain.pause().await;
            let Page { api_version, kind, version, items } = match pages.next(&self.shared).await {
                Ok(page) => page,
                Err(refusal) if refusal.code().is_server_error() => return Err(self.pass_on(refusal)),
                Err(refusal) => {
                    self.chain.note_failed_list(&refusal);
                    self.absorb(refusal)?;
                    continue;
                }
            };
            self.delivery.begin();
            let kind = kind.strip_suffix("List").unwrap_or(&kind);
            let types = format!(r#"{{"kind":{},"apiVersion":{},"#, json!(kind), json!(api_version));
            for item in items.iter().filter(|_| wants_objects) {
                self.await_room(MOST_UNREAD_OF_A_LIST, State::Listing).await;
                // The objects in a list of a built-in kind do not say what they are.
                let is_typed = serde_json::from_slice(item).is_ok_and(|Typed { kind }| kind.is_some());
                let opening = if is_typed { "{" } else { &types };
                let fields = item.get(1..).unwrap_or_default();
                self.delivery.outbox.push(&[
                    br#"{"type":"ADDED","object":"#,
                    opening.as_bytes(),
                    fields,
                    b"}",
                ]);
                self.delivery.got_to = skim(item).unwrap_or_default().resource_version.into_owned();
            }
            if !pages.is_over() {
                continue;
            }
            if is_streaming_list {
                let metadata =
                    json!({"resourceVersion": version, "annotations": {"k8s.io/initial-events-end": "true"}});
                let object = json!({"kind": kind, "apiVersion": api_version, "metadata": metadata});
                self.delivery
                    .outbox
                    .push(&[json!({"type": "BOOKMARK", "object": object}).to_string().as_bytes()]);
                self.delivery.got_to.clone_from(&version);
            }
            self.chain.cursor = version;
            return Ok(());
        }
    }
}

#[derive(Deserialize)]
struct Typed {
    kind: Option<IgnoredAny>,
}

/// Before the outbox ends, so that a client which comes back at once finds its place.
impl Drop for Relay {
    fn drop(&mut self) {
        let Self { chain, delivery, .. } = self;
        let skip = (!chain.cursor.is_empty()).then(|| (delivery.got_to.clone(), chain.cursor.clone()));
        delivery.instance.watchers.lock().set(self.id, self.ends_as, skip, Moment::now());
    }
}
