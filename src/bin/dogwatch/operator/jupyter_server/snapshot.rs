//! JupyterServers with their dependents, read once, for `plan`, `explain` and `hand-back`.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Client, ResourceExt};

use super::dependents::{self, Dependents, STATEFULSET_EVENTS};
use super::resource::{JupyterServer, MAIN_POD, PARENT_UID};
use crate::operator::read::listing;

/// The sessions in `namespaces`, or everywhere if none is named, with their children of `kinds`.
pub async fn read(
    client: &Client,
    namespaces: &[String],
    kinds: &[ApiResource],
) -> anyhow::Result<Vec<(JupyterServer, Dependents)>> {
    let mut servers = listing::list::<JupyterServer>(client, &(), namespaces, &ListParams::default())
        .await?
        .unwrap_or_default();
    servers.iter_mut().for_each(JupyterServer::trim);
    if servers.is_empty() {
        return Ok(Vec::new());
    }
    let labelled = async |kind: &ApiResource, label: &str| {
        let listed =
            listing::list::<DynamicObject>(client, kind, namespaces, &ListParams::default().labels(label))
                .await?;
        let mut objects = listed.unwrap_or_default();
        objects.iter_mut().for_each(dependents::trim);
        anyhow::Ok(objects)
    };
    let mut sessions: Vec<_> = servers.into_iter().map(|server| (server, Dependents::default())).collect();
    let by_name: HashMap<_, _> = sessions
        .iter()
        .enumerate()
        .map(|(index, (server, _))| ((server.metadata.namespace.clone(), server.name_any()), index))
        .collect();
    for kind in kinds {
        for child in labelled(kind, PARENT_UID).await?.into_iter().map(Arc::new) {
            let parents = dependents::parent_names(&child);
            for index in
                parents.iter().filter_map(|name| by_name.get(&(child.namespace(), (*name).to_owned())))
            {
                let (server, dependents) = &mut sessions[*index];
                dependents.admit(server, kind, &child);
            }
        }
    }

    let pods = labelled(&ApiResource::erase::<Pod>(&()), MAIN_POD).await?;
    let pods: HashMap<_, _> = pods.iter().map(|pod| ((pod.namespace(), pod.name_any()), pod)).collect();
    let mut events = listing::events(client, namespaces, STATEFULSET_EVENTS).await;
    for (server, dependents) in &mut sessions {
        dependents.set_pod(
            server,
            pods.get(&(server.metadata.namespace.clone(), dependents.pod_name(server))).copied(),
        );
        let uid = dependents.statefulset.as_ref().and_then(|set| set.uid());
        dependents.read_events(events.remove(&uid).into_iter().flatten().map(Arc::new));
    }
    Ok(sessions)
}
