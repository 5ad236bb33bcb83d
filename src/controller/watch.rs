//! Describing a feed.

use std::any::{Any, TypeId};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use kube::Resource;
use kube::core::{ApiResource, ClusterResourceScope};
use kube::runtime::{Predicate, watcher};
use serde::de::DeserializeOwned;

use crate::feed::{Change, Identity, Object, Origin, WatchedKind};
use crate::protocol::Extent;
use crate::ring::Replica;

/// A type that a ring can watch. Every Kubernetes resource type that can be deserialised is one.
pub trait Watchable: Resource<DynamicType: Clone> + DeserializeOwned + Send + Sync + 'static {}

impl<K: Resource<DynamicType: Clone> + DeserializeOwned + Send + Sync + 'static> Watchable for K {}

type Trim<K> = Arc<dyn Fn(&mut K) + Send + Sync>;

/// Whether a change calls for a reconcile.
pub(super) type Filter = Box<dyn Fn(&Change) -> bool + Send + Sync>;

/// What to watch: a kind and its selectors. Wherever one is asked for, a plain
/// [`watcher::Config`] will do.
///
/// Of that config, the selectors and the page size are used; the length of watches is the ring's to
/// choose. Watches with the same type, selectors, namespace and [`trim`](Self::trim) share one feed.
///
/// ```
/// use dogwatch::Watch;
/// use k8s_openapi::api::core::v1::Event;
/// use kube::runtime::watcher;
///
/// let warnings = Watch::<Event>::new(watcher::Config::default().fields("type=Warning"))
///     .auxiliary()
///     .trim(|event| event.metadata.managed_fields = None);
/// ```
#[must_use]
pub struct Watch<K: Watchable> {
    pub(super) config: watcher::Config,
    pub(super) dyntype: K::DynamicType,
    pub(super) is_essential: bool,
    pub(super) is_namespaced: bool,
    pub(super) trim: Option<(Trim<K>, (TypeId, usize))>,
    pub(super) extent: Extent,
    pub(super) within: Option<String>,
    pub(super) predicate: Option<Arc<dyn Predicate<K> + Send + Sync>>,
}

impl<K: Watchable> Watch<K> {
    /// A watch of a type that knows its own kind.
    pub fn new(config: watcher::Config) -> Self
    where
        K::DynamicType: Default,
    {
        Self::dynamic(config, K::DynamicType::default())
    }

    /// A watch of a kind named at run time, such as a [`DynamicObject`](kube::core::DynamicObject)
    /// with its [`ApiResource`]. It is taken to be namespaced; see [`cluster_scoped`](Self::cluster_scoped).
    pub fn dynamic(config: watcher::Config, dyntype: K::DynamicType) -> Self {
        let is_namespaced = TypeId::of::<K::Scope>() != TypeId::of::<ClusterResourceScope>();
        let (trim, extent, within, predicate) = Default::default();
        Self { config, dyntype, is_essential: true, is_namespaced, trim, extent, within, predicate }
    }

    /// Says that a dynamic kind has no namespaces.
    pub fn cluster_scoped(self) -> Self {
        Self { is_namespaced: false, ..self }
    }

    /// Keeps every object of this watch on every replica, where by default each has those of its own
    /// shards. It is for what objects of any namespace refer to, such as a cluster-scoped class or the
    /// operator's credentials, and for children outside their owner's namespace.
    ///
    /// A [`Cache`](crate::Cache) of it is complete, and its mapper may name objects in any namespace: each
    /// replica reconciles those that it serves. While its feed is unproven, the controller pauses in
    /// every namespace.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::{Node, Secret};
    /// # use kube::runtime::watcher::Config;
    /// use dogwatch::Watch;
    ///
    /// let nodes = Watch::<Node>::new(Config::default()).everywhere();
    /// let credentials = Watch::<Secret>::new(Config::default()).within("operators").everywhere();
    /// ```
    pub fn everywhere(self) -> Self {
        Self { extent: Extent::Everywhere, ..self }
    }

    /// Watches one namespace only, as an `Api::namespaced` does. A Role there is enough for it.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::ConfigMap;
    /// let settings = dogwatch::Watch::<ConfigMap>::new(Default::default()).within("operators");
    /// ```
    pub fn within(self, namespace: impl Into<String>) -> Self {
        Self { within: Some(namespace.into()), ..self }
    }

    /// Lets an update trigger a reconcile only if `predicate` finds a difference, as kube's
    /// `predicate_filter` does. Creations and deletions always do, and the cache stays current.
    ///
    /// ```
    /// # use k8s_openapi::api::apps::v1::Deployment;
    /// use kube::runtime::predicates;
    ///
    /// let edits = dogwatch::Watch::<Deployment>::new(Default::default()).predicate(predicates::generation);
    /// ```
    pub fn predicate(self, predicate: impl Predicate<K> + Send + Sync + 'static) -> Self {
        Self { predicate: Some(Arc::new(predicate)), ..self }
    }

    /// Lets the controller go on while this feed is unproven. By default it pauses, rather than
    /// act on a cache that may be stale.
    pub fn auxiliary(self) -> Self {
        Self { is_essential: false, ..self }
    }

    /// Edits each object before it is cached, to drop what is never read. Keep its name, namespace,
    /// uid, resourceVersion and owner references.
    ///
    /// Two trims are the same if they are one named function, or if one watch is a clone of the other.
    pub fn trim(self, trim: impl Fn(&mut K) + Send + Sync + 'static) -> Self {
        let (type_id, has_captured, trim) = (trim.type_id(), size_of_val(&trim) > 0, Arc::new(trim));
        let address = if has_captured { Arc::as_ptr(&trim).addr() } else { 0 };
        Self { trim: Some((trim, (type_id, address))), ..self }
    }

    pub(super) fn trimmed(&self, mut object: K) -> K {
        self.trim.iter().for_each(|(trim, _)| trim(&mut object));
        object
    }

    pub(super) fn filter(&self) -> Filter {
        let predicate = self.predicate.clone();
        Box::new(move |change| {
            let Some(predicate) = predicate.as_ref().filter(|_| change.origin == Origin::Update) else {
                return true;
            };
            let property = |object: &Option<Object>| {
                let object: &K = object.as_ref()?.downcast_ref()?;
                let hash = catch_unwind(AssertUnwindSafe(|| predicate.hash_property(object))).ok()??;
                Some((object.meta().uid.clone(), hash))
            };
            property(&change.old).is_none_or(|old| Some(old) != property(&change.new))
        })
    }

    pub(super) fn identity(&self) -> Identity {
        Identity {
            rust_type: TypeId::of::<K>(),
            trim: self.trim.as_ref().map(|&(_, identity)| identity),
            api: ApiResource::erase::<K>(&self.dyntype),
            is_namespaced: self.is_namespaced,
            metadata_only: K::metadata_api(),
            label_selector: self.config.label_selector.clone().unwrap_or_default(),
            field_selector: self.config.field_selector.clone().unwrap_or_default(),
            within: self.within.clone(),
        }
    }

    pub(super) fn to_kind(&self, replica: &Replica) -> WatchedKind {
        let watch = self.clone();
        let decode = move |json: &str| {
            let decoded = catch_unwind(AssertUnwindSafe(|| {
                serde_json::from_str(json).map(|object| watch.trimmed(object))
            }));
            match decoded {
                Ok(Ok(object)) => Ok(Arc::new(object) as Object),
                Ok(Err(_)) => Err(describe_mismatch::<K>(json).into()),
                Err(_) => Err("decoding it panicked".into()),
            }
        };
        let page_size = self.config.page_size.filter(|&size| size > 0).unwrap_or(500);
        WatchedKind::new(
            self.identity(),
            page_size,
            Box::new(decode),
            |object| object.downcast_ref().map(K::meta),
            Arc::clone(&replica.upstream),
            Arc::clone(&replica.metrics),
        )
    }
}

/// serde's own message quotes the value that does not fit, which may be a secret. This names only the field.
fn describe_mismatch<K: DeserializeOwned>(json: &str) -> String {
    let Err(error) = serde_path_to_error::deserialize::<_, K>(&mut serde_json::Deserializer::from_str(json))
    else {
        return "it does not fit its type".into();
    };
    let message = error.inner().to_string();
    let problem = match message.strip_prefix("missing field `").and_then(|rest| rest.split_once('`')) {
        Some((field, _)) => format!("lacks the field {field}"),
        None => "does not fit its type".into(),
    };
    format!(
        "{} {problem}",
        if error.path().iter().len() == 0 { "it".into() } else { error.path().to_string() }
    )
}

impl<K: Watchable> Clone for Watch<K> {
    fn clone(&self) -> Self {
        Self {
            config: self.config.clone(),
            dyntype: self.dyntype.clone(),
            trim: self.trim.clone(),
            within: self.within.clone(),
            predicate: self.predicate.clone(),
            ..*self
        }
    }
}

impl<K: Watchable<DynamicType: Default>> From<watcher::Config> for Watch<K> {
    fn from(config: watcher::Config) -> Self {
        Self::new(config)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;

    #[test]
    fn a_mismatch_is_described_without_its_value() {
        let problem = super::describe_mismatch::<Deployment>(r#"{"spec": {"replicas": "hunter2"}}"#);
        assert_eq!(problem, "spec.replicas does not fit its type");
    }
}
