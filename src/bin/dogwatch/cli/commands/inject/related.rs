//! The other objects in the input that bear on a Deployment's pods.

use serde_json::{Value, json};

use super::documents::Input;
use super::fields::{items, name_of};

const SERVICE: &str = "Service";
pub const BUDGET: &str = "PodDisruptionBudget";
pub const POLICY: &str = "NetworkPolicy";
const WEBHOOK_KINDS: [&str; 3] =
    ["ValidatingWebhookConfiguration", "MutatingWebhookConfiguration", "CustomResourceDefinition"];

pub struct Related {
    services: Vec<Value>,
    webhooks: Vec<Value>,
}

/// A webhook whose calls arrive in a Deployment's pods.
pub struct Webhook<'a> {
    /// Its configuration, or its CRD.
    pub object: &'a Value,
    /// The container that declares the port, if any does.
    pub container: Option<&'a str>,
}

impl Related {
    pub fn find(input: &Input, deployments: &[Value]) -> anyhow::Result<Self> {
        let services = selecting(input, SERVICE, deployments)?;
        let calls_one = |it: &Value| callees(it).any(|callee| services.iter().any(|it| names(callee, it)));
        let webhooks =
            if services.is_empty() { Vec::new() } else { input.find(&WEBHOOK_KINDS, calls_one)? };
        Ok(Self { services, webhooks })
    }

    pub fn services<'a>(&'a self, deployment: &'a Value) -> impl Iterator<Item = &'a Value> {
        self.services.iter().filter(|it| selects(it, deployment))
    }

    pub fn webhooks<'a>(&'a self, deployment: &'a Value) -> Vec<Webhook<'a>> {
        let services: Vec<_> = self.services(deployment).collect();
        let mut webhooks = Vec::new();
        for object in &self.webhooks {
            let mut containers: Vec<_> = callees(object)
                .filter_map(|callee| Some((callee, services.iter().find(|it| names(callee, it))?)))
                .map(|(callee, service)| container_behind(service, &callee["port"], deployment))
                .collect();
            containers.sort_unstable();
            containers.dedup();
            webhooks.extend(containers.into_iter().map(|container| Webhook { object, container }));
        }
        webhooks
    }
}

/// The objects of a kind that select the pods of any of the Deployments.
pub fn selecting(input: &Input, kind: &str, deployments: &[Value]) -> anyhow::Result<Vec<Value>> {
    input.find(&[kind], |it| deployments.iter().any(|deployment| selects(it, deployment)))
}

/// The references to Services in a webhook configuration, or in a CRD's conversion.
fn callees(object: &Value) -> impl Iterator<Item = &Value> {
    let webhooks = items(&object["webhooks"]).iter().chain([&object["spec"]["conversion"]["webhook"]]);
    webhooks.map(|it| &it["clientConfig"]["service"])
}

/// Kustomize runs a function after it has renamed objects, and before it has mended the references to them.
/// So an object's earlier names and namespaces count too.
fn names(reference: &Value, object: &Value) -> bool {
    let had = |history: &str, field: &str| {
        let earlier = &object["metadata"]["annotations"][format!("internal.config.kubernetes.io/{history}")];
        earlier.as_str().is_some_and(|all| all.split(',').any(|it| reference[field] == it))
    };
    (reference["name"] == name_of(object) || had("previousNames", "name"))
        && (may_share_namespace(reference, &object["metadata"]) || had("previousNamespaces", "namespace"))
}

/// The name that the pods' ServiceAccount has in the cluster.
pub fn account(input: &Input, deployment: &Value) -> anyhow::Result<String> {
    let pod = &deployment["spec"]["template"]["spec"];
    let named = |field: &str| pod[field].as_str().filter(|name| !name.is_empty());
    let name = named("serviceAccountName").or(named("serviceAccount")).unwrap_or("default");
    let reference = json!({"name": name, "namespace": deployment["metadata"]["namespace"]});
    let accounts = input.find(&["ServiceAccount"], |it| {
        names(&reference, it) && may_share_namespace(&reference, &it["metadata"])
    })?;
    let renamed = accounts.first().filter(|_| accounts.iter().all(|it| name_of(it) != name));
    Ok(format!("{:.253}", renamed.map_or(name, name_of)))
}

fn container_behind<'a>(service: &Value, port: &Value, deployment: &'a Value) -> Option<&'a str> {
    let port =
        items(&service["spec"]["ports"]).iter().find(|it| it["port"] == port.as_u64().unwrap_or(443))?;
    declared(port, deployment)?.0["name"].as_str()
}

/// Where one of a Service's ports leads.
pub fn target(port: &Value) -> &Value {
    port.get("targetPort").unwrap_or(&port["port"])
}

/// The container that declares the target of a Service's port, and its number.
pub fn declared<'a>(port: &Value, deployment: &'a Value) -> Option<(&'a Value, &'a Value)> {
    let (pod, target) = (&deployment["spec"]["template"]["spec"], target(port));
    let mut containers = items(&pod["containers"]).iter().chain(items(&pod["initContainers"]));
    let is_target = |port: &&Value| port["name"] == *target || port["containerPort"] == *target;
    containers.find_map(|it| Some((it, &items(&it["ports"]).iter().find(is_target)?["containerPort"])))
}

/// A manifest without a namespace goes into whichever it is applied to, which may be the other's.
fn may_share_namespace(one: &Value, other: &Value) -> bool {
    let [one, other] = [one, other].map(|it| it["namespace"].as_str().filter(|it| !it.is_empty()));
    one.zip(other).is_none_or(|(one, other)| one == other)
}

/// An empty selector selects no pod for a Service, and every pod for other kinds.
pub fn selects(object: &Value, deployment: &Value) -> bool {
    let field = if object["kind"] == POLICY { "podSelector" } else { "selector" };
    let (selector, labels) = (&object["spec"][field], &deployment["spec"]["template"]["metadata"]["labels"]);
    let has_all =
        |wanted: &Value| wanted.as_object().into_iter().flatten().all(|(key, it)| labels[key] == *it);
    let holds = |term: &Value| {
        let label = &labels[term["key"].as_str().unwrap_or_default()];
        match term["operator"].as_str() {
            Some("In") => items(&term["values"]).contains(label),
            Some("NotIn") => !items(&term["values"]).contains(label),
            Some("Exists") => !label.is_null(),
            _ => label.is_null(),
        }
    };
    may_share_namespace(&object["metadata"], &deployment["metadata"])
        && selector.as_object().is_some_and(|fields| match object["kind"] == SERVICE {
            true => object["apiVersion"] == "v1" && !fields.is_empty() && has_all(selector),
            false => {
                has_all(&selector["matchLabels"]) && items(&selector["matchExpressions"]).iter().all(holds)
            }
        })
}
