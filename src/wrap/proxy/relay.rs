//! One of the operator's watches, served from a chain of short ones. The operator sees none of their errors
//! but a 410, unless it would do better by listing. A client that always opens its watch again has it ended after
//! each proven window, and if it does not come back it has gone deaf.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::delivery::{Delivery, MOST_UNREAD};
use super::forward::read_deadline;
use super::pages::Pages;
use super::request::Asked;
use super::websocket::{Handshake, pass_through};
use crate::client::get;
use crate::feed::chain::ChainDriver;
use crate::feed::short_watch::{SILENT, read_refusal};
use crate::feed::wire::Page;
use crate::gate::Target;
use crate::protocol::{Moment, Verdict, secs};
use crate::wrap::encoding::Encoding;
use crate::wrap::errors::Action;
use crate::wrap::instance::Instance;
use crate::wrap::probe::current_version;
use crate::wrap::refusal::Refusal;
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;
use crate::wrap::watchers::{Client, State, WatcherId};

/// client-go takes a watch that ends within a second for a failure, and lists again. So none is ended
/// sooner than this.
const SHORTEST: Duration = secs(2);

/// The limit on unread events while a LIST is being sent. It is lower than for a watch, because a page can
/// wait for the client at no cost, whereas a short watch must be given up.
const MOST_UNREAD_OF_A_LIST: usize = 128 << 10;

pub(super) async fn answer(
    shared: &Arc<Shared>,
    instance: &Arc<Instance>,
    watched: Watched,
    asked: &Asked,
) -> Result<Response<Body>, Refusal> {
    let (version, is_streaming_list) = (asked.parameter("resourceVersion"), asked.flag("sendInitialEvents"));
    let handshake = Handshake::of(asked)?;
    let is_own = !asked.is_impersonating();
    let client = if is_own { asked.client() } else { Client::Other };
    let (id, chain, cursor) =
        instance.watchers.lock().open(&watched, client, &version, shared.ring().timing(), Moment::now());
    let (delivery, head) = Delivery::new(Arc::clone(instance), asked);
    let needs_list = is_streaming_list || ["", "0"].contains(&&*version);
    let wants_objects = is_streaming_list || asked.parameter("sendInitialEvents").is_empty();
    let source = asked.source(&watched, &instance.view);
    let mut pages = Pages::of(shared, source.clone(), asked.headers(asked.encoding(), true));
    pages.limit = (!wants_objects).then_some(1);
    let [headers, json_headers] = [asked.encoding(), Encoding::Json].map(|it| asked.headers(it, false));
    chain.lock().resume_from((!needs_list).then_some(cursor));
    // No other replica has a watch that is made by impersonation.
    let mut driver = ChainDriver { is_urgent: true, ..shared.driver(&watched, chain) };
    driver.may_rest &= is_own && !instance.watchers.lock().is_canary(id);
    let events = delivery.outbox.stream();
    let relay = Relay {
        shared: Arc::clone(shared),
        id,
        client,
        is_own,
        watched,
        source,
        driver,
        headers,
        json_headers,
        listable_since: None,
        ends_as: State::Closed,
        delivery,
    };
    let start = needs_list.then(|| Start {
        pages,
        json_headers: asked.headers(Encoding::Json, true),
        wants_objects,
        is_streaming_list,
    });
    let task = AbortOnDropHandle::new(tokio::spawn(relay.run(start, asked.timeout())));
    let encoding = match head.await.unwrap_or(Ok(Encoding::Json)) {
        // An operator may have the right to watch and not the right to list. Its watch cannot be made from a LIST, so
        // it gets the server's own. That would show a sharded operator everything.
        Err(refusal)
            if needs_list && refusal.code() == StatusCode::FORBIDDEN && !instance.view.is_sharded() =>
        {
            return pass_through(shared, instance, asked.request.clone()).await;
        }
        head => head?,
    };
    // The stream owns the task, so the relay ends when the client hangs up.
    let (events, instance) = (events.inspect(move |_| _ = &task), Arc::clone(instance));
    let events = events.then(move |event| {
        let instance = Arc::clone(&instance);
        async move {
            instance.await_waking().await;
            event
        }
    });
    if let Some(handshake) = handshake {
        return Ok(handshake.accept(encoding, events));
    }
    let mut answer = Response::new(Body::from_stream(events.map(Ok::<_, Infallible>)));
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(encoding.content_type()));
    Ok(answer)
}

struct Relay {
    shared: Arc<Shared>,
    id: WatcherId,
    client: Client,
    /// The watch is made with the operator's own rights, and not by impersonation.
    is_own: bool,
    watched: Watched,
    /// The same, with the parameters that say what form its objects are to have.
    source: Watched,
    driver: ChainDriver,
    /// For the short watches. They ask for the encoding that the client would rather have.
    headers: HeaderMap,
    /// The same, once the client has been promised JSON.
    json_headers: HeaderMap,
    /// Since when the collection could be listed after each failure of the watch.
    listable_since: Option<Moment>,
    ends_as: State,
    delivery: Delivery,
}

/// How a watch begins that has no version to go on from.
struct Start {
    pages: Pages,
    /// The headers for the pages, once the client has been promised JSON.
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
            self.delivery.instance.watchers.lock().learn(&self.watched);
        }
    }

    fn is_known(&self) -> bool {
        self.is_own && self.delivery.instance.watchers.lock().knows(&self.watched)
    }

    /// `None` unless this watch has been given up before. Otherwise, whether that still stands.
    fn is_given_up(&self) -> Option<bool> {
        self.delivery
            .instance
            .watchers
            .lock()
            .is_given_up(&self.watched, Moment::now())
            .filter(|_| self.is_own)
    }

    /// Whether the client is sure to rely on the watch, and the ring is to hear of its first failure.
    fn is_proven_from_the_start(&self) -> bool {
        self.is_given_up().map_or(self.client != Client::Other, |still_stands| !still_stands)
    }

    /// Waits until a client that is behind has read everything. Nothing is fetched meanwhile, so a stalled
    /// client costs no more memory, and blocks no connection that other watches share.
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
            self.driver.pause().await;
            if self.is_proven_from_the_start() {
                self.make_known();
            }
            let Self { shared, watched, source, driver, delivery, .. } = self;
            let is_json = delivery.encoding() == Some(Encoding::Json);
            let headers = if is_json { &self.json_headers } else { &self.headers };
            let got_to = delivery.got_to.clone();
            let (conclusion, refused) = tokio::select! {
                ended = driver.watch(|query| source.request(query, headers), delivery) => ended,
                never = sample(shared, watched, driver) => match never {},
            };
            // A watch that brings events does its job, however it ends.
            self.listable_since
                .take_if(|_| conclusion.verdict == Verdict::Proven || self.delivery.got_to != got_to);
            let may_end = self.client != Client::Other && Moment::now().since(began) >= SHORTEST;
            match (refused.filter(|it| it.status() != StatusCode::GONE), conclusion.verdict) {
                (None, Verdict::Gone | Verdict::Absent) => return Err(self.demand_list()),
                (None, Verdict::Proven) => {
                    if self.is_own {
                        self.delivery.instance.watchers.lock().accepted(&self.watched);
                    }
                    if may_end {
                        return Ok(());
                    }
                }
                (refused, _) => self.go_on_after(refused.map(Refusal::from)).await?,
            }
        }
    }

    /// Takes in a watch that has not ended well, perhaps with a `refusal`.
    async fn go_on_after(&mut self, refusal: Option<Refusal>) -> Result<(), Over> {
        let failure = self.driver.chain.lock().proof().failure().cloned();
        // A bare operator would not notice silence either, and a 404 or a 429 has its own remedy.
        let has_remedy = |it: &Refusal| !it.is_fault();
        let failure = failure.filter(|it| &*it.text != SILENT && !refusal.as_ref().is_some_and(has_remedy));
        if let Some(cause) = failure
            && self.would_do_better_by_listing(cause.refused).await
        {
            // An error would make kopf go deaf or exit. After a 410 it lists, and then comes back here.
            if self.client == Client::Kopf {
                return Err(self.demand_list());
            }
            self.give_up(&cause.text);
            let made_up = || Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, &cause.text);
            self.delivery.refuse(refusal.unwrap_or_else(made_up));
            return Err(Over);
        }
        refusal.map_or(Ok(()), |refusal| self.absorb(refusal))?;
        self.delivery.send_head(Encoding::Json);
        if self.is_given_up() != Some(true) {
            self.make_known();
        }
        Ok(())
    }

    fn give_up(&self, cause: &str) {
        if self.is_own {
            let period = self.shared.ring().timing().period;
            self.delivery.instance.watchers.lock().give_up(&self.watched, cause, period, Moment::now());
            self.shared.wake_ring();
        }
    }

    /// A bare informer whose watch keeps failing lists again each time, and so stays at work. To hide the error from
    /// it would freeze it. So it gets the error once the ring has found no replica that does better, if a LIST works,
    /// and if both have been so for longer than a hiccup.
    async fn would_do_better_by_listing(&mut self, is_for_lack_of_rights: bool) -> bool {
        if self.is_given_up() == Some(true) {
            return true;
        }
        let (timing, now) = (self.shared.ring().timing(), Moment::now());
        // The ring gives no verdict on a standby's watch or on another user's. Nor does it on one that is past its
        // limit, so none is waited for longer than a takeover could need.
        let awaits_verdict = self.is_own
            && self.delivery.instance.tenures.get().is_some()
            && !self.shared.replica.status.is_quarantined(&self.watched.0)
            && self.listable_since.is_none_or(|since| now.since(since) < timing.period * 2);
        if self.listable_since.is_none() || !awaits_verdict {
            let listed = tokio::time::timeout(timing.read_timeout(), self.can_list()).await;
            self.listable_since = (listed == Ok(true)).then(|| self.listable_since.unwrap_or(now));
        }
        // An error costs an informer only a LIST, but may end another client. So that is spared it for longer.
        // kopf lists with no backoff of its own, so this is also its pace.
        let hiccup = match self.client {
            Client::Informer if is_for_lack_of_rights => secs(1) / 2,
            Client::Kopf => timing.period,
            _ => timing.period / 3,
        };
        !awaits_verdict && self.listable_since.is_some_and(|since| now.since(since) >= hiccup)
    }

    async fn can_list(&self) -> bool {
        let request = self.watched.request(&[("limit", "1")], &self.json_headers);
        let answer = self.driver.upstream.pool.call(request, read_deadline(&self.shared)).await;
        answer.is_ok_and(|it| it.status().is_success())
    }

    /// Some operators go deaf after one refused watch, so a refusal that may pass is hidden from them, and
    /// the chain tries again. The exception is the first answer to a watch that the operator is not known
    /// to rely on: it may only be finding out whether it has the right.
    fn absorb(&mut self, refusal: Refusal) -> Result<(), Over> {
        let (code, missing_for) = (refusal.code(), self.driver.chain.lock().missing_for(Moment::now()));
        // A server that is starting answers 404 for kinds that exist.
        let may_be_back = missing_for.is_some_and(|span| span < self.shared.ring().timing().period);
        let may_pass = refusal.is_fault() || code == StatusCode::TOO_MANY_REQUESTS || may_be_back;
        let has_begun = self.delivery.encoding().is_some();
        if may_pass && (has_begun || self.is_known()) {
            self.delivery.send_head(Encoding::Json);
            return Ok(());
        }
        // The server ends the watches of a kind that is uninstalled, and clients learn of that from their next LIST.
        if has_begun && code == StatusCode::NOT_FOUND {
            return Err(self.demand_list());
        }
        Err(self.pass_on(refusal))
    }

    fn pass_on(&mut self, refusal: Refusal) -> Over {
        self.delivery.refuse(refusal);
        Over
    }

    fn demand_list(&mut self) -> Over {
        self.delivery.send_too_old();
        self.driver.chain.lock().resume_from(None);
        Over
    }

    /// Sends what exists as `ADDED` events. Older servers and older etcd cannot stream a list, so the
    /// events are made from a plain LIST.
    async fn list(
        &mut self,
        Start { mut pages, json_headers, wants_objects, is_streaming_list }: Start,
    ) -> Result<(), Over> {
        self.set(State::Listing);
        let (polled, mut kind) = (self.driver.upstream.polled(), None);
        loop {
            self.driver.pause().await;
            if self.delivery.encoding() == Some(Encoding::Json) {
                pages.source.headers.clone_from(&json_headers);
            }
            let sent = Moment::now();
            let page = match pages.next_in(&self.delivery.instance.view).await {
                Ok(page) => page,
                Err(refusal) if refusal.code().is_server_error() => {
                    self.note_later_page(&pages, refusal.code());
                    return Err(self.pass_on(refusal));
                }
                Err(refusal) => {
                    self.driver.list_failed(sent, refusal.ending.clone());
                    self.absorb(refusal)?;
                    continue;
                }
            };
            if self.delivery.encoding().is_none() && !self.is_known() && !self.is_proven_from_the_start() {
                self.check_right_to_watch(&page.version).await?;
            }
            kind = kind.or_else(|| page.kind_of_items());
            if !self.delivery.send_head(page.encoding()) {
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
                let kind = match kind {
                    Some(kind) => kind,
                    None => self.discover_kind(&page).await,
                };
                self.delivery.send_end_of_list(&page, &kind);
            }
            self.note_later_page(&pages, StatusCode::OK);
            self.driver.chain.lock().listed(page.version, polled, Moment::now());
            return Ok(());
        }
    }

    /// An error after the first page comes in an answer that began with 200, so it is counted here.
    fn note_later_page(&self, pages: &Pages, code: StatusCode) {
        let check = &self.watched.0;
        if self.is_own && (code.is_success() || !pages.continuation.is_empty()) {
            let (resource, namespace) = (check.resource.clone(), check.namespace.clone().unwrap_or_default());
            let action = Action { verb: "list", resource, namespace, detail: Action::LATER_PAGE.into() };
            self.delivery.instance.errors.lock().note(&action, code, b"", Moment::now());
        }
    }

    /// A LIST that works says nothing of the right to watch. A client that only wants to learn whether it has that
    /// right reads no further than the head of the answer, so a real watch is tried before that is sent.
    async fn check_right_to_watch(&mut self, version: &str) -> Result<(), Over> {
        let query = [("watch", "true"), ("timeoutSeconds", "1"), ("resourceVersion", version)];
        let timing = self.shared.ring().timing();
        let deadline = Moment::now() + timing.read_timeout();
        let Ok(connection) = self.driver.upstream.pool.lend(deadline).await else { return Ok(()) };
        match connection.open(self.watched.request(&query, &self.json_headers), deadline).await {
            Ok(answer) if answer.status() == StatusCode::FORBIDDEN => {
                if self.is_given_up().is_some() {
                    self.give_up(&answer.status().to_string());
                }
                Err(self.pass_on(read_refusal(answer, timing).await.into()))
            }
            _ => Ok(()),
        }
    }

    /// A client ignores a bookmark of the wrong kind, and would wait for the end of its streaming list for ever.
    async fn discover_kind(&self, page: &Page) -> String {
        let target = Target::parse(self.watched.url().split('?').next().unwrap_or_default());
        let request = get(&format!("/apis/{}/{}", target.group, target.version));
        let answer = self.shared.pool.call(request, read_deadline(&self.shared)).await.ok();
        let listing: Value = answer.and_then(|it| serde_json::from_slice(it.body()).ok()).unwrap_or_default();
        let resource =
            listing["resources"].as_array().into_iter().flatten().find(|it| it["name"] == *target.plural);
        resource.and_then(|it| it["kind"].as_str()).unwrap_or(page.usual_kind_of_items()).to_owned()
    }
}

/// The operator's cursor does not tell whether its kind is stored with the Leases. If the chain needs to
/// know that, this fetches the version of a small LIST. It never returns.
async fn sample(shared: &Shared, watched: &Watched, driver: &ChainDriver) -> Infallible {
    let (is_wanted, polled) = (driver.chain.lock().wants_sample(), driver.upstream.polled());
    if is_wanted {
        let version = current_version(shared, watched).await.unwrap_or_default();
        driver.chain.lock().sampled(&version, polled, Moment::now());
    }
    std::future::pending().await
}

/// A client opens its watch again as soon as this one ends. So the watcher is marked as closed here, before
/// the outbox is dropped, and the new watch finds it free and goes on with its chain.
impl Drop for Relay {
    fn drop(&mut self) {
        let Self { driver, delivery, .. } = self;
        let skip = driver.chain.lock().cursor().map(|cursor| (delivery.got_to.clone(), cursor.to_owned()));
        delivery.instance.watchers.lock().set(self.id, self.ends_as, skip, Moment::now());
    }
}
