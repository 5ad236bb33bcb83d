//! What the proxy answers by itself. Refusals are the API server's, word for word.

use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http::{HeaderValue, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use serde_json::{Value, json};

use crate::testbed::requests::Attributes;

/// An error resets one HTTP/2 stream. Other failures are acted out on the socket.
pub(super) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

const DRIP_INTERVAL: Duration = Duration::from_millis(200);
const ENDLESS_ITEM_BYTES: usize = 32 << 10;

pub(super) fn body(chunks: impl Stream<Item = hyper::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data))).boxed_unsync()
}

pub(super) fn forbidden(user: &str, request: &Attributes, path: &str) -> Response<Body> {
    let Attributes { verb, group, resource, namespace, name, .. } = request;
    let message = if resource.is_empty() {
        format!("forbidden: User {user:?} cannot {verb} path {path:?}")
    } else {
        let kind = if group.is_empty() { resource.clone() } else { format!("{resource}.{group}") };
        let subject = if name.is_empty() { kind } else { format!("{kind} {name:?}") };
        let scope = match namespace.as_str() {
            "" => "at the cluster scope".to_owned(),
            namespace => format!("in the namespace {namespace:?}"),
        };
        let resource = request.full_resource();
        format!(
            "{subject} is forbidden: User {user:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}"
        )
    };
    let details = [("name", name), ("group", group), ("kind", resource)];
    let mut status = status(StatusCode::FORBIDDEN, "Forbidden", &message);
    status["details"] =
        details.into_iter().filter(|(_, v)| !v.is_empty()).map(|(k, v)| (k, v.as_str())).collect();
    json_response(StatusCode::FORBIDDEN, &status)
}

/// An answer that is the same for every request.
pub(super) fn refusal(code: StatusCode) -> Response<Body> {
    let (reason, message) = match code.as_u16() {
        401 => ("Unauthorized", "Unauthorized"),
        404 => ("NotFound", "the server could not find the requested resource"),
        413 => ("RequestEntityTooLarge", "Request entity too large"),
        503 => ("ServiceUnavailable", "the server is currently unable to handle the request"),
        _ => ("InternalError", "Internal error occurred: injected fault"),
    };
    json_response(code, &status(code, reason, message))
}

pub(super) fn gone(request: &Attributes) -> Response<Body> {
    let status = status(StatusCode::GONE, "Expired", "too old resource version");
    if request.is_watch() {
        response(StatusCode::OK, "application/json", format!("{{\"type\":\"ERROR\",\"object\":{status}}}\n"))
    } else {
        json_response(StatusCode::GONE, &status)
    }
}

pub(super) fn too_many_requests(retry_after: Duration) -> Response<Body> {
    let text = "Too many requests, please try again later.\n".to_owned();
    let mut response = response(StatusCode::TOO_MANY_REQUESTS, "text/plain; charset=utf-8", text);
    let seconds = retry_after.as_secs().saturating_add(u64::from(retry_after.subsec_nanos() > 0));
    response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
    response
}

pub(super) fn empty_watch() -> Response<Body> {
    response(StatusCode::OK, "application/json", String::new())
}

pub(super) fn dripping_watch() -> Response<Body> {
    let newlines = stream::repeat(()).then(|()| async {
        tokio::time::sleep(DRIP_INTERVAL).await;
        Ok(Bytes::from_static(b"\n"))
    });
    empty_watch().map(|_| body(newlines))
}

pub(super) fn endless_list(request: &Attributes) -> Response<Body> {
    let start = r#"{"kind":"List","apiVersion":"v1","metadata":{"resourceVersion":"1"},"items":["#;
    let namespace = json!(if request.namespace.is_empty() { "default" } else { &request.namespace });
    let padding = "x".repeat(ENDLESS_ITEM_BYTES);
    let items = (0_u64..).map(move |n| {
        let identity = format!(r#""name":"endless-{n}","namespace":{namespace},"uid":"{n}""#);
        format!(
            r#"{{"metadata":{{{identity},"resourceVersion":"1","annotations":{{"padding":"{padding}"}}}}}},"#
        )
    });
    let chunks = stream::iter(std::iter::once(start.to_owned()).chain(items)).then(|text| async {
        // The proxy has one thread, and other responses need their turn.
        tokio::task::yield_now().await;
        Ok(Bytes::from(text))
    });
    empty_watch().map(|_| body(chunks))
}

fn status(code: StatusCode, reason: &str, message: &str) -> Value {
    json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": reason,
        "code": code.as_u16(),
    })
}

fn json_response(code: StatusCode, body: &Value) -> Response<Body> {
    response(code, "application/json", format!("{body}\n"))
}

fn response(code: StatusCode, content_type: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(Full::from(body).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
