//! The operator's LISTs: noted if they fail, and cut down to its namespaces if it is sharded.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Response, StatusCode};
use serde_json::json;

use super::forward;
use super::pages::{PAGE_SIZE, Page, Pages};
use super::request::Asked;
use crate::protocol::{Moment, secs};
use crate::wrap::instance::Instance;
use crate::wrap::refusal::{Refusal, with_json_head};
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;
use crate::wrap::watchers::Client;

pub(super) async fn answer(
    shared: &Arc<Shared>,
    instance: &Instance,
    watched: Watched,
    asked: Asked,
) -> Result<Response<Body>, Refusal> {
    loop {
        let answer = match instance.view.is_sharded() {
            true => filtered(shared, instance, &watched, &asked).await,
            false => forward::read(shared, instance, Asked::new(asked.request.clone())).await,
        };
        let (now, timing, client) = (Moment::now(), shared.context().timing(), asked.client());
        let is_fault = match &answer {
            _ if asked.is_impersonating() => false,
            Err(refusal) if refusal.is_fault() => {
                let fault = refusal.is_for_lack_of_rights().then(|| refusal.ending.clone());
                instance.watchers.lock().unlisted(&watched, client, fault, timing, now)
            }
            _ => {
                instance.watchers.lock().listed(&watched, client, now);
                false
            }
        };
        if is_fault {
            shared.wake_ring();
        }
        // Other clients try again by themselves. kopf's watcher would die.
        if !is_fault || client != Client::Kopf {
            return answer;
        }
        tokio::time::sleep(secs(1)).await;
    }
}

/// One page if the client follows pages, and else all of them as one list.
async fn filtered(
    shared: &Arc<Shared>,
    instance: &Instance,
    watched: &Watched,
    asked: &Asked,
) -> Result<Response<Body>, Refusal> {
    let version = asked.parameter("resourceVersion");
    let limit = asked.parameter("limit").parse::<u32>().ok().filter(|&limit| limit > 0 && version != "0");
    let mut pages = Pages {
        watched: watched.clone(),
        headers: asked.json_headers(true),
        view: instance.view.clone(),
        size: limit.unwrap_or(PAGE_SIZE).min(PAGE_SIZE),
        exact_version: if asked.parameter("resourceVersionMatch") == "Exact" {
            version
        } else {
            String::new()
        },
        continuation: asked.parameter("continue"),
    };
    let Page { api_version, kind, version, items } = pages.next(shared).await?;
    let mut metadata = json!({"resourceVersion": version});
    if limit.is_some() && !pages.continuation.is_empty() {
        metadata["continue"] = std::mem::take(&mut pages.continuation).into();
    }
    let head = format!(
        r#"{{"apiVersion":{},"kind":{},"metadata":{metadata},"items":["#,
        json!(api_version),
        json!(kind)
    );

    let later = stream::try_unfold((pages, Arc::clone(shared)), async |(mut pages, shared)| {
        if pages.continuation.is_empty() {
            return Ok(None);
        }
        let page = pages.next(&shared).await.map_err(|refusal| refusal.code().to_string())?;
        Ok::<_, String>(Some((page.items, (pages, shared))))
    });
    let mut has_begun = false;
    let items = stream::iter([Ok(items)]).chain(later).map(move |items| {
        let mut text = Vec::new();
        for item in items? {
            text.extend(std::mem::replace(&mut has_begun, true).then_some(b','));
            text.extend_from_slice(&item);
        }
        Ok::<_, String>(Bytes::from(text))
    });
    let body = stream::iter([Ok(head.into())]).chain(items).chain(stream::iter([Ok("]}".into())]));
    Ok(with_json_head(StatusCode::OK, Body::from_stream(body)))
}
