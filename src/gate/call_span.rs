//! The span of one call to the API server.

use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode};
use tracing::{Span, field};

use super::Target;
use crate::observe::{adopt, traceparent};

/// If the request has a `traceparent`, the span joins that trace, and takes its place in the header so that
/// the API server's spans come under it. The query is not recorded: an exec's holds its command, and maybe secrets.
pub(crate) fn begin(request: &mut Request<Bytes>, target: &Target) -> Span {
    let span = tracing::info_span!(
        "api",
        otel.name = format!("{} {}", request.method(), target.resource()),
        otel.kind = "client",
        otel.status_code = field::Empty,
        http.request.method = request.method().as_str(),
        http.response.status_code = field::Empty,
        url.path = request.uri().path(),
    );
    if let Some(parent) = request.headers().get("traceparent").and_then(|it| it.to_str().ok()) {
        adopt(&span, parent);
    }
    if let Some(own) = traceparent(&span).and_then(|it| HeaderValue::try_from(it).ok()) {
        request.headers_mut().insert("traceparent", own);
    }
    span
}

pub(crate) fn end(span: &Span, status: Option<StatusCode>) {
    span.record("http.response.status_code", status.map(|status| i64::from(status.as_u16())));
    if status.is_none_or(|status| status.is_client_error() || status.is_server_error()) {
        span.record("otel.status_code", "ERROR");
    }
}
