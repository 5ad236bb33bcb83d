//! The RBAC rules that serving JupyterServers needs.

use super::resource::{GROUP, PLURAL};
use super::settings::Settings;
use crate::operator::text::report::Right;

pub fn rights(settings: &Settings) -> Vec<Right> {
    const MANAGE: &[&str] = &["get", "list", "watch", "create", "patch"];
    let right = Right::new;
    let mut rights = vec![
        right(GROUP, PLURAL, &["get", "list", "watch", "patch", "delete"], "serve and cull JupyterServers"),
        right(GROUP, "jupyterservers/finalizers", &["update"], "own children where owners are enforced"),
        right("apps", "statefulsets", MANAGE, "run JupyterServers"),
        right("", "services", MANAGE, "expose JupyterServers"),
        right("networking.k8s.io", "ingresses", MANAGE, "route to JupyterServers"),
        right("", "configmaps", MANAGE, "configure Jupyter and its proxy"),
        right("", "secrets", MANAGE, "keep each JupyterServer's token"),
        right("", "persistentvolumeclaims", MANAGE, "give JupyterServers storage"),
        right(
            "",
            "pods",
            &["get", "list", "watch", "delete"],
            "follow pods, and replace one stuck on an old spec",
        ),
        right("", "events", &["get", "list", "watch", "create"], "report quota and other failures"),
    ];
    if settings.cpu_millicores.is_some() || settings.usage_period.is_some() {
        rights.push(right("metrics.k8s.io", "pods", &["get"], "read a JupyterServer's CPU and memory use"));
    }
    if settings.usage_period.is_some() {
        rights.push(right("", "pods/exec", &["get", "create"], "measure a JupyterServer's disk use"));
    }
    for extra in settings.extra_resources.iter().cloned() {
        // Leaked, because rules are otherwise constants and a process asks for them once.
        let (group, resource) = (&*extra.group.leak(), &*extra.name.leak());
        rights.push(right(group, resource, &["get", "create"], "create what patches add"));
        rights
            .push(right(group, resource, &["patch"], "adopt what patches added, after a restore").optional());
    }
    rights
}
