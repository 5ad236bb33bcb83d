//! Reporting a write loop, with the name of whoever is on the other side of it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta};
use serde::Deserialize;

use super::Controller;
use crate::client::{get, with_query};
use crate::gate::{Target, Tenure};
use crate::objects::event::Notice;
use crate::objects::metadata::Whole;
use crate::protocol::{Moment, secs};

impl Controller {
    /// `ours` is the object as our last write left it. While our reconciler is held, the other side of a fight
    /// writes again. So the object is read a few times, and whoever's entry in `managedFields` has changed is named.
    pub(super) async fn report_loop(
        self: Arc<Self>,
        tenure: Tenure,
        about: ObjectReference,
        target: Target,
        ours: ObjectMeta,
    ) {
        let mut other_writer = None;
        for _ in 0..3 {
            tokio::time::sleep(secs(1)).await;
            other_writer = self
                .managed_fields(&target)
                .await
                .and_then(|entries| find_other_writer(&entries, &ours, &target));
            if other_writer.is_some() {
                break;
            }
        }
        let cause = match &other_writer {
            Some(manager) => format!("field manager {manager:?} keeps changing it too"),
            None => "no other writer was seen, so each reconcile probably changes it".to_owned(),
        };
        let object = format!("{} {}", target.resource(), target.name);
        let message = format!(
            "{object} is being rewritten without end: {cause}. Its writes are slowed until that stops."
        );
        tracing::warn!(
            controller = &*self.spec.name,
            namespace = target.namespace,
            object,
            rival = other_writer,
            "write loop"
        );
        self.replica.events.post_once(tenure, &about, &Notice::warning("WriteLoop", message));
    }

    /// By LIST, because a controller has that right on what it watches, and may lack GET.
    async fn managed_fields(&self, target: &Target) -> Option<Vec<ManagedFieldsEntry>> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Whole>,
        }
        let path = with_query(
            &target.collection_path(),
            [("fieldSelector", &*format!("metadata.name={}", target.name))],
        );
        let answer = self
            .replica
            .transport
            .pool()
            .call(get(&path), Moment::now() + self.replica.ring.timing().read_timeout())
            .await
            .ok()?;
        serde_json::from_slice::<List>(answer.body()).ok()?.items.pop()?.metadata.managed_fields
    }
}

fn find_other_writer(entries: &[ManagedFieldsEntry], ours: &ObjectMeta, target: &Target) -> Option<String> {
    let known = ours.managed_fields.as_deref().unwrap_or_default();
    // Another controller may be writing the object's status all the while. Only writers of the part that we wrote count.
    let mut same_part = entries.iter().filter(|entry| {
        entry.subresource.as_deref().is_some_and(|it| it == "status") == (target.subresource == "status")
    });
    // When the other writer takes our fields, our own entry changes too, but keeps its time. So a writer is known
    // by a new time or, since times are whole seconds, by owning more fields than before.
    let has_written = |entry: &&ManagedFieldsEntry| {
        !known.iter().any(|old| {
            (&old.manager, &old.operation, &old.time) == (&entry.manager, &entry.operation, &entry.time)
        })
    };
    let has_gained = |entry: &&ManagedFieldsEntry| {
        let size = |entry: &ManagedFieldsEntry| {
            entry.fields_v1.as_ref().map_or(0, |fields| fields.0.to_string().len())
        };
        known.iter().any(|old| {
            (&old.manager, &old.subresource) == (&entry.manager, &entry.subresource)
                && size(old) < size(entry)
        })
    };
    same_part.find(|entry| has_written(entry) || has_gained(entry))?.manager.clone()
}
