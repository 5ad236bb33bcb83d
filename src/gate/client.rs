//! The client that reconcilers get: every request has a deadline, every write passes the gate, and
//! only reads are retried.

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

use super::slow_writes::{SlowWrites, Timed};
use super::{
    Gate, MOST_REMEMBERED, NotOwner, Pass, Permit, Refused, Rights, Target, Tenure, Written, call_span,
};
use crate::client::Context;
use crate::client::{Failure, LIST_LIMIT, Pool, explain, retry_after};
use crate::feed::{revision, skim};
use crate::protocol::{Check, Moment, UNSHARDED, millis, secs};

const GET_DEADLINE: Duration = secs(10);

/// The API server's own limit.
const LIST_DEADLINE: Duration = secs(60);

/// Between the tries of a read.
const FIRST_PAUSE: Duration = millis(100);
const LONGEST_PAUSE: Duration = secs(2);

/// A try needs this much of the deadline. With less, the server's answer says more than a time-out would.
const LAST_TRY: Duration = secs(1);

type Answer = Response<Either<Full<Bytes>, Incoming>>;

#[derive(Clone)]
pub(crate) struct GatedClient {
    context: Arc<Context>,
    gate: Arc<Gate>,
    rights: Arc<Rights>,
    pool: Arc<Pool>,
    slow_writes: Arc<Mutex<SlowWrites>>,
}

impl GatedClient {
    pub(crate) fn new(context: Arc<Context>, gate: Arc<Gate>, rights: Arc<Rights>) -> Self {
        Self {
            pool: Arc::new(context.transport.wary_pool()),
            context,
            gate,
            rights,
            slow_writes: Arc::default(),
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
        let target = Target::parse(request.uri().path());
        // A call is traced only as part of something else.
        let span =
            if Span::current().is_none() { Span::none() } else { call_span::begin(&mut request, &target) };

        let answer = if target.write_verb(request.method()).is_some() {
            self.write_for_caller(request, target).instrument(span.clone()).await
        } else {
            self.read(request, &target).instrument(span.clone()).await.map_err(BoxError::from)
        };
        call_span::end(&span, answer.as_ref().ok().map(Response::status));
        answer
    }

    async fn read(&self, request: Request<Bytes>, target: &Target) -> Result<Answer, Failure> {
        let span = if target.name.is_empty() { LIST_DEADLINE } else { GET_DEADLINE }
            + self.context.timing().poll_gap();
        // Watches, logs and upgraded connections end when their caller is done with them.
        let is_stream = request.headers().contains_key(header::UPGRADE)
            || matches!(target.subresource.as_str(), "log" | "proxy")
            || query(&request).any(|(key, value)| key == "watch" && value != "false");
        if is_stream {
            let answer = self.retrying(span, |deadline| self.pool.open(request.clone(), deadline)).await?;
            return Ok(answer.map(Either::Right));
        }
        let ask = |deadline| self.pool.call_up_to(LIST_LIMIT, request.clone(), deadline);
        let answer = self.retrying(span, ask).await?;
        Ok(answer.map(|body| Either::Left(Full::new(body))))
    }

    /// Inside a reconcile a write needs that reconcile's tenure; outside one, its target's.
    async fn write_for_caller(&self, request: Request<Bytes>, target: Target) -> Result<Answer, BoxError> {
        let pass = Pass::current();
        let tenure = match &pass {
            Some(pass) => Some(pass.tenure.clone()),
            None if self.context.is_all_unsharded.load(Ordering::Relaxed) => self.gate.tenure(UNSHARDED),
            None => {
                self.context.shard_of(&home_of(&request, &target)).and_then(|shard| self.gate.tenure(shard))
            }
        };
        let counts = !target.is_event() && query(&request).all(|(key, _)| key != "dryRun");
        let is_guarded = request.method() == Method::POST
            || skim(request.body()).is_some_and(|meta| !meta.resource_version.is_empty());
        let answer = self.write(tenure.as_ref(), request).await?;
        if let Some(pass) = pass.filter(|_| counts && answer.status().is_success()) {
            let mut writes = pass.writes.lock();
            if writes.len() < MOST_REMEMBERED {
                writes.push(Written { target, reply: answer.body().clone(), is_guarded });
            }
        }
        Ok(answer.map(|body| Either::Left(Full::new(body))))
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
                Some(again) if again < began + self.context.timing().period * 2 => {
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

    /// Leave to send a write, and the time within which it counts as quick. A write may never outlive the
    /// tenure, so one that is expected to take long first waits for a renewal that covers it.
    async fn permit(&self, tenure: &Tenure, target: &Target) -> Option<(Permit, Duration)> {
        let timing = self.context.timing();
        let (usual, learnt) = (timing.write_deadline(), self.slow_writes.lock().span(target, Moment::now()));
        let needed = learnt.unwrap_or_default().max(timing.latency.write());
        let covered = self.gate.covered(tenure, needed, || self.context.news.send_replace(()));
        let _ = tokio::time::timeout(timing.renewal_cycle() * 3, covered).await;
        Some((self.gate.admit(tenure, usual.max(needed))?, timing.likely_write() + secs(2)))
    }

    pub(crate) async fn write(
        &self,
        tenure: Option<&Tenure>,
        mut request: Request<Bytes>,
    ) -> Result<Response<Bytes>, BoxError> {
        let target = Target::parse(request.uri().path());
        let permit = OptionFuture::from(tenure.map(|tenure| self.permit(tenure, &target))).await;
        let Some((permit, quick)) = permit.flatten() else {
            self.context.metrics.refused_writes.with_label_values(&["not_owner"]).inc();
            return Err(NotOwner { home: home_of(&request, &target) }.into());
        };
        // The server stops working on the request when we stop waiting for it.
        let timeout = permit.deadline.since(Moment::now()).as_millis().max(1);
        let others = request.uri().query().unwrap_or_default().split('&');
        let others: String = others
            .filter(|it| !it.is_empty() && !it.starts_with("timeout="))
            .flat_map(|it| [it, "&"])
            .collect();
        *request.uri_mut() = format!("{}?{others}timeout={timeout}ms", request.uri().path()).parse()?;
        let (verb, shard) = (target.write_verb(request.method()), permit.shard);
        if let Some(agent) =
            self.context.transport.user_agent_for(shard, request.headers().get(header::USER_AGENT))
        {
            request.headers_mut().insert(header::USER_AGENT, agent);
        }

        // In a task of its own: if a cancelled reconcile dropped the request, its outcome would be
        // unknown, and the hand-over would have to wait out its deadline.
        let (this, aimed_at, is_delete) = (self.clone(), target.clone(), request.method() == Method::DELETE);
        let answer = tokio::spawn(async move {
            let (sent, body) = (Moment::now(), request.body().clone());
            let answer = this.pool.call(request, permit.deadline).await;
            let is_settled = answer.as_ref().is_ok_and(|answer| !answer.status().is_server_error());
            let now = Moment::now();
            let (allowed, is_cut_short) = (permit.deadline.since(sent), permit.is_cut_short);
            let timed = Timed { quick, allowed, is_cut_short, took: now.since(sent), is_settled };
            if matches!(answer, Err(Failure::Connect(_))) {
                permit.settle();
                return answer;
            }
            this.slow_writes.lock().note(&aimed_at, &timed, || name_of(&body, &aimed_at), now);
            match &answer {
                Ok(answer) if answer.status().is_success() => permit
                    .settle_written(aimed_at.watched_resource(), revision_made(is_delete, answer.body())),
                _ if is_settled => permit.settle(),
                _ => {}
            }
            answer
        });
        let answer = answer.await?;
        if let Some(pass) = Pass::current().filter(|_| !target.is_event()) {
            let refusal = match &answer {
                Ok(answer) if answer.status().is_success() => None,
                Ok(answer) => Some(explain(answer.status(), answer.body())),
                Err(failure) => Some(failure.to_string()),
            };
            if let Some(refusal) = refusal {
                let text = format!("{} {}: {refusal}", verb.unwrap_or_default(), target.resource());
                let retry_at = answer.as_ref().ok().and_then(asked_back_at);
                *pass.refusal.lock() = Some(Refused { text, retry_at });
            }
        }
        let answer = answer?;

        if let Some(verb) = verb.filter(|_| !target.is_event() && is_refused_by_rbac(&answer)) {
            self.context.metrics.refused_writes.with_label_values(&["rbac"]).inc();
            let namespace = Some(target.namespace.clone()).filter(|namespace| !namespace.is_empty());
            let check = Check {
                verb: verb.into(),
                resource: target.resource(),
                namespace,
                name: target.name,
                ..Check::default()
            };
            self.rights.suspect(check, shard);
        }
        Ok(answer)
    }
}

/// Zero if it is not known. The reply to a write that removes its object, as that of a last finalizer
/// does, has the revision from before.
fn revision_made(is_delete: bool, reply: &[u8]) -> u64 {
    let may_have_removed = is_delete || memchr::memmem::find(reply, br#""deletionTimestamp":""#).is_some();
    skim(reply).filter(|_| !may_have_removed).map_or(0, |meta| revision(&meta.resource_version))
}

/// When the server says to come back; at most a minute from now.
pub(crate) fn asked_back_at<B>(answer: &Response<B>) -> Option<Moment> {
    let may_ask = matches!(answer.status(), StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
    Some(Moment::now() + retry_after(answer.headers()).filter(|_| may_ask)?.clamp(secs(1), secs(60)))
}

fn query(request: &Request<Bytes>) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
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

/// Quotas and admission answer 403 as well, but would refuse every replica alike. The words are the
/// same in JSON and in protobuf.
fn is_refused_by_rbac(answer: &Response<Bytes>) -> bool {
    let says = |words: &str| memchr::memmem::find(answer.body(), words.as_bytes()).is_some();
    answer.status() == StatusCode::FORBIDDEN && says(" is forbidden: User ") && says(" cannot ")
}
