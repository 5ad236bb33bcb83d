//! One of the operator's watches, served from a chain of short ones. The operator sees none of their errors
//! but a 410. A client that always opens its watch again has it ended after each proven window, and if it
//! does not come back it has gone deaf.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use tokio_util::task::AbortOnDropHandle;

use super::delivery::{Delivery, MOST_UNREAD};
use super::pages::Pages;
use super::request::Asked;
use crate::feed::chain::ChainDriver;
use crate::protocol::{Moment, Verdict, secs};
use crate::wrap::encoding::Encoding;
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
    let is_own = !asked.is_impersonating();
    let client = if is_own { asked.client() } else { Client::Other };
    let (id, chain, cursor) =
        instance.watchers.lock().open(&watched, client, &version, shared.ring().timing(), Moment::now());
    let (delivery, head) =
        Delivery::new(Arc::clone(instance), asked.flag("allowWatchBookmarks"), version.clone());
    let needs_list = is_streaming_list || ["", "0"].contains(&&*version);
    let wants_objects = is_streaming_list || asked.parameter("sendInitialEvents").is_empty();
    let mut pages = Pages::of(shared, watched.clone(), asked.headers(asked.encoding(), true));
    pages.limit = (!wants_objects).then_some(1);
    let [headers, json_headers] = [asked.encoding(), Encoding::Json].map(|it| asked.headers(it, false));
    chain.lock().resume_from((!needs_list).then_some(cursor));
    let driver = ChainDriver { is_urgent: true, ..shared.driver(&watched, chain) };
    let events = delivery.outbox.stream();
    let (shared, ends_as) = (Arc::clone(shared), State::Closed);
    let relay =
        Relay { shared, id, client, is_own, watched, driver, headers, json_headers, ends_as, delivery };
    let start = needs_list.then(|| Start {
        pages,
        json_headers: asked.headers(Encoding::Json, true),
        wants_objects,
        is_streaming_list,
    });
    let task = AbortOnDropHandle::new(tokio::spawn(relay.run(start, asked.timeout())));
    let encoding = head.await.unwrap_or(Ok(Encoding::Json))?;
    // The body owns the task, so the relay ends when the client hangs up.
    let mut answer = Response::new(Body::from_stream(events.inspect(move |_| _ = &task)));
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
    driver: ChainDriver,
    /// For the short watches. They ask for the encoding that the client would rather have.
    headers: HeaderMap,
    /// The same, once the client has been promised JSON.
    json_headers: HeaderMap,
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
            if self.client != Client::Other {
                self.make_known();
            }
            let Self { shared, watched, driver, delivery, .. } = self;
            let is_json = delivery.encoding() == Some(Encoding::Json);
            let headers = if is_json { &self.json_headers } else { &self.headers };
            let (conclusion, refused) = tokio::select! {
                ended = driver.watch(|query| watched.request(query, headers), delivery) => ended,
                never = sample(shared, watched, driver) => match never {},
            };
            let may_end = self.client != Client::Other && Moment::now().since(began) >= SHORTEST;
            match (refused.filter(|it| it.status() != StatusCode::GONE), conclusion.verdict) {
                (Some(answer), _) => self.absorb(answer.into())?,
                (None, Verdict::Gone | Verdict::Absent) => return Err(self.demand_list()),
                (None, Verdict::Proven) if may_end => return Ok(()),
                (None, Verdict::Proven | Verdict::Unproven) => {
                    self.delivery.send_head(Encoding::Json);
                    self.make_known();
                }
            }
        }
    }

    /// Some operators go deaf after one refused watch, so a refusal that may pass is hidden from them, and
    /// the chain tries again. The exception is the first answer to a watch that the operator is not known
    /// to rely on: it may only be finding out whether it has the right.
    fn absorb(&mut self, refusal: Refusal) -> Result<(), Over> {
        let (code, missing_for) = (refusal.code(), self.driver.chain.lock().missing_for(Moment::now()));
        // A server that is starting answers 404 for kinds that exist.
        let may_be_back = missing_for.is_some_and(|span| span < self.shared.ring().timing().period);
        let may_pass = refusal.is_fault() || code == StatusCode::TOO_MANY_REQUESTS || may_be_back;
        let is_known = self.is_own && self.delivery.instance.watchers.lock().knows(&self.watched);
        if !may_pass || (self.delivery.encoding().is_none() && !is_known) {
            return Err(self.pass_on(refusal));
        }
        self.delivery.send_head(Encoding::Json);
        Ok(())
    }

    fn pass_on(&mut self, refusal: Refusal) -> Over {
        if self.delivery.refuse(refusal) { Over } else { self.demand_list() }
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
        let polled = self.driver.upstream.polled();
        loop {
            self.driver.pause().await;
            if self.delivery.encoding() == Some(Encoding::Json) {
                pages.source.headers.clone_from(&json_headers);
            }
            let sent = Moment::now();
            let page = match pages.next_in(&self.delivery.instance.view).await {
                Ok(page) => page,
                Err(refusal) if refusal.code().is_server_error() => return Err(self.pass_on(refusal)),
                Err(refusal) => {
                    self.driver.list_failed(sent, refusal.ending.clone());
                    self.absorb(refusal)?;
                    continue;
                }
            };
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
                self.delivery.send_end_of_list(&page);
            }
            self.driver.chain.lock().listed(page.version, polled, Moment::now());
            return Ok(());
        }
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
