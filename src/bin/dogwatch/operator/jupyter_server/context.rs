//! The controller's feeds and shared state, and its one way of writing to a JupyterServer.

use std::{sync::Arc, time::Duration};

use dogwatch::{Cache, Ring, Watch};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
    runtime::watcher::Config,
};
use serde_json::{Value, json};

use super::{
    extras::Extras,
    family::{self, Family, STATEFULSET_EVENTS},
    metrics::Metrics,
    resource::{GROUP, JupyterServer, KIND, MAIN_POD, PARENT_UID, STATEFULSET, VERSION},
    settings::Settings,
    status::Update,
};
use crate::operator::{
    edits::Apply,
    events::{self, Events, Note},
    index::Index,
    retry::Backoff,
    shared::Shared,
};

const HOUSEKEEPING: Duration = Duration::from_secs(60);

/// Every feed but the sessions' own is narrowed to what belongs to a session.
pub struct Feeds {
    pub servers: Watch<JupyterServer>,
    /// Each with those of its objects that are not named like their session.
    pub children: Vec<(ApiResource, Watch<DynamicObject>, Index)>,
    pub pods: Watch<DynamicObject>,
    pub events: Watch<Event>,
    /// The Events that tell of creating a pod, by StatefulSet.
    creations: Index,
}

impl Feeds {
    pub fn new() -> Self {
        let labelled = |label, kind| Watch::dynamic(Config::default().labels(label), kind);
        let children = family::child_kinds().map(|kind| {
            let index = Index::default();
            let odd_names = index.clone();
            let feed = labelled(PARENT_UID, kind.clone()).trim(move |child: &mut DynamicObject| {
                family::trim(child);
                let parents =
                    family::parent_names(child).into_iter().filter(|name| *name != child.name_any());
                parents.for_each(|name| odd_names.add(name, &child.metadata));
            });
            (kind, feed, index)
        });
        let creations = Index::default();
        let index = creations.clone();
        let events = Watch::new(Config::default().fields(STATEFULSET_EVENTS)).auxiliary().trim(
            move |event: &mut Event| {
                event.metadata.managed_fields = None;
                if let Some(set) =
                    event.involved_object.name.as_ref().filter(|_| family::is_about_creation(event))
                {
                    index.add(set, &event.metadata);
                }
            },
        );
        Self {
            servers: Watch::new(Config::default()).trim(JupyterServer::trim),
            children: children.into(),
            pods: labelled(MAIN_POD, ApiResource::erase::<Pod>(&())).trim(family::trim),
            events,
            creations,
        }
    }
}

pub struct Context {
    pub shared: Arc<Shared>,
    pub settings: Settings,
    pub servers: Cache<JupyterServer>,
    pub extras: Extras,
    pub metrics: Metrics,
    pub backoff: Backoff,
    children: Vec<(ApiResource, Cache<DynamicObject>, Index)>,
    pods: Cache<DynamicObject>,
    statefulset_events: Cache<Event>,
    creations: Index,
    events: Events,
}

impl Context {
    pub fn new(ring: &Ring, feeds: &Feeds, shared: Arc<Shared>, settings: Settings) -> anyhow::Result<Self> {
        Ok(Self {
            servers: ring.cache(feeds.servers.clone()),
            children: feeds
                .children
                .iter()
                .map(|(kind, feed, index)| (kind.clone(), ring.cache(feed.clone()), index.clone()))
                .collect(),
            pods: ring.cache(feeds.pods.clone()),
            statefulset_events: ring.cache(feeds.events.clone()),
            creations: feeds.creations.clone(),
            extras: Extras::new(shared.client.clone(), &settings),
            metrics: Metrics::new(&shared.registry, &settings.metrics_labels)?,
            backoff: Backoff::default(),
            events: Events::new(shared.client.clone(), "jupyterserver-controller", shared.namespaces.clone()),
            shared,
            settings,
        })
    }

    pub fn server_api(&self, server: &JupyterServer) -> Api<JupyterServer> {
        Api::namespaced(self.shared.client.clone(), server.ns())
    }

    pub fn api(&self, server: &JupyterServer, kind: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(self.shared.client.clone(), server.ns(), kind)
    }

    /// Whether what the caches say about sessions and their pods is current. A reconcile runs only
    /// then; the patrols have to ask.
    pub fn is_proven(&self, namespace: &str) -> bool {
        self.servers.is_proven(namespace) && self.pods.is_proven(namespace)
    }

    /// The session as the caches have it, so without children of extra kinds.
    pub fn family(&self, server: &JupyterServer) -> Family {
        let mut family = Family::default();
        for (kind, cache, odd_names) in &self.children {
            let named = cache.get(server.ns(), server.name());
            for child in named.into_iter().chain(odd_names.find(cache, server.ns(), server.name())) {
                family.admit(server, kind, &child);
            }
        }
        family.set_pod(server, self.pods.get(server.ns(), &family.pod_name(server)).as_deref());
        if family.pod.is_none() && !server.is_hibernated() {
            family.read_events(self.creations.find(
                &self.statefulset_events,
                server.ns(),
                family.name_of(STATEFULSET, server),
            ));
        }
        family
    }

    /// Takes in the reply to a write, so that nothing is decided on the state before it.
    pub fn record(&self, family: &mut Family, key: &str, kind: &ApiResource, mut child: DynamicObject) {
        family::trim(&mut child);
        if let Some((_, cache, _)) = self.children.iter().find(|(cached, ..)| cached == kind) {
            cache.record(child.clone());
        }
        family.insert(key, kind, &Arc::new(child));
    }

    /// To be asked before each write but an Event's. Fails in a namespace that is being deleted.
    pub async fn admit(&self, server: &JupyterServer) -> kube::Result<()> {
        self.shared.namespaces.admit(&server.metadata, server.state().is_none()).await
    }

    /// When the session's edits apply.
    pub async fn apply_edits(&self, server: &JupyterServer, max_age: Duration) -> kube::Result<Apply> {
        let Shared { settings, namespaces, .. } = &*self.shared;
        let (apply, complaint) = settings.apply_edits.of(&server.metadata, namespaces, max_age).await?;
        if let Some(note) = complaint {
            self.post(server, &note).await;
        }
        Ok(apply)
    }

    /// Runs for ever.
    pub async fn keep_house(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HOUSEKEEPING).await;
            self.children.iter().for_each(|(_, cache, odd_names)| odd_names.prune(cache));
            self.creations.prune(&self.statefulset_events);
        }
    }

    /// Applies `update` if the object is still exactly `server`, and returns the result if that is news.
    pub async fn update(
        &self,
        server: &JupyterServer,
        update: Update,
    ) -> kube::Result<Option<JupyterServer>> {
        if update == Update::default() {
            return Ok(None);
        }
        // A finalizer that stayed would keep a terminating namespace for ever.
        if update.finalizers.is_none() {
            self.admit(server).await?;
        }
        let patch = serde_json::from_value(operations(server, update)).map_err(kube::Error::SerdeError)?;
        let mut updated = self
            .server_api(server)
            .patch(server.name(), &PatchParams::default(), &Patch::<()>::Json(patch))
            .await?;
        updated.trim();
        self.metrics.state_written(server, &updated);
        // Taking the last finalizer off deletes the object, and the reply must not revive it in the cache.
        if !updated.is_deleted() {
            self.servers.record(updated.clone());
        }
        Ok(Some(updated))
    }

    /// Says whether the note was news.
    pub async fn post(&self, server: &JupyterServer, note: &Note) -> bool {
        self.events.post(&events::subject(&format!("{GROUP}/{VERSION}"), KIND, &server.metadata), note).await
    }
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
