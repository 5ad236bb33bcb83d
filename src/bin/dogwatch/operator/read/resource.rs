//! What the kinds' resource types have in common.

use std::fmt::Debug;

use dogwatch::Watchable;
use k8s_openapi::NamespaceResourceScope;
use kube::Resource;

/// An object that can be read, cached and written.
pub trait Object: Watchable + Clone + Debug {}

impl<K: Watchable + Clone + Debug> Object for K {}

/// The custom resource of a kind.
pub trait Session: Object + Resource<Scope = NamespaceResourceScope, DynamicType = ()> {
    /// The `apiVersion` that its predecessor names in owner references and Events.
    const REFERENCE_VERSION: &str;

    /// Whether no controller has served it yet.
    fn is_new(&self) -> bool;
}

/// Makes a struct with a `metadata` field a namespaced Kubernetes resource.
macro_rules! namespaced_resource {
    ($name:ident, $kind:expr, $api_version:expr, $group:expr, $version:expr, $plural:expr) => {
        impl k8s_openapi::Resource for $name {
            const API_VERSION: &'static str = $api_version;
            const GROUP: &'static str = $group;
            const KIND: &'static str = $kind;
            const VERSION: &'static str = $version;
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = k8s_openapi::NamespaceResourceScope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = kube::api::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}

/// A session's metadata, without the copies and options of `ResourceExt`.
macro_rules! metadata_accessors {
    () => {
        pub fn name(&self) -> &str {
            self.metadata.name.as_deref().unwrap_or_default()
        }

        pub fn namespace(&self) -> &str {
            self.metadata.namespace.as_deref().unwrap_or_default()
        }

        pub fn annotation(&self, key: &str) -> Option<&str> {
            self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
        }

        pub fn is_deleted(&self) -> bool {
            self.metadata.deletion_timestamp.is_some()
        }
    };
}

pub(in crate::operator) use metadata_accessors;
pub(in crate::operator) use namespaced_resource;
