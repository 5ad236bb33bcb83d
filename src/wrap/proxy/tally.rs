//! Counts the answers that the operator gets, so that requests which keep failing are reported.

use axum::body::Body;
use http::{Response, StatusCode};

use super::request::Asked;
use crate::client::{PAGE_LIMIT, read_body};
use crate::gate::call::{Call, Effect};
use crate::protocol::{LONGEST_REQUEST, Moment};
use crate::wrap::errors::Action;
use crate::wrap::instance::Instance;
use crate::wrap::refusal::Refusal;
use crate::wrap::watchers::{Client, is_optional_for_kopf};

/// `None` if a failure of this request would say nothing of the operator's work. A standby's writes are meant to
/// fail, another user may lack any right, an exec or a log fails with its pod, and discovery with any broken extension.
pub(super) fn action(instance: &Instance, asked: &Asked) -> Option<Action> {
    let Asked { target, effect, .. } = asked;
    let resource = target.resource();
    let is_read = matches!(effect, Effect::Read | Effect::List | Effect::Watch);
    let is_counted = instance.tenures.get().is_some()
        && !asked.is_impersonating()
        && !target.plural.is_empty()
        && (is_read || *effect == Effect::Write)
        && !(is_read && asked.client() == Client::Kopf && is_optional_for_kopf(&resource));
    let detail = if asked.parameter("continue").is_empty() { &target.name } else { Action::LATER_PAGE };
    // Reviews are posted, but one that works must not pass for a write that works.
    let verb = if *effect == Effect::Read { "get" } else { Call::of(&asked.request).verb };
    is_counted.then(|| Action { verb, resource, namespace: target.namespace.clone(), detail: detail.into() })
}

pub(super) async fn note(
    instance: &Instance,
    action: Option<Action>,
    answer: Result<Response<Body>, Refusal>,
) -> Result<Response<Body>, Refusal> {
    let Some(action) = action else { return answer };
    // Only its body tells an ordinary 403 from a missing right.
    let answer = match answer {
        Ok(answer) if answer.status() == StatusCode::FORBIDDEN => {
            let (head, body) = answer.into_parts();
            let body = read_body(body, PAGE_LIMIT, Moment::now() + LONGEST_REQUEST).await;
            Err(Response::from_parts(head, body.unwrap_or_default()).into())
        }
        other => other,
    };
    let (code, body) = match &answer {
        Ok(answer) => (answer.status(), &[][..]),
        Err(Refusal { answer, .. }) => (answer.status(), &answer.body()[..]),
    };
    instance.errors.lock().note(&action, code, body, Moment::now());
    answer
}
