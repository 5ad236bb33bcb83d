//! What is watched for Notebooks, and how little of it is kept.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use dogwatch::{Cache, Ring, Watch};
use k8s_openapi::{
    api::core::v1::{ContainerStatus, Event, Pod, PodStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Resource, ResourceExt,
    api::DynamicObject,
    runtime::{reflector::ObjectRef, watcher::Config},
};

use super::{
    mark, pod,
    resource::{KIND, NAME_LABEL, Notebook, Packed, PackedPod, Service, StatefulSet},
    rival, route,
    settings::Settings,
};
use crate::operator::children::{REVISION_LABEL, find_child, is_owned_by, owner_name};

pub struct Watches {
    pub notebooks: Watch<Notebook>,
    /// Unfiltered, like Services: the ones that Kubeflow's controller made have no label to select by.
    pub statefulsets: Watch<StatefulSet>,
    pub services: Watch<Service>,
    pub pods: Watch<PackedPod>,
    pub routes: Option<Watch<DynamicObject>>,
    /// About StatefulSets, and about Pods.
    pub events: [Watch<Event>; 2],
    has_odd_names: Arc<AtomicBool>,
}

impl Watches {
    pub fn new(settings: &Settings) -> Self {
        let events = |kind| {
            let about = Config::default().fields(&format!("involvedObject.kind={kind}"));
            Watch::new(about).auxiliary().trim(trim_event)
        };
        let has_odd_names = Arc::<AtomicBool>::default();
        Self {
            has_odd_names: has_odd_names.clone(),
            notebooks: Watch::new(Config::default()).trim(trim_notebook),
            statefulsets: Watch::new(Config::default()).trim(move |child: &mut StatefulSet| {
                if child.owner_references().iter().any(|it| it.kind == KIND && it.name != child.name()) {
                    has_odd_names.store(true, Ordering::Relaxed);
                }
                if !trim_child(&mut child.metadata) {
                    (child.spec, child.status) = Default::default();
                }
            }),
            services: Watch::new(Config::default()).trim(|child: &mut Service| {
                child.status = Packed::default();
                if !trim_child(&mut child.metadata) {
                    child.spec = Packed::default();
                }
            }),
            pods: Watch::new(Config::default().labels(NAME_LABEL)).trim(trim_pod),
            routes: settings.routing.as_ref().map(|routing| {
                Watch::dynamic(Config::default(), route::resource(routing.api)).auxiliary().trim(
                    |child: &mut DynamicObject| {
                        let is_child = trim_child(&mut child.metadata);
                        if let Some(fields) = child.data.as_object_mut() {
                            fields.retain(|field, _| is_child && field == "spec");
                        }
                    },
                )
            }),
            events: ["StatefulSet", "Pod"].map(events),
        }
    }
}

#[derive(Clone)]
pub struct Caches {
    pub notebooks: Cache<Notebook>,
    pub statefulsets: Cache<StatefulSet>,
    pub services: Cache<Service>,
    pub pods: Cache<PackedPod>,
    pub routes: Option<Cache<DynamicObject>>,
    pub events: [Cache<Event>; 2],
    /// Whether any StatefulSet has been seen that is not named after its Notebook. Until then, a
    /// new Notebook need not search its namespace for one, which in a flood takes quadratic time.
    has_odd_names: Arc<AtomicBool>,
}

impl Caches {
    pub fn new(ring: &Ring, watches: &Watches) -> Self {
        Self {
            notebooks: ring.cache(watches.notebooks.clone()),
            statefulsets: ring.cache(watches.statefulsets.clone()),
            services: ring.cache(watches.services.clone()),
            pods: ring.cache(watches.pods.clone()),
            routes: watches.routes.clone().map(|watch| ring.cache(watch)),
            events: watches.events.clone().map(|watch| ring.cache(watch)),
            has_odd_names: watches.has_odd_names.clone(),
        }
    }

    /// The StatefulSet that the Notebook owns, under any name, or else the one that has its name.
    pub fn statefulset(&self, notebook: &Notebook) -> Option<Arc<StatefulSet>> {
        let named = self.statefulsets.get(notebook.namespace(), notebook.name());
        if !self.has_odd_names.load(Ordering::Relaxed) {
            return named;
        }
        find_child::<StatefulSet, _, _>(&notebook.metadata, named, || {
            self.statefulsets.list(notebook.namespace())
        })
    }

    pub fn owned_statefulset(&self, notebook: &Notebook) -> Option<Arc<StatefulSet>> {
        self.statefulset(notebook).filter(|child| is_owned_by(&child.metadata, &notebook.metadata))
    }

    pub fn pod(&self, statefulset: &StatefulSet) -> Option<Pod> {
        let pod = self.pods.get(statefulset.metadata.namespace.as_deref()?, &statefulset.pod_name());
        pod.map(|pod| pod.unpack()).filter(|pod| pod::belongs_to(pod, statefulset))
    }

    /// The Notebook behind the StatefulSet or pod called `name`.
    pub fn notebook_behind(&self, namespace: &str, kind: &str, name: &str) -> Option<ObjectRef<Notebook>> {
        let name = if kind == "Pod" { name.strip_suffix("-0")? } else { name };
        let statefulset = self.statefulsets.get(namespace, name);
        let owner = statefulset.as_ref().and_then(|child| owner_name(&child.metadata, KIND));
        Some(ObjectRef::new(owner.unwrap_or(name)).within(namespace))
    }
}

/// The Notebook that owns `child`, or else the one whose name it may be in the way of.
pub fn owner_or_namesake(child: &impl Resource) -> Option<ObjectRef<Notebook>> {
    let name = owner_name(child.meta(), KIND).or(child.meta().name.as_deref())?;
    Some(ObjectRef::new(name).within(&child.namespace()?))
}

fn trim_notebook(notebook: &mut Notebook) {
    if let Some(annotations) = &mut notebook.metadata.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    rival::keep_telling_writers(notebook);
}

/// Says whether the object is a Notebook's child. Of any other, only the name matters.
fn trim_child(metadata: &mut ObjectMeta) -> bool {
    let is_child = owner_name(metadata, KIND).is_some();
    (metadata.labels, metadata.managed_fields) = (None, None);
    metadata.annotations.take_if(|annotations| {
        annotations.retain(|key, _| key == mark::ANNOTATION);
        annotations.is_empty()
    });
    metadata.owner_references.take_if(|_| !is_child);
    is_child
}

fn trim_pod(pod: &mut PackedPod) {
    let states = |containers: Option<Vec<ContainerStatus>>| {
        let slim = |ContainerStatus { name, state, last_state, .. }| ContainerStatus {
            name,
            state,
            last_state,
            ..ContainerStatus::default()
        };
        containers.map(|containers| containers.into_iter().map(slim).collect())
    };
    pod.labels_mut().retain(|key, _| key == REVISION_LABEL);
    (pod.spec, pod.metadata.annotations) = Default::default();
    pod.status = Packed::of(&pod.status.read::<Option<PodStatus>>().map(|status| PodStatus {
        phase: status.phase,
        start_time: status.start_time,
        conditions: status.conditions,
        init_container_statuses: states(status.init_container_statuses),
        container_statuses: states(status.container_statuses),
        ..PodStatus::default()
    }));
}

fn trim_event(event: &mut Event) {
    event.metadata.managed_fields = None;
    let about = &event.involved_object;
    if about.kind.as_deref() == Some("Pod") && !about.name.as_ref().is_some_and(|name| name.ends_with("-0")) {
        *event = Event { metadata: std::mem::take(&mut event.metadata), ..Event::default() };
    }
}
