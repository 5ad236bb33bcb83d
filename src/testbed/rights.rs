//! RBAC for a [`User`](super::User).

use std::sync::atomic::{AtomicU64, Ordering};

use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::Api;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::admin::Admin;
use super::error::Result;
use super::wait::{call, call_unless, until};

const RBAC: &str = "rbac.authorization.k8s.io";
/// An API group that nothing serves. See [`Grant::wait_until`].
const PROBE_GROUP: &str = "testbed.dogwatch.dev";

/// RBAC rules, for the whole cluster unless [narrowed](Self::in_namespace).
///
/// ```
/// # use dogwatch::testbed::Rights;
/// let read_workloads = Rights::none()
///     .allow(&["list", "watch"], &["pods", "statefulsets.apps"])
///     .allow(&["patch"], &["notebooks.kubeflow.org/status"])
///     .in_namespace("team-a");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Rights {
    namespace: Option<String>,
    rules: Vec<PolicyRule>,
}

impl Rights {
    /// No rule yet.
    pub fn none() -> Self {
        Self::from(Vec::new())
    }

    /// Every verb on every resource.
    pub fn all() -> Self {
        Self::none().allow(&["*"], &["*.*"])
    }

    /// Adds `verbs` on `resources`, which are written as kubectl takes them: `plural[.group][/subresource]`.
    pub fn allow(mut self, verbs: &[&str], resources: &[&str]) -> Self {
        for resource in resources {
            let (qualified, subresource) = resource.split_at(resource.find('/').unwrap_or(resource.len()));
            let (plural, group) = qualified.split_once('.').unwrap_or((qualified, ""));
            self.rules.push(PolicyRule {
                api_groups: Some(vec![group.to_owned()]),
                resources: Some(vec![format!("{plural}{subresource}")]),
                verbs: verbs.iter().map(|&verb| verb.to_owned()).collect(),
                ..PolicyRule::default()
            });
        }
        self
    }

    /// Makes these the rules of a Role in `namespace`, which must exist.
    pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }
}

impl From<Vec<PolicyRule>> for Rights {
    fn from(rules: Vec<PolicyRule>) -> Self {
        Self { namespace: None, rules }
    }
}

/// A role bound to a user. Dropping this value changes nothing.
pub struct Grant {
    admin: Admin,
    name: String,
    user: String,
    namespace: Option<String>,
}

impl Grant {
    pub(super) async fn create(admin: Admin, user: &str, rights: Rights) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let name = format!("testbed-grant-{}", SERIAL.fetch_add(1, Ordering::Relaxed));
        let rules = rights.clone().allow(&["get"], &[&format!("probes.{PROBE_GROUP}")]).rules;
        let grant = Self { admin, name, user: user.to_owned(), namespace: rights.namespace };
        grant.apply("Role", json!({"rules": rules})).await?;
        grant.restore().await?;
        Ok(grant)
    }

    /// Takes the rights away, and waits until the API server has noticed. Open watches stay open.
    pub async fn revoke(&self) -> Result<()> {
        let (bindings, _) = self.api("RoleBinding");
        let action = format!("revoke the rights of {}", self.user);
        call_unless("NotFound", action, bindings.delete(&self.name, &DeleteParams::default())).await?;
        self.wait_until(false).await
    }

    /// Gives the rights back, and waits until the API server honours them.
    pub async fn restore(&self) -> Result<()> {
        let subjects =
            [&self.user, &self.name].map(|name| json!({"apiGroup": RBAC, "kind": "User", "name": name}));
        let role = json!({"apiGroup": RBAC, "kind": self.api("Role").1.kind, "name": self.name});
        self.apply("RoleBinding", json!({"roleRef": role, "subjects": subjects})).await?;
        self.wait_until(true).await
    }

    /// The authoriser reads RBAC from a cache. Asking it about the real user would mix in that user's
    /// other grants, so each binding has a second subject, named after it, that is bound nowhere else.
    async fn wait_until(&self, allowed: bool) -> Result<()> {
        let attributes =
            json!({"namespace": self.namespace, "verb": "get", "group": PROBE_GROUP, "resource": "probes"});
        let review = json!({"spec": {"user": self.name, "resourceAttributes": attributes}}).to_string();
        for client in self.admin.in_service() {
            until(format!("the rights of {} to change", self.user), || async {
                let request = Request::new("/apis/authorization.k8s.io/v1/subjectaccessreviews")
                    .create(&PostParams::default(), review.clone().into_bytes())
                    .map_err(kube::Error::BuildRequest)?;
                Ok(client.request::<Value>(request).await?["status"]["allowed"] == allowed)
            })
            .await?;
        }
        Ok(())
    }

    async fn apply(&self, kind: &str, fields: Value) -> Result<()> {
        let (api, resource) = self.api(kind);
        let patch = Patch::Apply(DynamicObject::new(&self.name, &resource).data(fields));
        let params = PatchParams::apply("testbed");
        call(format!("grant rights to {}", self.user), api.patch(&self.name, &params, &patch)).await.map(drop)
    }

    /// The API of `kind`, or of its `Cluster…` sibling if the grant has no namespace.
    fn api(&self, kind: &str) -> (Api<DynamicObject>, ApiResource) {
        let prefix = if self.namespace.is_some() { "" } else { "Cluster" };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(RBAC, "v1", &format!("{prefix}{kind}")));
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.admin.client.clone(), namespace, &resource),
            None => Api::all_with(self.admin.client.clone(), &resource),
        };
        (api, resource)
    }
}

debug_fields!(Grant: name, user);
