//! The controller's feeds and shared state, and its one way of writing to a JupyterServer.

use std::sync::Arc;

use dogwatch::{Ring, Watch};
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};

use super::dependents::{self, Dependents, STATEFULSET_EVENTS};
use super::extras::Extras;
use super::first_start::FirstStarts;
use super::metrics::Metrics;
use super::problem::Error;
use super::resource::{JupyterServer, MAIN_POD, PARENT_NAME, PARENT_UID, STATEFULSET};
use super::settings::Settings;
use super::status::Update;
use super::{clashes, confinement};
use crate::operator::control::retry::Backoff;
use crate::operator::control::writer::Writer;
use crate::operator::kind::shared::Shared;
use crate::operator::read::feed::Feed;
use crate::operator::write::children;

/// A cluster has many Secrets and pods that are no session's, so every feed but that of the JupyterServers
/// has a selector.
pub struct Context {
    pub shared: Arc<Shared>,
    pub settings: Settings,
    pub writer: Writer<JupyterServer>,
    pub extras: Extras,
    pub first_starts: FirstStarts,
    pub metrics: Metrics,
    pub backoff: Backoff,
    pub servers: Feed<JupyterServer>,
    /// One for each kind. A child usually has its session's name. The index finds those that a patch named otherwise.
    pub children: [(ApiResource, Feed<DynamicObject>); 6],
    pub pods: Feed<DynamicObject>,
    /// The Events that tell of creating a pod are indexed by StatefulSet.
    pub events: Feed<Event>,
    pub routes: Feed<Ingress>,
}

impl Context {
    pub fn new(ring: &Ring, shared: Arc<Shared>, settings: Settings) -> anyhow::Result<Self> {
        let labelled = |label, kind| Watch::dynamic(Config::default().labels(label), kind);
        let servers = Feed::new(ring, Watch::new(Config::default()).trim(JupyterServer::trim));
        let events = Watch::new(Config::default().fields(STATEFULSET_EVENTS)).auxiliary();
        Ok(Self {
            writer: Writer::new(&shared, "jupyterserver-controller", &servers),
            servers,
            children: dependents::child_kinds()
                .map(|kind| (kind.clone(), Feed::indexed(ring, labelled(PARENT_UID, kind), trim_child))),
            pods: Feed::new(ring, labelled(MAIN_POD, ApiResource::erase::<Pod>(&())).trim(dependents::trim)),
            events: Feed::indexed(ring, events, trim_event),
            routes: clashes::feed(ring),
            extras: Extras::new(shared.client.clone(), &settings),
            first_starts: FirstStarts::default(),
            metrics: Metrics::new(&shared.registry, &settings.metrics_labels)?,
            backoff: Backoff::default(),
            shared,
            settings,
        })
    }

    pub fn api(&self, server: &JupyterServer, kind: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(self.shared.client.clone(), server.namespace(), kind)
    }

    /// Whether what the caches say about sessions and their pods is current. While a watch is broken they
    /// go stale. The library starts no reconcile then, but tasks with a timer of their own must ask.
    pub fn is_proven(&self, namespace: &str) -> bool {
        self.servers.is_proven(namespace) && self.pods.is_proven(namespace)
    }

    /// What the caches hold of the session. Children of extra kinds are not cached, so they are left out.
    pub fn dependents(&self, server: &JupyterServer) -> Dependents {
        let mut dependents = Dependents::default();
        for (kind, feed) in &self.children {
            let named = feed.get(server.namespace(), server.name());
            for child in named.into_iter().chain(feed.about(server.namespace(), server.name())) {
                dependents.admit(server, kind, &child);
            }
        }
        dependents
            .set_pod(server, self.pods.get(server.namespace(), &dependents.pod_name(server)).as_deref());
        if dependents.pod.is_none() && !server.is_hibernated() {
            let set = dependents.name_of(STATEFULSET, server);
            dependents.read_events(self.events.about(server.namespace(), set));
        }
        dependents
    }

    pub fn terminating_pods(&self) -> Vec<Pod> {
        let terminating = self.pods.all().into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_some());
        let servers =
            terminating.filter_map(|pod| self.servers.get(&pod.namespace()?, pod.labels().get(PARENT_NAME)?));
        servers.filter_map(|server| Some(self.dependents(&server).pod?.typed)).collect()
    }

    /// Fails if the session may not have `child`.
    pub async fn check_child(&self, server: &JupyterServer, child: &Value) -> Result<(), Error> {
        clashes::check(server, child, &self.routes)?;
        confinement::check(server, child, &self.settings, &self.shared).await
    }

    /// Sends a merge patch to the child under `key`, if that is still exactly `live`.
    pub async fn patch_child<K: Resource<DynamicType = ()>>(
        &self,
        server: &JupyterServer,
        dependents: &mut Dependents,
        key: &str,
        live: &DynamicObject,
        patch: Value,
    ) -> kube::Result<()> {
        let kind = ApiResource::erase::<K>(&());
        self.writer.admit(server).await?;
        self.record(dependents, key, &kind, children::patch(&self.api(server, &kind), live, patch).await?);
        Ok(())
    }

    /// The watch delivers our own write only a moment later, and a decision made meanwhile would repeat the
    /// write. So its reply goes into the cache and into `dependents` at once.
    pub fn record(
        &self,
        dependents: &mut Dependents,
        key: &str,
        kind: &ApiResource,
        mut child: DynamicObject,
    ) {
        dependents::trim(&mut child);
        if let Some((_, cache)) = self.children.iter().find(|(cached, ..)| cached == kind) {
            cache.record(child.clone());
        }
        dependents.insert(key, kind, &Arc::new(child));
    }

    pub fn check_first_starts(&self) {
        self.first_starts.check(|namespace, name| {
            let server = self.servers.get(namespace, name).filter(|_| self.is_proven(namespace))?;
            Some((server.clone(), self.dependents(&server)))
        });
    }

    /// Forgets what was kept about objects that are gone.
    pub fn prune(&self) {
        self.children.iter().for_each(|(_, feed)| feed.prune());
        self.events.prune();
        self.routes.prune();
    }

    /// Applies `update` if the object is still exactly `server`, and returns the result. An empty update
    /// is not sent, and gives `None`.
    pub async fn update(
        &self,
        server: &JupyterServer,
        update: Update,
    ) -> kube::Result<Option<JupyterServer>> {
        if update == Update::default() {
            return Ok(None);
        }
        // Nothing is written in a terminating namespace, except to remove a finalizer: that would keep the
        // namespace from ever going.
        if update.finalizers.is_none() {
            self.writer.admit(server).await?;
        }
        let patch = serde_json::from_value(operations(server, update)).map_err(kube::Error::SerdeError)?;
        let api = self.writer.api::<JupyterServer>(server);
        let mut updated =
            api.patch(server.name(), &PatchParams::default(), &Patch::<()>::Json(patch)).await?;
        updated.trim();
        self.metrics.state_written(server, &updated);
        // Taking the last finalizer off deletes the object, and the reply must not revive it in the cache.
        if !updated.is_deleted() {
            self.servers.record(updated.clone());
        }
        Ok(Some(updated))
    }
}

/// Returns the sessions that would not find `child` by its name.
fn trim_child(child: &mut DynamicObject) -> Vec<String> {
    dependents::trim(child);
    let parents = dependents::parent_names(child).into_iter().map(str::to_owned);
    parents.filter(|name| *name != child.name_any()).collect()
}

fn trim_event(event: &mut Event) -> Vec<String> {
    event.metadata.managed_fields = None;
    Vec::from_iter(event.involved_object.name.clone().filter(|_| dependents::is_about_creation(event)))
}

/// A JSON Patch, because a merge patch cannot write the `status: null` that a Secret's entry has.
fn operations(server: &JupyterServer, update: Update) -> Value {
    let set = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let mut operations = vec![
        set("/metadata/uid", json!(server.id())),
        set("/metadata/resourceVersion", json!(server.metadata.resource_version)),
    ];
    if server.metadata.annotations.is_none() && !update.annotations.is_empty() {
        operations.push(set("/metadata/annotations", json!({})));
    }
    for (key, value) in update.annotations {
        operations.push(set(&format!("/metadata/annotations/{}", key.replace('/', "~1")), json!(value)));
    }
    operations.extend(update.status.map(|status| set("/status", status)));
    operations.extend(update.finalizers.map(|finalizers| set("/metadata/finalizers", json!(finalizers))));
    operations.extend(update.hibernate.then(|| set("/spec/jupyterServer/hibernated", json!(true))));
    operations.into()
}
