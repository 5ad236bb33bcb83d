//! The client that reconcilers get: every request has a deadline, every write passes the gate, and
//! no write that the server may have carried out is sent again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, OptionFuture};
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tower::BoxError;
use tracing::{Instrument, Span};

use super::call::{Call, Effect};
use super::deadlines::Deadlines;
use super::queueing::{LONGEST_QUEUEING, Queueing, is_dropped};
use super::slow_writes::{SlowWrites, Timed};
use super::{
    Admission, Gate, MOST_REMEMBERED, NotOwner, Pass, Refused, Rights, Target, Tenure, Written, call_span,
    slow_after,
};
use crate::client::{Failure, Handshake, LIST_LIMIT, Pool, Transport, explain, retry_after, within};
use crate::feed::{revision, skim};
use crate::observe::Metrics;
use crate::protocol::{Check, LONGEST_REQUEST, Moment, Shard, UNSHARDED, millis, secs};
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

/// A write leaves this much of the permit unused, so that the server's "100" can come without a new one.
const INVITATION: Duration = millis(50);

type Answer = Response<Either<Full<Bytes>, Incoming>>;

#[derive(Clone)]
pub(crate) struct GatedClient {
    transport: Arc<Transport>,
    metrics: Arc<Metrics>,
    ring: Arc<RingLink>,
    gate: Arc<Gate>,
    rights: Arc<Rights>,
    pub(crate) deadlines: Arc<Deadlines>,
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
            deadlines: Arc::default(),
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
            + self.ring.timing().read_delay();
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
    /// connection is cut when the tenure or its permit ends.
    pub(crate) async fn connect(
        &self,
        tenure: Tenure,
        request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Incoming>, Failure> {
        let wanted = self.gate.want(self.usual_span());
        // A permit on demand may be about to run out, and the ring renews it only once it knows that it is wanted.
        self.ring.wake();
        let _ = within(deadline, self.covers(&tenure, || Moment::now() + self.usual_span())).await?;
        let run = |mut bytes: BoxFuture<'static, ()>| {
            let permitted = tenure.clone();
            let guarded =
                std::future::poll_fn(move |context| match Moment::now() < permitted.permit_until() {
                    true => bytes.as_mut().poll(context),
                    false => Poll::Ready(()),
                });
            tokio::spawn(async move { drop((tenure.run(guarded).await, wanted)) });
        };
        self.transport.tunnel(request, deadline, run).await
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

    /// How much of a permit any write needs: time for the server's "100", and then to queue and be carried out.
    pub(crate) fn usual_span(&self) -> Duration {
        let (timing, now) = (self.ring.timing(), Moment::now());
        let queueing = self.queueing.lock().span(timing, now).unwrap_or_default();
        let usual = self.slow_writes.lock().usual(now).min(timing.write_deadline());
        // When slowness begins, a write is timed before a read is. A permit that counted on quick reads would be too
        // short on arrival, and cost another beat.
        let read = timing.likely_read(now);
        INVITATION + read + usual.max(queueing).max(timing.likely_write() + read)
    }

    fn lead(&self) -> Duration {
        INVITATION + self.ring.timing().latency.read()
    }

    async fn covers(&self, tenure: &Tenure, until: impl Fn() -> Moment) -> bool {
        self.gate.covers(tenure, until, || self.ring.wake()).await
    }

    /// Sends a write under `tenure`. It is sent again if the server has not read it: if the permit did not reach far
    /// enough when the server asked for it, or if a busy server has dropped it only because its deadline is short.
    /// That goes on for as long as a plain client's write would have stayed in the queue.
    pub(crate) async fn write(
        &self,
        tenure: &Tenure,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, BoxError> {
        let (Call { target, verb, .. }, last_try) = (Call::of(&request), Moment::now() + LONGEST_QUEUEING);
        let check = |selector: &str| Check {
            verb: verb.into(),
            resource: target.resource(),
            namespace: Some(target.namespace.clone()).filter(|it| !it.is_empty()),
            name: if selector.is_empty() { target.name.clone() } else { String::new() },
            selector: selector.into(),
        };
        let is_ours = !target.is_event() && !crate::client::is_for_another_user(&request);
        let answer = loop {
            let learnt = self.slow_writes.lock().span(&target, Moment::now()).unwrap_or_default();
            // The beat that brings the permit may be the one that shows the server to be slow, so the span is asked anew.
            let span = || self.usual_span().max(self.lead() + learnt);
            let wanted = self.gate.want(span());
            if !self.covers(tenure, || Moment::now() + span()).await {
                return Err(self.refuse(&request, &target).into());
            }
            let left = tenure.permit_until().since(Moment::now());
            let allowed =
                left.min(span().max(self.ring.timing().write_deadline())).saturating_sub(self.lead());
            // A reconcile can be cancelled in the middle of a write. If that dropped the request, its outcome
            // would be unknown, and the hand-over would wait out its deadline. So the write has its own task.
            let stamped = self.stamp(request.clone(), tenure.shard(), allowed.min(LONGEST_REQUEST))?;
            let sending =
                self.clone().send_once(stamped, target.clone(), tenure.clone(), allowed, Pass::current());
            let (answer, is_unread) = tokio::spawn(sending).await?;
            drop(wanted);
            let has_failed = answer.as_ref().map_or(tenure.is_valid(), |it| it.status().is_server_error());
            if has_failed && is_ours {
                self.rights.suspect(check(&target.version), tenure.shard());
            }
            if !is_unread || (Moment::now() >= last_try && tenure.is_valid()) {
                break answer;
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
        if is_ours && answer.as_ref().is_ok_and(is_refused_by_rbac) {
            self.metrics.refused_writes.with_label_values(&["rbac"]).inc();
            self.rights.suspect(check(""), tenure.shard());
        }
        Ok(answer?)
    }

    /// Tells the server the deadline, so that it stops working on the write when we stop waiting for it,
    /// and tells its audit log the shard.
    fn stamp(
        &self,
        mut request: Request<Bytes>,
        shard: Shard,
        allowed: Duration,
    ) -> Result<Request<Bytes>, BoxError> {
        let timeout = allowed.as_millis().max(1);
        let others = request.uri().query().unwrap_or_default().split('&');
        let others: String = others
            .filter(|it| !it.is_empty() && !it.starts_with("timeout="))
            .flat_map(|it| [it, "&"])
            .collect();
        *request.uri_mut() = format!("{}?{others}timeout={timeout}ms", request.uri().path()).parse()?;
        request.headers_mut().remove(header::EXPECT);
        let agent = self.transport.user_agent_for(shard, request.headers().get(header::USER_AGENT));
        if let Some(agent) = agent {
            request.headers_mut().insert(header::USER_AGENT, agent);
        }
        Ok(request)
    }

    /// Lets the body of a write go that the server has `allowed` for. Its clock has started by the time that it asks
    /// for the body, so the permit must reach that far from then. `None` if it does not in time.
    async fn release(
        &self,
        handshake: &Handshake,
        target: &Target,
        tenure: &Tenure,
        allowed: Duration,
    ) -> Option<Admission> {
        tokio::select! {
            () = handshake.invited() => {}
            () = tenure.ended() => return None,
        }
        let deadline = Moment::now() + allowed;
        let _wanted = (tenure.permit_until() < deadline).then(|| self.gate.want(allowed));
        tokio::time::timeout(allowed / 2, self.covers(tenure, || deadline)).await.ok()?;
        self.gate.admit(tenure, target.watched_resource(), deadline).inspect(|_| handshake.release())
    }

    /// Returns the answer, and whether the write is unread for a reason that calls for another try.
    async fn send_once(
        self,
        mut request: Request<Bytes>,
        target: Target,
        tenure: Tenure,
        allowed: Duration,
        pass: Option<Arc<Pass>>,
    ) -> (Result<Response<Bytes>, Failure>, bool) {
        let (sent, body, is_delete) =
            (Moment::now(), request.body().clone(), request.method() == Method::DELETE);
        let (handshake, mut admission, mut deadline) = (Handshake::default(), None, sent + allowed);
        if self.deadlines.are_void() {
            admission = self.gate.admit(&tenure, target.watched_resource(), deadline);
        } else {
            handshake.attach(&mut request);
            deadline = deadline + self.lead() * 2;
        }
        let is_expecting = request.headers().contains_key(header::EXPECT);
        let withheld = async {
            if is_expecting {
                admission = self.release(&handshake, &target, &tenure, allowed).await;
            }
            if admission.is_some() {
                std::future::pending::<()>().await;
            }
        };
        let preempted = async {
            tokio::time::sleep(slow_after(self.ring.timing())).await;
            OptionFuture::from(pass.as_ref().map(|pass| pass.preempt.notified())).await
        };
        let answer = tokio::select! {
            biased;
            () = withheld => Err(Failure::Deadline),
            answer = self.pool.call(request, deadline) => answer,
            Some(()) = preempted => Err(Failure::Preempted),
        };

        let (now, timing) = (Moment::now(), self.ring.timing());
        let (took, is_read) =
            (now.since(sent), admission.is_some() && !matches!(answer, Err(Failure::Connect(_))));
        let was_dropped = answer.as_ref().is_ok_and(is_dropped);
        if was_dropped || !is_read {
            admission.into_iter().for_each(|admission| admission.settle(None));
            let is_uninvited = match &answer {
                Ok(answer) => answer.status() == StatusCode::EXPECTATION_FAILED,
                Err(failure) => matches!(failure, Failure::Deadline),
            };
            if is_uninvited {
                self.deadlines.doubt.notify_one();
                self.slow_writes.lock().note_usual(took, now);
                tokio::time::sleep(INVITATION).await;
            }
            return (
                answer,
                is_uninvited || (was_dropped && self.queueing.lock().note_dropped(allowed, took, now)),
            );
        }
        // After a time-out or a 5xx the write may still be stored, and it stays unsettled.
        let settled = answer.as_ref().ok().filter(|answer| !answer.status().is_server_error());
        let timed =
            Timed { quick: timing.likely_write() + secs(1), allowed, took, is_settled: settled.is_some() };
        self.slow_writes.lock().note(&target, &timed, || name_of(&body, &target), now);
        if let Some((settled, admission)) = settled.zip(admission) {
            self.queueing.lock().note_answered(took, timing, now);
            admission.settle(settled.status().is_success().then(|| revision_made(is_delete, settled.body())));
        }
        (answer, false)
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
