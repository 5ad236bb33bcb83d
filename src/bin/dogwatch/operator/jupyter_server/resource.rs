//! The `JupyterServer` resource, and the names that Amalthea's clients rely on.

use std::collections::BTreeMap;
use std::fmt;

use dogwatch::objects::metadata::without_writers;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::seal;
use super::spec::{Routing, Spec};
use crate::operator::read::packed::{Packed, count_values};
use crate::operator::read::resource::{Session, metadata_accessors, namespaced_resource};

pub const GROUP: &str = "amalthea.dev";
pub const VERSION: &str = "v1alpha1";
pub const KIND: &str = "JupyterServer";
pub const PLURAL: &str = "jupyterservers";

pub const PARENT_UID: &str = "amalthea.dev/parent-uid";
pub const PARENT_NAME: &str = "amalthea.dev/parent-name";
pub const CHILD_KEY: &str = "amalthea.dev/child-key";
pub const MAIN_POD: &str = "amalthea.dev/main-pod";
/// On a child: the time of its adoption.
pub const ADOPTED: &str = "dogwatch.dev/adopted";
/// On the ConfigMap: the uid of the pod that ran when the list of addresses last changed.
pub const CHANGED_UNDER: &str = "dogwatch.dev/users-changed-under";

pub const LAST_ACTIVITY: &str = "renku.io/lastActivityDate";
pub const HIBERNATION: &str = "renku.io/hibernation";
pub const HIBERNATION_DATE: &str = "renku.io/hibernationDate";
/// What Renku notes about a hibernation. All are blank while the session is awake.
pub const HIBERNATION_NOTES: [&str; 6] = [
    HIBERNATION,
    HIBERNATION_DATE,
    "renku.io/hibernationBranch",
    "renku.io/hibernationCommitSha",
    "renku.io/hibernationDirty",
    "renku.io/hibernationSynchronized",
];

pub const KOPF_FINALIZER: &str = "kopf.zalando.org/KopfFinalizerMarker";
pub const KOPF_LAST_HANDLED: &str = "kopf.zalando.org/last-handled-configuration";

/// The key of the one child that a session cannot do without.
pub const STATEFULSET: &str = "statefulset";
pub const SECRET: &str = "secret";
pub const CONFIGMAP: &str = "configmap";
pub const SERVICE: &str = "service";
pub const JUPYTER_CONTAINER: &str = "jupyter-server";
pub const JUPYTER_PORT: u16 = 8888;
/// The only port that Amalthea's NetworkPolicy admits.
pub const PROXY_PORT: u16 = 4180;

/// Many times what a real status has.
const MAX_STATUS_VALUES: usize = 5000;

#[derive(Clone, Deserialize)]
pub struct JupyterServer {
    #[serde(deserialize_with = "without_writers")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Spec,
    /// Free-form in the schema, so no shape is assumed.
    #[serde(default, deserialize_with = "bounded")]
    pub status: Value,
}

/// The session's user can write the status too, and a megabyte of tiny values takes many once it is parsed.
/// So the largest fields are left out until the rest fits.
fn bounded<'de, D: Deserializer<'de>>(input: D) -> Result<Value, D::Error> {
    let status = Packed::deserialize(input)?;
    if count_values(status.text()) <= MAX_STATUS_VALUES {
        return Ok(status.unpack());
    }
    let fields = status.read::<BTreeMap<String, &RawValue>>().into_iter();
    let mut fields: Vec<_> = fields.map(|(key, raw)| (count_values(raw.get()), key, raw)).collect();
    fields.sort_by_key(|(count, ..)| *count);
    let mut total = 0;
    let fitting = fields.into_iter().take_while(|(count, ..)| {
        total += count;
        total <= MAX_STATUS_VALUES
    });
    Ok(fitting
        .map(|(_, key, raw)| (key, serde_json::from_str::<Value>(raw.get()).unwrap_or_default()))
        .collect())
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Starting,
    Running,
    Failed,
    Hibernated,
    Stopping,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

const API_VERSION: &str = "amalthea.dev/v1alpha1";
namespaced_resource!(JupyterServer, KIND, API_VERSION, GROUP, VERSION, PLURAL);

impl Session for JupyterServer {
    const REFERENCE_VERSION: &str = API_VERSION;

    fn is_new(&self) -> bool {
        self.state().is_none()
    }
}

impl JupyterServer {
    metadata_accessors!();

    pub fn id(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn is_hibernated(&self) -> bool {
        self.spec.jupyter_server.hibernated
    }

    /// Whether a threshold for idleness or age is set.
    pub fn has_running_limit(&self) -> bool {
        self.spec.culling.idle > 0 || self.spec.culling.max_age > 0
    }

    pub fn is_cullable(&self) -> bool {
        self.has_running_limit() && !self.is_hibernated() && !self.is_deleted()
    }

    /// Whether dogwatch cannot or will not make or change a child. No threshold counts then. A pod that a quota
    /// refuses does not block the session: the failed threshold is meant for that.
    pub fn is_blocked(&self) -> bool {
        self.status["error"].is_string() && self.status["errorReason"] != "FailedCreate"
    }

    /// Whether dogwatch made the session's children, and has never seen it run or hibernate.
    pub fn never_ran(&self) -> bool {
        self.status["dogwatch"]["neverRan"] == true
    }

    /// The state as last written, by whichever operator.
    pub fn state(&self) -> Option<State> {
        State::deserialize(&self.status["state"]).ok()
    }

    /// When dogwatch saw the session enter `state`. `None` if it last saw the session in another.
    pub fn since(&self, state: State) -> Option<Timestamp> {
        let seen = &self.status["dogwatch"];
        seen["since"].as_str()?.parse().ok().filter(|_| seen["state"] == json!(state))
    }

    pub fn hibernation_date(&self) -> Option<Timestamp> {
        self.annotation(HIBERNATION_DATE)?.parse().ok()
    }

    /// The host and path that the children were made with, whatever the spec says by now.
    pub fn routing_in_effect(&self) -> Routing {
        let mut routing = self.spec.routing.clone();
        let url = self.status["create_fn"]["fullServerURL"].as_str().and_then(|url| url.split_once("://"));
        if let Some((scheme, rest)) = url {
            let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
            (routing.tls.enabled, routing.host, routing.path) = (scheme == "https", host.into(), path.into());
        }
        routing
    }

    /// The URL prefix that Jupyter was started with.
    pub fn prefix(&self) -> String {
        self.routing_in_effect().prefix()
    }

    /// The key and uid of each child, once a creation has run to its end.
    pub fn created(&self) -> Option<&Map<String, Value>> {
        self.status["create_fn"]["createdResources"].as_object().filter(|keys| keys.contains_key(STATEFULSET))
    }

    /// `jupyterServer.resources` as Amalthea last acted on them.
    pub fn resources_handled_by_kopf(&self) -> Option<Value> {
        let field =
            |json: &str, key: &str| serde_json::from_str::<BTreeMap<String, Packed>>(json).ok()?.remove(key);
        let spec = field(self.annotation(KOPF_LAST_HANDLED)?, "spec")?;
        let resources = field(field(spec.text(), "jupyterServer")?.text(), "resources")?;
        (!resources.is_too_large()).then(|| resources.unpack())
    }

    /// Cuts kopf's copy of the spec, which doubles a cached object, down to the part that is read. Drops
    /// dogwatch's own record if [another operator has had a turn](seal) since.
    pub fn trim(&mut self) {
        seal::check(&mut self.status);
        if let Some(resources) = self.resources_handled_by_kopf() {
            let kept = json!({"spec": {"jupyterServer": {"resources": resources}}});
            self.annotations_mut().insert(KOPF_LAST_HANDLED.into(), kept.to_string());
        }
        if let Some(annotations) = &mut self.metadata.annotations {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
    }
}

/// Only the name: the spec and the annotations hold credentials.
impl fmt::Debug for JupyterServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{KIND} {}/{}", self.namespace(), self.name())
    }
}

/// A session named `lab` with the schema's defaults, and `overrides` merged over it.
#[cfg(test)]
pub fn example(overrides: Value) -> JupyterServer {
    let mut object = json!({
        "metadata": {"name": "lab", "namespace": "team", "uid": "u-1", "creationTimestamp": "2026-01-01T00:00:00Z"},
        "spec": {
            "jupyterServer": {"image": "jupyter", "defaultUrl": "/lab", "rootDir": "/work"},
            "routing": {"host": "example.com", "path": "/"},
            "storage": {"size": "100Mi", "pvc": {"mountPath": "/work"}},
        },
        "status": {"children": {}, "mainPod": {}},
    });
    json_patch::merge(&mut object, &overrides);
    serde_json::from_value(object).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_get_one_leading_slash_and_no_trailing_one() {
        for (path, base, url) in [
            ("/", "/", "http://example.com"),
            ("", "/", "http://example.com"),
            ("a/b/", "/a/b", "http://example.com/a/b"),
        ] {
            let routing = example(json!({"spec": {"routing": {"path": path}}})).spec.routing;
            assert_eq!((routing.base_path().as_str(), routing.url().as_str()), (base, url));
        }
    }

    #[test]
    fn a_bloated_status_keeps_its_ordinary_fields() {
        let server = example(
            json!({"status": {"state": "running", "junk": vec![json!({"a": 1}); MAX_STATUS_VALUES]}}),
        );
        assert_eq!(server.status, json!({"state": "running", "children": {}, "mainPod": {}}));
    }

    #[test]
    fn trimming_keeps_the_resources_that_kopf_handled_and_nothing_else() {
        let handled =
            json!({"spec": {"auth": {"token": "hush"}, "jupyterServer": {"resources": {"limits": {}}}}});
        let mut server =
            example(json!({"metadata": {"annotations": {KOPF_LAST_HANDLED: handled.to_string()}}}));
        server.trim();
        assert_eq!(server.resources_handled_by_kopf(), Some(json!({"limits": {}})));
        assert!(!server.annotation(KOPF_LAST_HANDLED).unwrap().contains("hush"));
    }
}
