//! Passes Events about a Notebook's StatefulSet and pod on to the Notebook, where the web app looks.
//!
//! It is a controller of its own, so that a storm of Events queues behind no Notebook's start.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use kube::runtime::controller::Action;

use super::context::Context;
use super::resource::{Notebook, StatefulSet};
use crate::operator::write::events::{Notice, last_seen};

const CATCH_UP: Duration = Duration::from_secs(5);

pub async fn reconcile(notebook: Arc<Notebook>, context: Arc<Context>) -> Result<Action, Infallible> {
    if notebook.is_deleted() {
        return Ok(Action::await_change());
    }
    let statefulset = context.caches.owned_statefulset(&notebook);
    let name = statefulset.as_deref().map_or(notebook.name(), StatefulSet::name);
    let mut events = Vec::new();
    for feed in &context.caches.events {
        events.extend(feed.about(notebook.namespace(), name).into_iter().map(|event| (event, feed)));
    }
    let Some(statefulset) = &statefulset else {
        // Events and StatefulSets come on separate watches, so an Event can arrive before the StatefulSet
        // that it is about. The relay then looks again later.
        return Ok(if events.is_empty() { Action::await_change() } else { Action::requeue(CATCH_UP) });
    };
    // An Event names its subject, but the name may be that of someone else's pod, or of an earlier
    // Notebook's. So only the uid counts. An Event that does not match stays in the index, since its pod
    // may have yet to reach the cache.
    let own = [statefulset.uid(), context.caches.pod(statefulset).and_then(|pod| pod.uid())];
    events
        .retain(|(event, _)| event.involved_object.uid.is_some() && own.contains(&event.involved_object.uid));
    // The web app shows the Event that was created last.
    events.sort_by_key(|(event, _)| last_seen(event));
    for (event, feed) in events {
        if context.writer.try_post(&notebook, &reissue(&event)).await.is_some() {
            feed.unindex(name, &event.metadata);
        }
    }
    Ok(Action::await_change())
}

fn reissue(event: &Event) -> Notice {
    let text = |text: &Option<String>| text.clone().unwrap_or_default();
    let (kind, name) = (text(&event.involved_object.kind).to_lowercase(), text(&event.involved_object.name));
    let message = format!("Reissued from {kind}/{name}: {}", text(&event.message));
    let notice = Notice::normal(text(&event.reason), message).caused_by(text(&event.metadata.uid));
    let count = event.series.as_ref().and_then(|series| series.count).or(event.count);
    Notice { is_warning: text(&event.type_) == "Warning", count: count.unwrap_or(1).max(1), ..notice }
}
