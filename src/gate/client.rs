//! The client that reconcilers get: every request has a deadline, every write passes the gate, and
//! no write that the server may have carried out is sent again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures::future::OptionFuture;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tower::BoxError;
use tracing::{Instrument, Span};

use super::call::{Call, Effect};
use super::queueing::{LONGEST_QUEUEING, Queueing, is_dropped};
use super::slow_writes::{SlowWrites, Timed};
use super::{
    Gate, MOST_REMEMBERED, NotOwner, Pass, Permit, Refused, Rights, Target, Tenure, Written, call_span,
    slow_after,
};
use crate::client::{Failure, LIST_LIMIT, Pool, Transport, explain, retry_after};
use crate::feed::{revision, skim};
use crate::observe::Metrics;
use crate::protocol::{Check, Moment, UNSHARDED, millis, secs};
use crate::runtime::ring_link::RingLink;

const GET_DEADLINE: Duration = secs(10);

/// The API server's own limit.
const LIST_DEADLINE: Duration = secs(60);

/// Between the tries of a read.
const FIRST_PAUSE: Duration = millis(100);
const LONGEST_PAUSE: Duration = secs(2);

/// A read is not tried again with less of its deadline left. That try would probably time out, and the
/// caller learns more from the refusal that it already has.
const LAST_TRY: Duration = secs(1);

/// With less of a tenure left than this, a write would probably be cut off half-way. It waits to see
/// whether the Lease is renewed.
const IN_DOUBT: Duration = secs(1);

type Answer = Response<Either<Full<Bytes>, Incoming>>;

#[derive(Clone)]
pub(crate) struct GatedClient {
    transport: Arc<Transport>,
    metrics: Arc<Metrics>,
    ring: Arc<RingLink>,
    gate: Arc<Gate>,
    rights: Arc<Rights>,
    pool: Arc<Pool>,
    slow_writes: Arc<Mutex<SlowWrites>>,
    queueing: Arc<Mutex<Queueing>>,
}

impl GatedClient {
    pub(crate) fn new(
        transport: Arc<Transport>,
        metrics: Arc<Metrics>,
        ring: Arc<RingLink>,
        gate: Arc<Gate>,
        rights: Arc<Rights>,
    ) -> Self {
        Self {
            pool: Arc::new(transport.wary_pool()),
            transport,
            metrics,
            ring,
            gate,
            rights,
            slow_writes: Arc::default(),
            queueing: Arc::default(),
        }
    }

    pub(crate) fn for_kube(&self, default_namespace: &str) -> kube::Client {
        let client = self.clone();
        // kube calls the service from a task of its own, but polls the future in the caller's. So
        // the pass and the span are looked up in `send`, not here.
        kube::Client::new(tower::service_fn(move |request| client.clone().send(request)), default_namespace)
    }

    async fn send(self, request: Request<kube::client::Body>) -> Result<Answer, BoxError> {
        let (head, body) = request.into_parts();
        let mut request = Request::from_parts(head, body.collect_bytes().await?);
        let call = Call::of(&request);
        // A background task's calls would each be a trace of one span, so only those within a span are traced.
        let span = if Span::current().is_none() {
            Span::none()
        } else {
            call_span::begin(&mut request, &call.target)
        };
        let answer = self.dispatch(request, call).instrument(span.clone()).await;
        call_span::end(&span, answer.as_ref().ok().map(Response::status));
        answer
    }

    async fn dispatch(&self, request: Request<Bytes>, call: Call) -> Result<Answer, BoxError> {
        let whole = |body| Either::Left(Full::new(body));
        let span = if call.target.name.is_empty() { LIST_DEADLINE } else { GET_DEADLINE }
            + self.ring.timing().poll_gap();
        Ok(match call.effect {
            Effect::Read | Effect::List => {
                let ask = |deadline| self.pool.call_up_to(LIST_LIMIT, request.clone(), deadline);
                self.retrying(span, ask).await?.map(whole)
            }
            // Only the head has a deadline. The body ends when the caller is done with it.
            Effect::Watch | Effect::Stream => self
                .retrying(span, |deadline| self.pool.open(request.clone(), deadline))
                .await?
                .map(Either::Right),
            Effect::Connect => {
                let tenure = self.tenure_for(&request, &call.target)?;
                self.connect(tenure, request, Moment::now() + span).await?.map(Either::Right)
            }
            Effect::Write | Effect::DryRun => self.write_for_caller(request, call).await?.map(whole),
        })
    }

    /// Inside a reconcile a request needs that reconcile's tenure; outside one, its target's.
    fn tenure_for(&self, request: &Request<Bytes>, target: &Target) -> Result<Tenure, NotOwner> {
        let tenure = match Pass::current() {
            Some(pass) => Some(pass.tenure.clone()),
            None if self.gate.is_all_unsharded.load(Ordering::Relaxed) => self.gate.tenure(UNSHARDED),
            None => self.ring.shard_of(&home_of(request, target)).and_then(|shard| self.gate.tenure(shard)),
        };
        tenure.filter(Tenure::is_valid).ok_or_else(|| self.refuse(request, target))
    }

    fn refuse(&self, request: &Request<Bytes>, target: &Target) -> NotOwner {
        self.metrics.refused_writes.with_label_values(&["not_owner"]).inc();
        NotOwner { home: home_of(request, target) }
    }

    /// An exec or a port-forward can last for any time, so no deadline can keep it within the tenure. Its
    /// connection is cut when the tenure ends.
    pub(crate) async fn connect(
        &self,
        tenure: Tenure,
        request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Incoming>, Failure> {
        self.transport.tunnel(request, deadline, |bytes| _ = tokio::spawn(tenure.run(bytes))).await
    }

    /// Also records the write on the caller's pass, for the detection of write loops and echoes.
    async fn write_for_caller(
        &self,
        request: Request<Bytes>,
        call: Call,
    ) -> Result<Response<Bytes>, BoxError> {
        let counts = !call.target.is_event() && call.effect == Effect::Write;
        let is_guarded = request.method() == Method::POST
            || skim(request.body()).is_some_and(|meta| !meta.resource_version.is_empty());
        let answer = self.write(&self.tenure_for(&request, &call.target)?, request).await?;
        if let Some(pass) = Pass::current().filter(|_| counts && answer.status().is_success()) {
            let mut writes = pass.writes.lock();
            if writes.len() < MOST_REMEMBERED {
                writes.push(Written { target: call.target, reply: answer.body().clone(), is_guarded });
            }
        }
        Ok(answer)
    }

    /// Asks again while the server is busy or unavailable: within the read's `span` or, if the server
    /// says when to come back, for up to two lease periods.
    async fn retrying<B, Asked>(
        &self,
        span: Duration,
        ask: impl Fn(Moment) -> Asked,
    ) -> Result<Response<B>, Failure>
    where
        Asked: Future<Output = Result<Response<B>, Failure>>,
    {
        let (began, mut pause) = (Moment::now(), FIRST_PAUSE);
        let mut deadline = began + span;
        loop {
            let answer = ask(deadline).await?;
            let again = match asked_back_at(&answer) {
                _ if !matches!(answer.status().as_u16(), 429 | 503 | 504) => return Ok(answer),
                Some(again) if again < began + self.ring.timing().period * 2 => {
                    deadline = again + span;
                    again
                }
                None if Moment::now() + pause + LAST_TRY < deadline => Moment::now() + pause,
                _ => return Ok(answer),
            };
            again.reached().await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// How far ahead every tenure should reach, so that writes have time to queue at a busy API server.
    pub(crate) fn queueing_span(&self) -> Option<Duration> {
        self.queueing.lock().span(self.ring.timing(), Moment::now())
    }

    /// A write may never outlive its tenure, so one that is expected to take long first waits for a renewal
    /// that covers it. `None` if the tenure has ended.
    async fn permit(&self, tenure: &Tenure, target: &Target) -> Option<Permit> {
        let (timing, queueing) = (self.ring.timing(), self.queueing_span().unwrap_or_default());
        let learnt = self.slow_writes.lock().span(target, Moment::now()).unwrap_or_default();
        // The span for queueing has room to spare, and a write does not wait for that part.
        let needed = learnt.max(timing.latency.write()).max(queueing * 3 / 4);
        let covered = self.gate.covered(tenure, needed, || self.ring.wake());
        let _ = tokio::time::timeout(timing.renewal_cycle() * 3, covered).await;
        while tenure.is_valid() && tenure.valid_until() < Moment::now() + IN_DOUBT {
            tokio::time::sleep(millis(20)).await;
        }
        self.gate.admit(tenure, timing.write_deadline().max(needed).max(queueing))
    }

    /// Sends a write under `tenure`. A busy API server may drop it from its queue, unread, only because its
    /// deadline is short. It is then sent again, for as long as a plain client's would have stayed in the queue.
    pub(crate) async fn write(
        &self,
        tenure: &Tenure,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, BoxError> {
        let (Call { target, verb, .. }, last_try) = (Call::of(&request), Moment::now() + LONGEST_QUEUEING);
        let answer = loop {
            let permit = self.permit(tenure, &target).await.ok_or_else(|| self.refuse(&request, &target))?;
            // A reconcile can be cancelled in the middle of a write. If that dropped the request, its outcome
            // would be unknown, and the hand-over would wait out its deadline. So the write has its own task.
            let sending = self.clone().send_once(
                self.stamp(request.clone(), &permit)?,
                target.clone(),
                permit,
                Pass::current(),
            );
            match tokio::spawn(sending).await? {
                (_, true) if Moment::now() < last_try => {}
                (answer, _) => break answer,
            }
        };
        if target.is_event() {
            return Ok(answer?);
        }
        let refusal = match &answer {
            Ok(answer) if answer.status().is_success() => None,
            Ok(answer) => Some(explain(answer.status(), answer.body())),
            Err(failure) => Some(failure.to_string()),
        };
        if let Some((pass, refusal)) = Pass::current().zip(refusal) {
            let text = format!("{verb} {}: {refusal}", target.resource());
            let (retry_at, was_preempted) =
                (answer.as_ref().ok().and_then(asked_back_at), matches!(answer, Err(Failure::Preempted)));
            *pass.refusal.lock() = Some(Refused { text, retry_at, was_preempted });
        }
        if answer.as_ref().is_ok_and(is_refused_by_rbac) && !crate::client::is_for_another_user(&request) {
            self.metrics.refused_writes.with_label_values(&["rbac"]).inc();
            let (resource, namespace) =
                (target.resource(), Some(target.namespace).filter(|it| !it.is_empty()));
            let check =
                Check { verb: verb.into(), resource, namespace, name: target.name, ..Check::default() };
            self.rights.suspect(check, tenure.shard());
        }
        Ok(answer?)
    }

    /// Tells the server the deadline, so that it stops working on the write when we stop waiting for it,
    /// and tells its audit log the shard.
    fn stamp(&self, mut request: Request<Bytes>, permit: &Permit) -> Result<Request<Bytes>, BoxError> {
        let timeout = permit.deadline.since(Moment::now()).as_millis().max(1);
        let others = request.uri().query().unwrap_or_default().split('&');
        let others: String = others
            .filter(|it| !it.is_empty() && !it.starts_with("timeout="))
            .flat_map(|it| [it, "&"])
            .collect();
        *request.uri_mut() = format!("{}?{others}timeout={timeout}ms", request.uri().path()).parse()?;
        let agent = self.transport.user_agent_for(permit.shard, request.headers().get(header::USER_AGENT));
        if let Some(agent) = agent {
            request.headers_mut().insert(header::USER_AGENT, agent);
        }
        Ok(request)
    }

    /// Returns the answer, and whether the write's short deadline had it dropped from the server's queue.
    async fn send_once(
        self,
        request: Request<Bytes>,
        target: Target,
        permit: Permit,
        pass: Option<Arc<Pass>>,
    ) -> (Result<Response<Bytes>, Failure>, bool) {
        let (sent, body, is_delete) =
            (Moment::now(), request.body().clone(), request.method() == Method::DELETE);
        let preempted = async {
            tokio::time::sleep(slow_after(self.ring.timing())).await;
            OptionFuture::from(pass.as_ref().map(|pass| pass.preempt.notified())).await
        };
        let answer = tokio::select! {
            biased;
            answer = self.pool.call(request, permit.deadline) => answer,
            Some(()) = preempted => Err(Failure::Preempted),
        };
        let (now, timing) = (Moment::now(), self.ring.timing());
        let (allowed, took) = (permit.deadline.since(sent), now.since(sent));
        let was_cut_off = match &answer {
            Err(Failure::Connect(_)) => false,
            Ok(answer) if is_dropped(answer) => self.queueing.lock().note_dropped(allowed, took, now),
            _ => {
                // After a time-out or a 5xx the write may still be stored, and its permit stays unsettled.
                let settled = answer.as_ref().ok().filter(|answer| !answer.status().is_server_error());
                let (quick, is_settled) = (timing.likely_write() + secs(2), settled.is_some());
                let timed = Timed { quick, allowed, is_cut_short: permit.is_cut_short, took, is_settled };
                self.slow_writes.lock().note(&target, &timed, || name_of(&body, &target), now);
                if let Some(settled) = settled {
                    self.queueing.lock().note_answered(took, timing, now);
                    match settled.status().is_success() {
                        true => permit.settle_written(
                            target.watched_resource(),
                            revision_made(is_delete, settled.body()),
                        ),
                        false => permit.settle(),
                    }
                }
                return (answer, false);
            }
        };
        permit.settle();
        (answer, was_cut_off)
    }
}

/// The revision of etcd that a write made, or zero if its reply does not tell. When a write removes its
/// object, as a delete or the removal of the last finalizer does, the reply has the revision from before.
fn revision_made(is_delete: bool, reply: &[u8]) -> u64 {
    let may_have_removed = is_delete || memchr::memmem::find(reply, br#""deletionTimestamp":""#).is_some();
    skim(reply).filter(|_| !may_have_removed).map_or(0, |meta| revision(&meta.resource_version))
}

/// When the server says to come back; at most a minute from now.
fn asked_back_at<B>(answer: &Response<B>) -> Option<Moment> {
    let may_ask = matches!(answer.status(), StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
    Some(Moment::now() + retry_after(answer.headers()).filter(|_| may_ask)?.clamp(secs(1), secs(60)))
}

fn home_of(request: &Request<Bytes>, target: &Target) -> String {
    if target.namespace.is_empty() { name_of(request.body(), target) } else { target.namespace.clone() }
}

fn name_of(body: &[u8], target: &Target) -> String {
    match target.name.as_str() {
        // A create has its name in the body.
        "" => skim(body).map(|meta| meta.name.into_owned()).unwrap_or_default(),
        name => name.to_owned(),
    }
}

/// A 403 from RBAC may hit this replica alone, so another should try. Quotas and admission answer 403 as
/// well, but would refuse every replica alike. Only the message tells them apart, in JSON as in protobuf.
fn is_refused_by_rbac(answer: &Response<Bytes>) -> bool {
    let says = |words: &str| memchr::memmem::find(answer.body(), words.as_bytes()).is_some();
    answer.status() == StatusCode::FORBIDDEN && says(" is forbidden: User ") && says(" cannot ")
}
