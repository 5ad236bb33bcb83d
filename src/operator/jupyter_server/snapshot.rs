//! JupyterServers with their families, read once, for `plan` and `explain`.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
};

use super::{
    family::{self, Family, STATEFULSET_EVENTS},
    resource::{JupyterServer, MAIN_POD, PARENT_UID},
};
use crate::operator::listing;

/// The sessions in `namespaces`, or everywhere if none is named, with their children of `kinds`.
pub async fn read(
    client: &Client,
    namespaces: &[String],
    kinds: &[ApiResource],
) -> anyhow::Result<Vec<(JupyterServer, Family)>> {
    let servers = listing::list::<JupyterServer>(client, &(), namespaces, &ListParams::default())
        .await?
        .unwrap_or_default();
    if servers.is_empty() {
        return Ok(Vec::new());
    }
    let labelled = async |kind: &ApiResource, label: &str| {
        let listed =
            listing::list::<DynamicObject>(client, kind, namespaces, &ListParams::default().labels(label))
                .await?;
        let mut objects = listed.unwrap_or_default();
        objects.iter_mut().for_each(family::trim);
        anyhow::Ok(objects)
    };
    let mut sessions: Vec<_> = servers.into_iter().map(|server| (server, Family::default())).collect();
    let by_uid: HashMap<_, _> =
        sessions.iter().enumerate().map(|(index, (server, _))| (server.id().to_owned(), index)).collect();
    for kind in kinds {
        for child in labelled(kind, PARENT_UID).await?.into_iter().map(Arc::new) {
            for index in child.owner_references().iter().filter_map(|owner| by_uid.get(&owner.uid)) {
                let (server, family) = &mut sessions[*index];
                family.admit(server, kind, &child);
            }
        }
    }

    let pods = labelled(&ApiResource::erase::<Pod>(&()), MAIN_POD).await?;
    let pods: HashMap<_, _> = pods.iter().map(|pod| ((pod.namespace(), pod.name_any()), pod)).collect();
    let events = listing::events(client, namespaces, STATEFULSET_EVENTS).await;
    let events: Vec<_> = events.into_iter().map(Arc::new).collect();
    for (server, family) in &mut sessions {
        family.set_pod(server, pods.get(&(server.namespace(), family.pod_name(server))).copied());
        family.read_events(events.iter().cloned());
    }
    Ok(sessions)
}
