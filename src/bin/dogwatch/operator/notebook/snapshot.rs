//! Notebooks with their children, pods and warnings, read once, for `plan`, `explain` and `hand-back`.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use super::orphan;
use super::resource::{NAME_LABEL, Notebook, Service, StatefulSet};
use crate::operator::read::listing;
use crate::operator::read::namespaces::Namespaces;
use crate::operator::read::resource::Object;
use crate::operator::write::children::{find_child, is_owned_by};
use crate::operator::write::events::last_seen;

/// Objects by namespace, then by name.
#[derive(Default)]
pub struct ByName<K>(HashMap<String, HashMap<String, K>>);

impl<K: Object> ByName<K> {
    /// `None` if the kind is not installed.
    pub async fn read(
        client: &Client,
        kind: &K::DynamicType,
        namespaces: &[String],
        params: &ListParams,
    ) -> anyhow::Result<Option<Self>> {
        let Some(objects) = listing::list::<K>(client, kind, namespaces, params).await? else {
            return Ok(None);
        };
        let mut index = HashMap::<_, HashMap<_, _>>::new();
        for mut object in objects {
            object.meta_mut().managed_fields = None;
            index
                .entry(object.namespace().unwrap_or_default())
                .or_default()
                .insert(object.name_any(), object);
        }
        Ok(Some(Self(index)))
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&K> {
        self.0.get(namespace)?.get(name)
    }

    fn within(&self, namespace: &str) -> impl Iterator<Item = &K> {
        self.0.get(namespace).into_iter().flat_map(HashMap::values)
    }
}

#[derive(Default)]
pub struct Snapshot {
    pub notebooks: Vec<Notebook>,
    /// `None` if they may not be read.
    pub services: Option<ByName<Service>>,
    /// The namespaces that are being deleted, as far as they may be read.
    pub terminating: HashSet<String>,
    /// By the Notebook's uid.
    warnings: HashMap<Option<String>, Vec<Event>>,
    statefulsets: ByName<StatefulSet>,
    pods: ByName<Pod>,
}

impl Snapshot {
    /// Reads the Notebooks in `namespaces`, or everywhere if none is named.
    pub async fn read(client: &Client, namespaces: &[String]) -> anyhow::Result<Self> {
        let all = ListParams::default();
        let notebooks = listing::list::<Notebook>(client, &(), namespaces, &all).await?.unwrap_or_default();
        if notebooks.is_empty() {
            return Ok(Self::default());
        }
        let warnings = listing::events(client, namespaces, "involvedObject.kind=Notebook,type=Warning").await;
        let homes = notebooks.iter().map(Notebook::namespace);
        Ok(Self {
            terminating: Namespaces::new(client.clone()).terminating(homes).await,
            services: ByName::read(client, &(), namespaces, &all).await.ok().flatten(),
            warnings,
            notebooks,
            statefulsets: ByName::read(client, &(), namespaces, &all).await?.unwrap_or_default(),
            pods: ByName::read(client, &(), namespaces, &all.labels(NAME_LABEL)).await?.unwrap_or_default(),
        })
    }

    /// The StatefulSet that the Notebook owns, under any name, or else the one that has its name.
    pub fn statefulset(&self, notebook: &Notebook) -> Option<&StatefulSet> {
        let named = self.statefulsets.get(notebook.namespace(), notebook.name());
        let all = || self.statefulsets.within(notebook.namespace());
        find_child(&notebook.metadata, named, all, |child: &StatefulSet| orphan::is_own(notebook, child))
    }

    /// The Notebook's own StatefulSet, and its pod.
    pub fn workload(&self, notebook: &Notebook) -> Option<(&StatefulSet, Option<&Pod>)> {
        let statefulset =
            self.statefulset(notebook).filter(|child| is_owned_by(&child.metadata, &notebook.metadata))?;
        Some((statefulset, self.pod(statefulset)))
    }

    pub fn pod(&self, statefulset: &StatefulSet) -> Option<&Pod> {
        let pod = self.pods.get(statefulset.metadata.namespace.as_deref()?, &statefulset.pod_name());
        pod.filter(|pod| is_owned_by(&pod.metadata, &statefulset.metadata))
    }

    /// The message of the Notebook's latest Warning that begins with `prefix`.
    pub fn last_warning(&self, notebook: &Notebook, prefix: &str) -> Option<&str> {
        // The StatefulSet's controller warns of each evicted pod that it replaces, which refuses nothing.
        let warnings = self.warnings.get(&notebook.metadata.uid)?.iter();
        let warnings = warnings.filter(|event| event.reason.as_deref() != Some("RecreatingFailedPod"));
        let wanted = warnings.filter(|event| event.message.as_ref().is_some_and(|it| it.starts_with(prefix)));
        wanted.max_by_key(|event| last_seen(event))?.message.as_deref()
    }

    /// Why its StatefulSet's controller could not make the pod, if it should have one and has none.
    pub fn pod_refusal(&self, notebook: &Notebook) -> Option<&str> {
        let is_podless = !notebook.is_stopped() && self.workload(notebook)?.1.is_none();
        self.last_warning(notebook, "Reissued from statefulset/").filter(|_| is_podless)
    }
}
