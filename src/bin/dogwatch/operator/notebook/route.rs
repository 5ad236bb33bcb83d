//! The route from the cluster's gateway to a Notebook: a VirtualService or an HTTPRoute.

use std::collections::BTreeMap;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::{Value, json};

use super::resource::{KIND, Notebook};
use super::settings::{RouteApi, Routing};
use super::step::{Step, child_metadata};
use super::{orphan, service};
use crate::operator::text::report::Effect;
use crate::operator::write::children::{Ownership, merge_patch};
use crate::operator::write::events::Notice;

const REWRITE: &str = "notebooks.kubeflow.org/http-rewrite-uri";
const HEADERS: &str = "notebooks.kubeflow.org/http-headers-request-set";

pub fn resource(api: RouteApi) -> ApiResource {
    ApiResource::from_gvk(&match api {
        RouteApi::Istio => GroupVersionKind::gvk("networking.istio.io", "v1alpha3", "VirtualService"),
        RouteApi::Gateway => GroupVersionKind::gvk("gateway.networking.k8s.io", "v1", "HTTPRoute"),
    })
}

pub fn name(notebook: &Notebook) -> String {
    format!("notebook-{}-{}", notebook.namespace(), notebook.name())
}

pub fn not_installed(api: RouteApi) -> Notice {
    let ApiResource { kind, plural, group, .. } = resource(api);
    Notice::warning(
        "RouteUnavailable",
        format!("No {kind} can be made: the CRD {plural}.{group} is not installed"),
    )
}

/// Says so if the headers annotation is being ignored.
pub fn bad_headers(notebook: &Notebook) -> Option<Notice> {
    let message = || format!("The annotation {HEADERS} is not a JSON object of strings, so no header is set");
    headers(notebook).is_none().then(|| Notice::warning("InvalidAnnotation", message()))
}

pub fn next(
    notebook: &Notebook,
    routing: &Routing,
    cluster_domain: &str,
    live: Option<&DynamicObject>,
) -> Step {
    let (resource, name) = (resource(routing.api), name(notebook));
    let spec = match routing.api {
        RouteApi::Istio => virtual_service(notebook, routing, cluster_domain),
        RouteApi::Gateway => http_route(notebook, routing),
    };
    // A route has no label or annotation of dogwatch's. One without an owner is taken for this Notebook's if
    // it matches the Notebook's path.
    let path = match routing.api {
        RouteApi::Istio => "/http/0/match/0/uri/prefix",
        RouteApi::Gateway => "/rules/0/matches/0/path/value",
    };
    let is_marked = |live: &DynamicObject| live.data["spec"].pointer(path) == spec.pointer(path);
    match Ownership::of(KIND, &notebook.metadata, live, is_marked) {
        Ownership::Orphan(_) => Step::Adopt(orphan::adoption(notebook)),
        Ownership::Leaving => Step::Wait,
        Ownership::Missing => Step::Create(json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": child_metadata(notebook, &name),
            "spec": spec,
        })),
        Ownership::Foreign => Step::foreign(&resource.kind, &name),
        Ownership::Ours(live) if live.data["spec"] != spec => {
            let patch = json!({"spec": merge_patch(&live.data["spec"], &spec)});
            Step::Patch { patch, effect: Effect::Change, why: "its spec differs" }
        }
        Ownership::Ours(_) => Step::Keep,
    }
}

fn virtual_service(notebook: &Notebook, routing: &Routing, cluster_domain: &str) -> Value {
    let prefix = format!("{}/", notebook.prefix());
    json!({
        "hosts": [routing.host],
        "gateways": [routing.gateway],
        "http": [{
            "match": [{"uri": {"prefix": prefix}}],
            "rewrite": {"uri": rewrite(notebook).unwrap_or(&prefix)},
            "headers": {"request": {"set": headers(notebook).unwrap_or_default()}},
            "route": [{"destination": {"host": notebook.service_host(cluster_domain), "port": {"number": service::PORT}}}],
        }],
    })
}

/// The CRD's defaults are spelled out, so that the stored spec equals this one.
fn http_route(notebook: &Notebook, routing: &Routing) -> Value {
    let (namespace, gateway) =
        routing.gateway.split_once('/').unwrap_or((notebook.namespace(), &routing.gateway));
    let mut filters = Vec::new();
    if let Some(path) = rewrite(notebook) {
        let path = json!({"type": "ReplacePrefixMatch", "replacePrefixMatch": path});
        filters.push(json!({"type": "URLRewrite", "urlRewrite": {"path": path}}));
    }
    if let Some(headers) = headers(notebook).filter(|headers| !headers.is_empty()) {
        let set: Vec<_> = headers.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        filters.push(json!({"type": "RequestHeaderModifier", "requestHeaderModifier": {"set": set}}));
    }
    let mut spec = json!({
        "parentRefs": [{"group": "gateway.networking.k8s.io", "kind": "Gateway", "namespace": namespace, "name": gateway}],
        "rules": [{
            "matches": [{"path": {"type": "PathPrefix", "value": format!("{}/", notebook.prefix())}}],
            "backendRefs": [{"group": "", "kind": "Service", "name": notebook.name(), "port": service::PORT, "weight": 1}],
        }],
    });
    if !filters.is_empty() {
        spec["rules"][0]["filters"] = filters.into();
    }
    if routing.host != "*" {
        spec["hostnames"] = json!([routing.host]);
    }
    spec
}

fn rewrite(notebook: &Notebook) -> Option<&str> {
    notebook.annotation(REWRITE).filter(|path| !path.is_empty())
}

/// `None` if the annotation cannot be read.
fn headers(notebook: &Notebook) -> Option<BTreeMap<String, String>> {
    serde_json::from_str(notebook.annotation(HEADERS).filter(|text| !text.is_empty()).unwrap_or("{}")).ok()
}
