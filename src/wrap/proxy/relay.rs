//! One of the operator's watches, served from a chain of short ones. It sees none of their errors but
//! a 410, and is ended now and then to see whether it comes back.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use tokio_util::task::AbortOnDropHandle;

use super::delivery::{Delivery, MOST_UNREAD};
use super::pages::Pages;
use super::request::Asked;
use crate::protocol::{Moment, secs};
use crate::wrap::chain::{Chain, Reader, Window};
use crate::wrap::encoding::Encoding;
use crate::wrap::instance::Instance;
use crate::wrap::refusal::Refusal;
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;
use crate::wrap::watchers::{Client, State, WatcherId};

/// client-go takes a watch that ends within a second for a failure.
const SHORTEST: Duration = secs(2);

/// A page can wait for the client without loss, and so sooner than a window.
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
    let (delivery, head) =
        Delivery::new(Arc::clone(instance), asked.flag("allowWatchBookmarks"), version.clone());
    let needs_list = is_streaming_list || ["", "0"].contains(&&*version);
    let wants_objects = is_streaming_list || asked.parameter("sendInitialEvents").is_empty();
    let mut pages = Pages::new(watched.clone(), asked.headers(asked.encoding(), true), instance.view.clone());
    pages.limit = (!wants_objects).then_some(1);
    let json_headers = asked.headers(Encoding::Json, false);
    let mut chain = Chain::new(shared, watched, asked.headers(asked.encoding(), false), progress);
    chain.cursor = if needs_list { String::new() } else { cursor };
    let events = delivery.outbox.stream();
    let (shared, ends_as, missing_since) = (Arc::clone(shared), State::Closed, None);
    let relay = Relay { shared, id, client, is_own, chain, json_headers, ends_as, missing_since, delivery };
    let start = needs_list.then(|| Start {
        pages,
        json_headers: asked.headers(Encoding::Json, true),
        wants_objects,
        is_streaming_list,
    });
    let task = AbortOnDropHandle::new(tokio::spawn(relay.run(start, asked.timeout())));
    let encoding = head.await.unwrap_or(Ok(Encoding::Json))?;
    // The relay lives as long as the client reads.
    let mut answer = Response::new(Body::from_stream(events.inspect(move |_| _ = &task)));
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(encoding.content_type()));
    Ok(answer)
}

struct Relay {
    shared: Arc<Shared>,
    id: WatcherId,
    client: Client,
    /// It is made with the operator's own rights.
    is_own: bool,
    chain: Chain,
    /// For the chain, once the client has been promised JSON.
    json_headers: HeaderMap,
    ends_as: State,
    /// Since when the server has denied knowing the kind.
    missing_since: Option<Moment>,
    delivery: Delivery,
}

/// How a watch begins that has no version to go on from.
struct Start {
    pages: Pages,
    /// For the pages, once the client has been promised JSON.
    json_headers: HeaderMap,
    wants_objects: bool,
    is_streaming_list: bool,
}

/// The watch cannot go on, and the client has been told.
struct Over;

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
            if self.delivery.encoding() == Some(Encoding::Json) {
                self.chain.headers.clone_from(&self.json_headers);
            }
            let window = self.chain.window(&mut self.delivery).await;
            let may_end = self.client != Client::Other && Moment::now().since(began) >= SHORTEST;
            match window {
                Window::Refused(refusal) => self.absorb(refusal)?,
                Window::Gone => return Err(self.demand_list()),
                Window::Proven if may_end => return Ok(()),
                Window::Proven | Window::Unproven => {
                    self.missing_since = None;
                    self.delivery.begin(Encoding::Json);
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
        if !may_pass || (self.delivery.encoding().is_none() && !is_known) {
            return Err(self.pass_on(refusal));
        }
        self.delivery.begin(Encoding::Json);
        Ok(())
    }

    fn pass_on(&mut self, refusal: Refusal) -> Over {
        if self.delivery.refuse(refusal) { Over } else { self.demand_list() }
    }

    fn demand_list(&mut self) -> Over {
        self.delivery.send_too_old();
        self.chain.cursor.clear();
        Over
    }

    /// Sends what exists as events. They come from a LIST, which every server and etcd can give.
    async fn list(
        &mut self,
        Start { mut pages, json_headers, wants_objects, is_streaming_list }: Start,
    ) -> Result<(), Over> {
        self.set(State::Listing);
        loop {
            self.chain.pause().await;
            if self.delivery.encoding() == Some(Encoding::Json) {
                pages.headers.clone_from(&json_headers);
            }
            let page = match pages.next(&self.shared).await {
                Ok(page) => page,
                Err(refusal) if refusal.code().is_server_error() => return Err(self.pass_on(refusal)),
                Err(refusal) => {
                    self.chain.note_failed_list(&refusal);
                    self.absorb(refusal)?;
                    continue;
                }
            };
            if !self.delivery.begin(page.encoding) {
                return Err(self.demand_list());
            }
            for item in page.items.iter().filter(|_| wants_objects) {
                self.await_room(MOST_UNREAD_OF_A_LIST, State::Listing).await;
                self.delivery.send_added(&page, item);
            }
            if !pages.is_over() {
                continue;
            }
            if is_streaming_list {
                self.delivery.send_end_of_list(&page);
            }
            self.chain.cursor = page.version;
            return Ok(());
        }
    }
}

/// Before the outbox ends, so that a client which comes back at once finds its place.
impl Drop for Relay {
    fn drop(&mut self) {
        let Self { chain, delivery, .. } = self;
        let skip = (!chain.cursor.is_empty()).then(|| (delivery.got_to.clone(), chain.cursor.clone()));
        delivery.instance.watchers.lock().set(self.id, self.ends_as, skip, Moment::now());
    }
}
