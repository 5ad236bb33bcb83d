//! What is watched for Notebooks, and how little of it is kept.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dogwatch::{Ring, Watch};
use k8s_openapi::api::core::v1::{ContainerStatus, Event, Pod, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::DynamicObject;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Config;
use kube::{Resource, ResourceExt};

use super::resource::{KIND, NAME_LABEL, Notebook, PackedPod, Placement, Service, StatefulSet};
use super::settings::Settings;
use super::{mark, orphan, other_writer, route, service};
use crate::operator::read::feed::Feed;
use crate::operator::read::packed::Packed;
use crate::operator::read::pods::REVISION_LABEL;
use crate::operator::write::children::{find_child, is_owned_by, owner_name};

#[derive(Clone)]
pub struct Caches {
    pub notebooks: Feed<Notebook>,
    /// StatefulSets and Services are watched without a selector, because those that Kubeflow's controller
    /// made have no label to select by.
    pub statefulsets: Feed<StatefulSet>,
    pub services: Feed<Service>,
    pub pods: Feed<PackedPod>,
    pub routes: Option<Feed<DynamicObject>>,
    /// The Events about StatefulSets, and those about Pods. The ones that are still to be relayed are
    /// indexed by StatefulSet.
    pub events: [Feed<Event>; 2],
    /// Whether any StatefulSet has been seen that is not named after its Notebook. Until then, a
    /// new Notebook need not search its namespace for one, which in a flood takes quadratic time.
    has_odd_names: Arc<AtomicBool>,
}

impl Caches {
    pub fn new(ring: &Ring, settings: &Settings) -> Self {
        let has_odd_names = Arc::<AtomicBool>::default();
        let odd = has_odd_names.clone();
        let statefulsets = Watch::new(Config::default()).trim(move |child| trim_statefulset(child, &odd));
        let routes =
            |api| Watch::dynamic(Config::default(), route::resource(api)).auxiliary().trim(trim_route);
        let events =
            |kind| Watch::new(Config::default().fields(&format!("involvedObject.kind={kind}"))).auxiliary();
        Self {
            notebooks: Feed::new(ring, Watch::new(Config::default()).trim(trim_notebook)),
            statefulsets: Feed::new(ring, statefulsets),
            services: Feed::new(ring, Watch::new(Config::default()).trim(trim_service)),
            pods: Feed::new(ring, Watch::new(Config::default().labels(NAME_LABEL)).trim(trim_pod)),
            routes: settings.routing.as_ref().map(|routing| Feed::new(ring, routes(routing.api))),
            events: ["StatefulSet", "Pod"].map(|kind| Feed::indexed(ring, events(kind), trim_event)),
            has_odd_names,
        }
    }

    /// The StatefulSet that the Notebook owns, under any name, or else the one that has its name.
    pub fn statefulset(&self, notebook: &Notebook) -> Option<Arc<StatefulSet>> {
        let named = self.statefulsets.get(notebook.namespace(), notebook.name());
        if !self.has_odd_names.load(Ordering::Relaxed) {
            return named;
        }
        let all = || self.statefulsets.list(notebook.namespace());
        find_child(&notebook.metadata, named, all, |child: &StatefulSet| orphan::is_own(notebook, child))
    }

    pub fn owned_statefulset(&self, notebook: &Notebook) -> Option<Arc<StatefulSet>> {
        self.statefulset(notebook).filter(|child| is_owned_by(&child.metadata, &notebook.metadata))
    }

    /// The pod that `statefulset` owns.
    pub fn pod(&self, statefulset: &StatefulSet) -> Option<Pod> {
        let pod = self.pods.get(statefulset.metadata.namespace.as_deref()?, &statefulset.pod_name())?;
        is_owned_by(&pod.metadata, &statefulset.metadata).then(|| pod.unpack())
    }

    pub fn terminating_pods(&self) -> Vec<Pod> {
        let terminating = self.pods.all().into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_some());
        let sets = terminating
            .filter_map(|pod| self.statefulsets.get(&pod.namespace()?, pod.name_any().strip_suffix("-0")?));
        sets.filter(|set| owner_name(&set.metadata, KIND).is_some())
            .filter_map(|set| self.pod(&set))
            .collect()
    }

    /// Whether Events wait to be relayed about the StatefulSet called `name`, or about a pod named after it.
    pub fn has_unrelayed(&self, namespace: &str, name: &str) -> bool {
        self.events.iter().any(|events| !events.about(namespace, name).is_empty())
    }

    /// The Notebook behind the StatefulSet or pod called `name`.
    pub fn notebook_behind(&self, namespace: &str, kind: &str, name: &str) -> Option<ObjectRef<Notebook>> {
        let name = if kind == "Pod" { name.strip_suffix("-0")? } else { name };
        let statefulset = self.statefulsets.get(namespace, name);
        let owner = statefulset.as_ref().and_then(|child| owner_name(&child.metadata, KIND));
        Some(ObjectRef::new(owner.unwrap_or(name)).within(namespace))
    }
}

/// The Notebook to reconcile when `child` changes: its owner, or else the Notebook of the same name, which
/// `child` may have been blocking.
pub fn owner_or_namesake(child: &impl Resource) -> Option<ObjectRef<Notebook>> {
    let name = owner_name(child.meta(), KIND).or(child.meta().name.as_deref())?;
    Some(ObjectRef::new(name).within(&child.namespace()?))
}

fn trim_notebook(notebook: &mut Notebook) {
    if let Some(annotations) = &mut notebook.metadata.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    other_writer::keep_controller_writes(notebook);
}

fn trim_statefulset(child: &mut StatefulSet, has_odd_names: &AtomicBool) {
    let made_for = owner_name(&child.metadata, KIND).map(str::to_owned).or_else(|| orphan::made_for(child));
    if made_for.as_ref().is_some_and(|name| name != child.name()) {
        has_odd_names.store(true, Ordering::Relaxed);
    }
    trim_child(&mut child.metadata);
    if made_for.is_none() {
        (child.spec, child.status) = Default::default();
    }
}

fn trim_service(child: &mut Service) {
    child.status = Packed::default();
    if !trim_child(&mut child.metadata) && !service::has_notebook_port(child) {
        child.spec = Packed::default();
    }
}

fn trim_route(child: &mut DynamicObject) {
    let may_be_child = trim_child(&mut child.metadata) || child.name_any().starts_with("notebook-");
    if let Some(fields) = child.data.as_object_mut() {
        fields.retain(|field, _| may_be_child && field == "spec");
    }
}

/// Returns the StatefulSet that the Event may be about. Of any other Event, only the metadata is kept.
fn trim_event(event: &mut Event) -> Vec<String> {
    event.metadata.managed_fields = None;
    let statefulset = statefulset_behind(event).map(str::to_owned);
    if statefulset.is_none() {
        *event = Event { metadata: std::mem::take(&mut event.metadata), ..Event::default() };
    }
    Vec::from_iter(statefulset)
}

/// Drops the metadata that is never read, and says whether a Notebook owns the object.
fn trim_child(metadata: &mut ObjectMeta) -> bool {
    let is_child = owner_name(metadata, KIND).is_some();
    (metadata.labels, metadata.managed_fields) = (None, None);
    metadata.annotations.take_if(|annotations| {
        annotations.retain(|key, _| key == mark::ANNOTATION);
        annotations.is_empty()
    });
    // Of an object that no Notebook owns, all that matters is that it has some owner, and so is no orphan to
    // adopt.
    metadata.owner_references.iter_mut().filter(|_| !is_child).for_each(|owners| owners.truncate(1));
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
    (pod.spec, pod.metadata.annotations) = (Packed::of(&pod.spec.read::<Placement>()), None);
    pod.status = Packed::of(&pod.status.read::<Option<PodStatus>>().map(|status| PodStatus {
        phase: status.phase,
        start_time: status.start_time,
        conditions: status.conditions,
        init_container_statuses: states(status.init_container_statuses),
        container_statuses: states(status.container_statuses),
        ..PodStatus::default()
    }));
}

/// The name of the StatefulSet that `event` is about, or whose pod it could be about.
fn statefulset_behind(event: &Event) -> Option<&str> {
    let name = event.involved_object.name.as_deref()?;
    if event.involved_object.kind.as_deref() == Some("Pod") { name.strip_suffix("-0") } else { Some(name) }
}
