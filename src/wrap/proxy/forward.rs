//! Requests whose bodies pass as they are: reads, writes through the gate, and upgraded connections.

use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::Body;
use futures::stream;
use http::{Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tracing::Instrument;

use super::request::Asked;
use super::{freshness, futile};
use crate::client::{Failure, within};
use crate::feed::short_watch::read_refusal;
use crate::gate::call::Effect;
use crate::gate::{Tenure, call_span};
use crate::protocol::{Moment, secs};
use crate::wrap::instance::Instance;
use crate::wrap::refusal::Refusal;
use crate::wrap::shared::Shared;

/// The API server's own limit, and a second to hear of it.
const LONGEST_READ: Duration = secs(61);

pub(super) fn read_deadline(shared: &Shared) -> Moment {
    Moment::now() + LONGEST_READ + shared.ring().timing().read_delay()
}

pub(super) async fn read(
    shared: &Shared,
    instance: &Instance,
    mut asked: Asked,
) -> Result<Response<Body>, Refusal> {
    freshness::ensure(shared, instance, &mut asked);
    let is_stream = asked.effect == Effect::Stream;
    let answer = shared.pool.open(asked.request, read_deadline(shared)).await?;
    if answer.status().is_client_error() || answer.status().is_server_error() {
        let mut answer = read_refusal(answer, shared.ring().timing()).await;
        answer.headers_mut().remove(header::CONTENT_LENGTH);
        return Err(answer.into());
    }
    Ok(answer.map(if is_stream { Body::new } else { unless_stalled }))
}

fn unless_stalled(body: Incoming) -> Body {
    Body::from_stream(stream::try_unfold(body, async |mut body| {
        let frame = within(Moment::now() + LONGEST_READ, body.frame()).await?.transpose();
        let data = frame.map_err(Failure::from_error)?.map(|frame| frame.into_data().unwrap_or_default());
        Ok::<_, Failure>(data.map(|data| (data, body)))
    }))
}

/// A 503, because kopf retries that. After a 403, 404 or 409 it never looks at the object again.
fn not_held(shared: &Shared) -> Refusal {
    shared.replica.metrics.refused_writes.with_label_values(&["not_owner"]).inc();
    Refusal::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "the write was not sent: this replica does not hold the Lease",
    )
}

fn tenure_for(shared: &Shared, instance: &Instance, asked: &Asked) -> Result<Tenure, Refusal> {
    let namespace = &asked.target.namespace;
    let Some(shard) = instance.view.shard_for_write(namespace) else {
        shared.replica.metrics.refused_writes.with_label_values(&["not_owner"]).inc();
        let what = if namespace.is_empty() {
            "cluster-scoped objects".into()
        } else {
            format!("in {namespace}, which is another shard's")
        };
        return Err(Refusal::new(
            StatusCode::FORBIDDEN,
            &format!("with --shards, the operator may not write {what}"),
        ));
    };
    instance.tenure(shard).ok_or_else(|| not_held(shared))
}

pub(super) async fn write(
    shared: &Shared,
    instance: &Instance,
    asked: Asked,
) -> Result<Response<Body>, Refusal> {
    if shared.options.runs_on_standbys && instance.tenures.get().is_none() && !asked.target.is_event() {
        let answer = futile::answer(shared, &asked, read_deadline(shared)).await;
        instance.was_refused.store(answer.is_none(), Ordering::Relaxed);
        if let Some(answer) = answer {
            return Ok(answer.map(Body::from));
        }
    }
    let tenure = tenure_for(shared, instance, &asked)?;
    let Asked { mut request, target, .. } = asked;
    request.headers_mut().remove(header::ACCEPT_ENCODING);
    let span = call_span::begin(&mut request, &target);
    let written = shared.replica.client.write(&tenure, request);
    let answer = tokio::select! {
        biased;
        () = instance.ending.cancelled() => Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the operator is being ended")),
        answer = written.instrument(span.clone()) => answer.map_err(|error| match error.downcast::<Failure>() {
            Ok(failure) => (*failure).into(),
            Err(other) => Refusal::new(StatusCode::SERVICE_UNAVAILABLE, &other.to_string()),
        }),
    };
    call_span::end(&span, answer.as_ref().ok().map(Response::status));
    Ok(answer?.map(Body::from))
}

/// An exec or a port-forward needs a tenure to begin, and is cut when that ends or the operator is ended.
pub(super) async fn connect(
    shared: &Shared,
    instance: &Instance,
    mut asked: Asked,
) -> Result<Response<Body>, Refusal> {
    let tenure = tenure_for(shared, instance, &asked)?;
    let near = hyper::upgrade::on(&mut asked.request);
    Ok(splice(
        instance,
        near,
        shared.replica.client.connect(tenure, asked.request, read_deadline(shared)).await?,
    ))
}

/// If the API server has agreed to an upgrade, joins its connection to the operator's until either ends.
pub(super) fn splice(instance: &Instance, near: OnUpgrade, mut answer: Response<Incoming>) -> Response<Body> {
    if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        let far = hyper::upgrade::on(&mut answer);
        tokio::spawn(instance.ending.clone().run_until_cancelled_owned(async move {
            if let Ok((near, far)) = tokio::try_join!(near, far) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(near), &mut TokioIo::new(far)).await;
            }
        }));
    }
    answer.map(Body::new)
}
