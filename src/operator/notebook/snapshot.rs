//! Notebooks with their StatefulSets and pods, read once, for `plan` and `explain`.

use std::{collections::HashMap, fmt::Debug};

use k8s_openapi::api::core::v1::Pod;
use kube::{Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;

use super::{
    pod,
    resource::{NAME_LABEL, Notebook, StatefulSet},
};
use crate::operator::{
    children::{find_child, is_owned_by},
    listing,
};

/// Objects by namespace, then by name.
pub struct Index<K>(HashMap<String, HashMap<String, K>>);

impl<K: Resource + Clone + Debug + DeserializeOwned> Index<K> {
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
        let mut index = Self::default();
        for mut object in objects {
            object.meta_mut().managed_fields = None;
            index
                .0
                .entry(object.namespace().unwrap_or_default())
                .or_default()
                .insert(object.name_any(), object);
        }
        Ok(Some(index))
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&K> {
        self.0.get(namespace)?.get(name)
    }

    fn within(&self, namespace: &str) -> impl Iterator<Item = &K> {
        self.0.get(namespace).into_iter().flat_map(HashMap::values)
    }
}

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

#[derive(Default)]
pub struct Snapshot {
    pub notebooks: Vec<Notebook>,
    statefulsets: Index<StatefulSet>,
    pods: Index<Pod>,
}

impl Snapshot {
    /// Reads the Notebooks in `namespaces`, or everywhere if none is named.
    pub async fn read(client: &Client, namespaces: &[String]) -> anyhow::Result<Self> {
        let all = ListParams::default();
        let notebooks = listing::list::<Notebook>(client, &(), namespaces, &all).await?.unwrap_or_default();
        if notebooks.is_empty() {
            return Ok(Self::default());
        }
        Ok(Self {
            notebooks,
            statefulsets: Index::read(client, &(), namespaces, &all).await?.unwrap_or_default(),
            pods: Index::read(client, &(), namespaces, &all.labels(NAME_LABEL)).await?.unwrap_or_default(),
        })
    }

    /// The StatefulSet that the Notebook owns, under any name, or else the one that has its name.
    pub fn statefulset(&self, notebook: &Notebook) -> Option<&StatefulSet> {
        let named = self.statefulsets.get(notebook.namespace(), notebook.name());
        find_child::<StatefulSet, _, _>(&notebook.metadata, named, || {
            self.statefulsets.within(notebook.namespace())
        })
    }

    /// The Notebook's own StatefulSet, and its pod.
    pub fn workload(&self, notebook: &Notebook) -> Option<(&StatefulSet, Option<&Pod>)> {
        let statefulset =
            self.statefulset(notebook).filter(|child| is_owned_by(&child.metadata, &notebook.metadata))?;
        let pod = self.pods.get(notebook.namespace(), &statefulset.pod_name());
        Some((statefulset, pod.filter(|pod| pod::belongs_to(pod, statefulset))))
    }
}
