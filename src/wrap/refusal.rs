//! An answer that is no success, from the API server or made up here.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use serde_json::{Value, json};

use super::protobuf;
use crate::client::Failure;
use crate::feed::pager::PageError;
use crate::feed::short_watch;
use crate::protocol::{Cause, Ending};

pub(super) struct Refusal {
    pub(super) answer: Box<Response<Bytes>>,
    /// What it means for the chain of watches that met it.
    pub(super) ending: Ending,
}

impl Refusal {
    /// An error that `wrap` makes up, as a `Status` like the API server's.
    pub(super) fn new(code: StatusCode, message: &str) -> Self {
        let mut answer = json_answer(code, &status(code, message));
        if code == StatusCode::SERVICE_UNAVAILABLE {
            answer.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        Self { answer: Box::new(answer), ending: Ending::Transient(Cause::new(message)) }
    }

    pub(super) fn code(&self) -> StatusCode {
        self.answer.status()
    }

    /// The `Status` in its answer, for an `ERROR` event. A proxy on the way may have answered with plain text.
    pub(super) fn status(&self) -> Value {
        let body = self.answer.body();
        serde_json::from_slice(body).ok().filter(|it: &Value| it["kind"] == "Status").unwrap_or_else(|| {
            let mut status = status(self.code(), "");
            status["message"] =
                protobuf::message_of(body).unwrap_or_else(|| String::from_utf8_lossy(body).into()).into();
            status
        })
    }

    /// An operator's LIST is large and a standby's probe is small, so a time-out or a 5xx may strike only
    /// the first. The standby would seem to do better, take the shard, and fail in turn. Only a 401 or 403
    /// strikes both alike, so only these count against a replica.
    pub(super) fn is_for_lack_of_rights(&self) -> bool {
        matches!(self.code(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
    }

    /// Whether the same request may work later, or on another replica.
    pub(super) fn is_fault(&self) -> bool {
        self.code().is_server_error() || self.is_for_lack_of_rights()
    }
}

impl From<Response<Bytes>> for Refusal {
    fn from(answer: Response<Bytes>) -> Self {
        let ending = short_watch::refusal(&answer);
        Self { answer: Box::new(answer), ending }
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        // Clients repeat a request after a 503. A write that may have arrived must not be repeated, so only
        // a request that was certainly not sent gets one.
        let code = match failure {
            Failure::Connect(_) => StatusCode::SERVICE_UNAVAILABLE,
            Failure::Deadline | Failure::Preempted => StatusCode::GATEWAY_TIMEOUT,
            Failure::Broken(_) | Failure::TooLarge(_) => StatusCode::BAD_GATEWAY,
        };
        Self { answer: Self::new(code, &format!("the API server: {failure}")).answer, ending: failure.into() }
    }
}

impl From<PageError> for Refusal {
    fn from(error: PageError) -> Self {
        match error {
            PageError::Failed(failure) => failure.into(),
            PageError::Refused(answer) => (*answer).into(),
            other => Self::new(StatusCode::BAD_GATEWAY, &format!("the API server: {other}")),
        }
    }
}

pub(super) fn status(code: StatusCode, message: &str) -> Value {
    let reason = match code {
        StatusCode::GONE => "Expired".into(),
        StatusCode::GATEWAY_TIMEOUT => "Timeout".into(),
        other => other.canonical_reason().unwrap_or_default().replace(' ', ""),
    };
    json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
        "message": format!("dogwatch: {message}"), "reason": reason, "code": code.as_u16(),
    })
}

pub(super) fn json_answer(code: StatusCode, object: &Value) -> Response<Bytes> {
    with_json_head(code, object.to_string().into())
}

pub(super) fn with_json_head<B>(code: StatusCode, body: B) -> Response<B> {
    let mut answer = Response::new(body);
    *answer.status_mut() = code;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    answer
}
