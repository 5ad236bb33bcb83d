//! The operator's LISTs. A refusal is reported to the ring, and a sharded operator gets only the objects of
//! its own namespaces.

use std::sync::Arc;

use axum::body::Body;
use futures::{StreamExt, stream};
use http::{Response, StatusCode};
use serde_json::json;

use super::forward;
use super::pages::Pages;
use super::request::Asked;
use crate::feed::wire::Page;
use crate::protocol::{Moment, secs};
use crate::wrap::encoding::Encoding;
use crate::wrap::instance::{Instance, View};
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
        let (now, timing, client) = (Moment::now(), shared.ring().timing(), asked.client());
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
        // Other clients try a refused LIST again by themselves. kopf's watcher would die, so for kopf it is
        // tried again here.
        if !is_fault || client != Client::Kopf {
            return answer;
        }
        tokio::time::sleep(secs(1)).await;
    }
}

/// The list with only this instance's objects. It is sent while it is fetched, and its `continue` token is
/// known only at the end, so its metadata comes after its items.
async fn filtered(
    shared: &Arc<Shared>,
    instance: &Instance,
    watched: &Watched,
    asked: &Asked,
) -> Result<Response<Body>, Refusal> {
    let version = asked.parameter("resourceVersion");
    let mut pages =
        Pages::of(shared, asked.source(watched, &instance.view), asked.headers(Encoding::Json, true));
    pages.continuation = asked.parameter("continue");
    pages.limit = asked.parameter("limit").parse().ok().filter(|&limit| limit > 0 && version != "0");
    if asked.parameter("resourceVersionMatch") == "Exact" {
        pages.source.exact_version = version;
    }
    let first = pages.next_in(&instance.view).await?;
    let items = first.columns.as_ref().map_or(r#""items""#.into(), |columns| {
        format!(r#""columnDefinitions":{},"rows""#, String::from_utf8_lossy(columns))
    });
    let head =
        format!(r#"{{"apiVersion":{},"kind":{},{items}:["#, json!(first.api_version), json!(first.kind));

    let list = FilteredList { view: instance.view.clone(), pages, first: Some(first), has_items: false };
    let rest = stream::try_unfold(list, async |mut list| {
        Ok::<_, String>(list.next().await?.map(|part| (part, list)))
    });
    Ok(with_json_head(StatusCode::OK, Body::from_stream(stream::iter([Ok(head.into_bytes())]).chain(rest))))
}

struct FilteredList {
    view: View,
    pages: Pages,
    first: Option<Page>,
    has_items: bool,
}

impl FilteredList {
    /// The next part of the body. An error breaks the connection, so that the client cannot take part of
    /// the list for all of it.
    async fn next(&mut self) -> Result<Option<Vec<u8>>, String> {
        let Page { version, items, .. } = match self.first.take() {
            Some(page) => page,
            None if self.pages.is_over() => return Ok(None),
            None => self.pages.next_in(&self.view).await.map_err(|refusal| refusal.code().to_string())?,
        };
        let mut text = Vec::with_capacity(items.iter().map(|item| item.len() + 1).sum());
        for item in items {
            text.extend(std::mem::replace(&mut self.has_items, true).then_some(b','));
            text.extend_from_slice(&item);
        }
        if self.pages.is_over() {
            let mut metadata = json!({"resourceVersion": version});
            if !self.pages.continuation.is_empty() {
                metadata["continue"] = self.pages.continuation.as_str().into();
            }
            text.extend(format!(r#"],"metadata":{metadata}}}"#).bytes());
        }
        Ok(Some(text))
    }
}
