//! The Service in front of a Notebook's pod.

use serde_json::{Value, json};

use super::resource::{KIND, Notebook, Service};
use super::step::{Step, child_metadata};
use super::{orphan, template};
use crate::operator::text::report::Effect;
use crate::operator::write::children::{self, Ownership, merge_patch};

pub const PORT: u16 = 80;
/// What Open Data Hub calls the port, and what fits when `http-<name>` would not.
const SHORT_PORT_NAME: &str = "http-notebook";
const LONGEST_LABEL: usize = 63;

/// Whether `live` has the one port that a Notebook of its name is given. Services bear no other mark.
pub fn has_notebook_port(live: &Service) -> bool {
    let own = format!("http-{}", live.metadata.name.as_deref().unwrap_or_default());
    let is_named =
        |name: &str| live.spec.text().contains(name) && live.spec.unpack()["ports"][0]["name"] == name;
    (is_named(&own) || is_named(SHORT_PORT_NAME)) && {
        let ports = live.spec.unpack()["ports"].take();
        ports[0]["port"] == PORT && ports[1].is_null()
    }
}

/// `selector` is the StatefulSet's. While an edit `is_deferred`, the pod still listens where it did.
pub fn next(
    notebook: &Notebook,
    pod_spec: &Value,
    selector: &Value,
    live: Option<&Service>,
    is_deferred: bool,
) -> Step {
    let name = notebook.name();
    let port_name = Some(format!("http-{name}")).filter(|name| name.len() <= LONGEST_LABEL);
    let mut port = json!({
        "name": port_name.as_deref().unwrap_or(SHORT_PORT_NAME),
        "port": PORT,
        "protocol": "TCP",
        "targetPort": template::server_port(pod_spec),
    });
    let is_marked = |live: &Service| has_notebook_port(live) && live.spec.unpack()["selector"] == *selector;
    let live = match Ownership::of(KIND, &notebook.metadata, live, is_marked) {
        Ownership::Ours(live) => live.spec.unpack(),
        Ownership::Orphan(_) => return Step::Adopt(orphan::adoption(notebook)),
        Ownership::Leaving => return Step::Wait,
        Ownership::Foreign => return Step::foreign("Service", name),
        Ownership::Missing => {
            return children::service_name_problem(name).map(Step::bad_name).unwrap_or_else(|| {
                Step::Create(json!({
                    "apiVersion": "v1",
                    "kind": "Service",
                    "metadata": child_metadata(notebook, name),
                    "spec": {"type": "ClusterIP", "selector": selector, "ports": [port]},
                }))
            });
        }
    };
    // Open Data Hub's routes name the port, so a port that has its name for it keeps that name.
    if live["ports"][0]["name"] == SHORT_PORT_NAME {
        port["name"] = SHORT_PORT_NAME.into();
    }
    if is_deferred && !live["ports"][0]["targetPort"].is_null() {
        port["targetPort"] = live["ports"][0]["targetPort"].clone();
    }
    let has_port = live["ports"][1].is_null() && dogwatch::covers(&live["ports"][0], &port);
    if has_port && live["selector"] == *selector {
        return Step::Keep;
    }
    let patch = json!({"spec": {"selector": merge_patch(&live["selector"], selector), "ports": [port]}});
    Step::Patch { patch, effect: Effect::Change, why: "its port or selector differs" }
}
