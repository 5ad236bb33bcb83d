//! What users do, and when the operator has caught up with it.

use dogwatch::testbed::{AuditEntry, Requests};
use futures::future::join_all;
use jiff::Timestamp;
use kube::Api;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::Fleet;
use super::ledger::sender;
use crate::common::{Namespace, equal, eventually};

/// In every namespace, the Notebook whose children get deleted, and the one that has a pod.
const REPAIRED: &str = "repaired";
const MIRRORED: &str = "mirrored";

#[derive(Clone, Debug)]
pub enum Chore {
    Create(String),
    Stop(String),
    /// `Service` or `StatefulSet`.
    DeleteChild(&'static str),
    /// Gives the pod a condition with this message.
    ChangePod(String),
}

pub struct Work {
    pub made: Timestamp,
    /// Each with its namespace.
    chores: Vec<(String, Chore)>,
}

pub fn notebook(name: &str) -> Value {
    json!({
        "apiVersion": "kubeflow.org/v1",
        "kind": "Notebook",
        "metadata": {"name": name},
        "spec": {"template": {"spec": {"containers": [{"name": name, "image": "jupyter"}]}}},
    })
}

impl Fleet {
    pub fn namespace(&self, name: &str) -> Namespace {
        Namespace::existing(&self.plane, name)
    }

    pub fn api(&self, namespace: &str, kind: &str) -> Api<DynamicObject> {
        self.namespace(namespace).api(kind)
    }

    pub async fn create(&self, namespace: &str, object: Value) {
        self.namespace(namespace).create(object["kind"].as_str().unwrap(), object.clone()).await;
    }

    pub async fn patch(&self, namespace: &str, kind: &str, name: &str, patch: Value) {
        self.namespace(namespace).patch(kind, name, patch).await;
    }

    pub async fn delete(&self, namespace: &str, kind: &str, name: &str) {
        self.namespace(namespace).delete(kind, name).await;
    }
}

impl Chore {
    async fn make(&self, fleet: &Fleet, namespace: &str) {
        match self {
            Self::Create(name) => fleet.create(namespace, notebook(name)).await,
            Self::Stop(name) => {
                let annotations = json!({"kubeflow-resource-stopped": "2026-01-01T00:00:00Z"});
                fleet
                    .patch(namespace, "Notebook", name, json!({"metadata": {"annotations": annotations}}))
                    .await;
            }
            Self::DeleteChild(kind) => fleet.delete(namespace, kind, REPAIRED).await,
            Self::ChangePod(message) => {
                let conditions = json!([{"type": "Ready", "status": "False", "message": message}]);
                let status = json!({"conditions": conditions});
                let (home, pod) = (fleet.namespace(namespace), format!("{MIRRORED}-0"));
                if home.get("Pod", &pod).await["metadata"]["ownerReferences"].is_null() {
                    home.adopt_pod(MIRRORED).await;
                }
                home.set_status("Pod", &pod, status).await;
            }
        }
    }

    /// The name that the operator must write to, and each verb and resource.
    fn writes(&self) -> (&str, &'static [(&'static str, &'static str)]) {
        match self {
            Self::Create(name) => {
                (name, &[("create", "statefulsets"), ("create", "services"), ("patch", "notebooks")])
            }
            Self::Stop(name) => (name, &[("patch", "statefulsets")]),
            Self::DeleteChild("Service") => (REPAIRED, &[("create", "services")]),
            Self::DeleteChild(_) => (REPAIRED, &[("create", "statefulsets")]),
            Self::ChangePod(_) => (MIRRORED, &[("patch", "notebooks")]),
        }
    }

    /// Whether the writes had the right effect.
    async fn check(&self, fleet: &Fleet, namespace: &str) -> Result<(), String> {
        let owned = |kind| (kind, "/metadata/ownerReferences/0/name", json!(self.writes().0));
        let replicas = |count| ("StatefulSet", "/spec/replicas", json!(count));
        let facts = match self {
            Self::Create(_) => {
                vec![replicas(1), owned("Service"), ("Notebook", "/status/readyReplicas", json!(0))]
            }
            Self::Stop(_) => vec![replicas(0)],
            Self::DeleteChild(kind) => vec![owned(kind)],
            Self::ChangePod(message) => vec![("Notebook", "/status/conditions/0/message", json!(message))],
        };
        for (kind, pointer, expected) in facts {
            let object =
                fleet.api(namespace, kind).get(self.writes().0).await.map_err(|it| it.to_string())?;
            equal(json!(object).pointer(pointer), Some(&expected))?;
        }
        Ok(())
    }
}

impl Work {
    pub async fn make(fleet: &Fleet, chores: impl IntoIterator<Item = (String, Chore)>) -> Self {
        let work = Self::expected(Timestamp::now(), chores);
        join_all(work.chores.iter().map(|(namespace, chore)| chore.make(fleet, namespace))).await;
        work
    }

    /// Chores that someone else has made.
    pub fn expected(made: Timestamp, chores: impl IntoIterator<Item = (String, Chore)>) -> Self {
        Self { made, chores: chores.into_iter().collect() }
    }

    /// The same, to be served once more.
    pub fn again(self) -> Self {
        Self::expected(Timestamp::now(), self.chores)
    }

    /// No two of `parts` may need the same write.
    pub fn joined(parts: impl IntoIterator<Item = Self>) -> Self {
        let (made, chores): (Vec<_>, Vec<_>) = parts.into_iter().map(|it| (it.made, it.chores)).unzip();
        Self::expected(made.into_iter().min().unwrap(), chores.concat())
    }

    /// The same chores in each of `namespaces`.
    pub async fn make_in(fleet: &Fleet, namespaces: &[String], chores: &[Chore]) -> Self {
        let each =
            |namespace: &String| chores.iter().map(|it| (namespace.clone(), it.clone())).collect::<Vec<_>>();
        Self::make(fleet, namespaces.iter().flat_map(each)).await
    }

    /// The objects that later rounds need.
    pub async fn first(fleet: &Fleet) -> Self {
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": format!("{MIRRORED}-0"), "labels": {"notebook-name": MIRRORED}},
            "spec": {"containers": [{"name": MIRRORED, "image": "jupyter"}]},
        });
        join_all(fleet.namespaces.iter().map(|namespace| fleet.create(namespace, pod.clone()))).await;
        let chores = [REPAIRED, MIRRORED, "round-0"].map(|name| Chore::Create(name.into()));
        Self::make_in(fleet, &fleet.namespaces, &chores).await
    }

    /// In every namespace: a new Notebook, a stop, a deleted child and a change to a pod. The round
    /// before must have been served.
    pub async fn round(fleet: &Fleet) -> Self {
        let last = fleet.rounds.replace(fleet.rounds.get() + 1);
        let chores = fleet.namespaces.iter().enumerate().flat_map(|(index, namespace)| {
            let chores = [
                Chore::Create(format!("round-{}", last + 1)),
                Chore::Stop(format!("round-{last}")),
                Chore::DeleteChild(["Service", "StatefulSet"][(last + index) % 2]),
                Chore::ChangePod(format!("round {}", last + 1)),
            ];
            chores.map(|chore| (namespace.clone(), chore))
        });
        Self::make(fleet, chores).await
    }

    /// Takes out the part that is in `namespace`.
    pub fn split_off(&mut self, namespace: &str) -> Self {
        Self { made: self.made, chores: self.chores.extract_if(.., |(it, _)| it == namespace).collect() }
    }

    /// The writes that served it, or the first that is missing.
    pub fn writes(&self, fleet: &Fleet) -> Result<Vec<AuditEntry>, String> {
        let mut log = fleet.plane.audit(Requests::writes().except_leases()).unwrap();
        // A write that the server gave up on may have been stored all the same.
        log.retain(|it| {
            it.received >= self.made && sender(it).is_some() && (it.succeeded() || it.code >= 500)
        });
        let mut found = Vec::new();
        for (namespace, chore) in &self.chores {
            let (name, writes) = chore.writes();
            for &(verb, resource) in writes {
                let wanted = (name, &**namespace, verb, resource);
                let write =
                    log.iter().rfind(|it| (&*it.name, &*it.namespace, &*it.verb, &*it.resource) == wanted);
                found.push(
                    write.ok_or_else(|| format!("no {verb} of {resource} {namespace}/{name}"))?.clone(),
                );
            }
        }
        Ok(found)
    }

    /// Whether each new Notebook has its StatefulSet.
    pub fn starts(&self, fleet: &Fleet) -> Result<(), String> {
        let created = fleet.plane.audit(Requests::verb("create").resource("statefulsets")).unwrap();
        self.chores.iter().try_for_each(|(namespace, chore)| {
            let is_it =
                |it: &AuditEntry| it.succeeded() && it.namespace == *namespace && it.name == chore.writes().0;
            created.iter().any(is_it).then_some(()).ok_or_else(|| format!("{chore:?} in {namespace}"))
        })
    }

    /// Waits until all of it is served, and returns when that was.
    pub async fn served(&self, fleet: &Fleet) -> Timestamp {
        eventually("the work is served", async || self.writes(fleet)).await;
        for (namespace, chore) in &self.chores {
            eventually(&format!("{chore:?} shows in {namespace}"), async || {
                chore.check(fleet, namespace).await
            })
            .await;
        }
        self.writes(fleet).unwrap().iter().map(|write| write.answered).max().unwrap()
    }

    /// When the new Notebook that waited longest was stored, and when its StatefulSet was.
    pub fn longest_start(&self, fleet: &Fleet) -> (Timestamp, Timestamp) {
        let notebooks = fleet.plane.audit(Requests::verb("create").resource("notebooks")).unwrap();
        let writes = self.writes(fleet).unwrap();
        let waits =
            writes.iter().filter(|it| it.verb == "create" && it.resource == "statefulsets").map(|child| {
                let notebook =
                    notebooks.iter().rfind(|it| it.namespace == child.namespace && it.name == child.name);
                (notebook.unwrap().answered, child.answered)
            });
        waits.max_by_key(|(created, started)| started.duration_since(*created)).unwrap()
    }

    /// Who finished the work in `namespace`.
    pub fn finisher(&self, fleet: &Fleet, namespace: &str) -> String {
        let writes = self.writes(fleet).unwrap();
        let last = writes.iter().filter(|it| it.namespace == namespace).max_by_key(|it| it.received);
        last.and_then(sender).unwrap().to_owned()
    }
}
