//! Keeps every pod of a session under the NetworkPolicy, and dogwatch's own rights out of it, whatever the
//! patches say.

use serde_json::{Value, json};

use super::problem::{Class, Error, Problem};
use super::resource::JupyterServer;
use super::settings::Settings;
use crate::operator::kind::shared::Shared;
use crate::operator::policy::account::NOT_ALLOWED;
use crate::operator::read::pods;

const COMPONENT: &str = "app.kubernetes.io/component";

/// The labels by which the chart's NetworkPolicy, and Amalthea's, select sessions' pods.
pub fn labels(settings: &Settings) -> Value {
    let mut labels = json!(settings.selector_labels);
    labels[COMPONENT] = json!("jupyterserver");
    labels
}

/// Gives the pods that `child` makes the policy's labels.
pub fn label_pods(child: &mut Value, settings: &Settings) {
    if let Some(template) = pods::template_pointer(child).and_then(|place| child.pointer_mut(place)) {
        json_patch::merge(template, &json!({"metadata": {"labels": labels(settings)}}));
    }
}

/// Fails if no NetworkPolicy would hold the pods that `child` makes.
pub fn check_network(child: &Value, settings: &Settings) -> Result<(), Problem> {
    let Some(template) = pods::template_pointer(child).and_then(|place| child.pointer(place)) else {
        return Ok(());
    };
    if template["spec"]["hostNetwork"] == true && !settings.allows_host_network {
        Err(refused(child, "hostNetwork would take its pod out of the NetworkPolicy"))
    } else if template["metadata"]["labels"][COMPONENT] != "jupyterserver" {
        // Only a StatefulSet that exists can get here: its selector, which cannot change, has another value.
        Err(refused(child, &format!("its selector's {COMPONENT} keeps its pod out of the NetworkPolicy")))
    } else {
        Ok(())
    }
}

/// Fails if `child` may not be written or started.
pub async fn check(
    server: &JupyterServer,
    child: &Value,
    settings: &Settings,
    shared: &Shared,
) -> Result<(), Error> {
    check_network(child, settings)?;
    match shared.account.refusal(server.namespace(), child).await? {
        Some(why) => Err(refused(child, &why).into()),
        None => Ok(()),
    }
}

fn refused(child: &Value, why: &str) -> Problem {
    let [kind, name] = [&child["kind"], &child["metadata"]["name"]].map(|it| it.as_str().unwrap_or_default());
    Problem::new(NOT_ALLOWED, Class::Permanent, format!("{kind} {name} is not allowed: {why}"))
}
