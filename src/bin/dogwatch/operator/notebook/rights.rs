//! The RBAC rules that serving Notebooks needs.

use super::settings::{RouteApi, Settings};
use crate::operator::text::report::Right;

pub fn rights(settings: &Settings) -> Vec<Right> {
    const MANAGE: &[&str] = &["list", "watch", "create", "patch"];
    let right = Right::new;
    let mut rights = vec![
        right("kubeflow.org", "notebooks", &["list", "watch", "patch"], "serve and stop Notebooks"),
        right("kubeflow.org", "notebooks/status", &["patch"], "report a Notebook's state"),
        right("kubeflow.org", "notebooks/finalizers", &["update"], "own children where owners are enforced"),
        right("apps", "statefulsets", MANAGE, "run Notebooks"),
        right("", "services", MANAGE, "expose Notebooks"),
        right("", "pods", &["list", "watch", "delete"], "follow pods, and replace one stuck on an old spec"),
        right("", "events", &["get", "list", "watch", "create", "patch"], "pass failures on to Notebooks"),
    ];
    rights.extend(settings.routing.as_ref().map(|routing| match routing.api {
        RouteApi::Istio => right("networking.istio.io", "virtualservices", MANAGE, "route to Notebooks"),
        RouteApi::Gateway => right("gateway.networking.k8s.io", "httproutes", MANAGE, "route to Notebooks"),
    }));
    if settings.culling.as_ref().is_some_and(|culling| culling.cpu_millicores.is_some()) {
        rights.push(right("metrics.k8s.io", "pods", &["get"], "count CPU use as activity"));
    }
    rights
}
