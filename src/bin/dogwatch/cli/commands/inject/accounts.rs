//! The operator's service account, and its way to the API server.

use std::path::Path;

use anyhow::Context;
use dogwatch::wrap::{ACCOUNT_DIR, SERVICE_NAMES};
use serde_json::{Value, json};

use super::fields::{add_volume, entries, items, map_at, memory};
use super::launch::{BIN_DIR, BIN_VOLUME, INIT_CONTAINER, REAL_ACCOUNT_DIR};
use super::report::Report;
use crate::cli::flags::WrapFlags;

/// The volume that takes the place of the service account's.
pub const OPERATOR_ACCOUNT: &str = "dogwatch-operator-account";
const REAL_ACCOUNT: &str = "dogwatch-account";

const HOSTS: &str = "/etc/hosts";
/// Not 127.0.0.1, where a sidecar may have port 443.
const SERVICE_ADDRESS: &str = "127.100.111.103";
/// The `restricted` level allows this one.
const LOWEST_PORT: &str = "net.ipv4.ip_unprivileged_port_start";

const VAULT_INJECT: &str = "vault.hashicorp.com/agent-inject";
const VAULT_TOKEN_VOLUME: &str = "vault.hashicorp.com/agent-service-account-token-volume-name";

/// The real account moves aside, and `wrap` fills the usual folder from it. Kubernetes mounts no account over
/// another volume, so the pod's other containers keep theirs.
pub fn add(pod: &mut Value, index: usize) -> anyhow::Result<()> {
    let mounts = entries(&mut pod["containers"][index], "volumeMounts")?;
    if let Some(own) = mounts.iter_mut().find(|it| is_at(it, ACCOUNT_DIR) && it["name"] != OPERATOR_ACCOUNT) {
        own["mountPath"] = REAL_ACCOUNT_DIR.into();
    }
    if !mounts.iter().any(|it| is_at(it, REAL_ACCOUNT_DIR) && it["name"] != REAL_ACCOUNT) {
        let file = |map, name| json!({"name": map, "items": [{"key": name, "path": name}]});
        let mut openshift = file("openshift-service-ca.crt", "service-ca.crt");
        openshift["optional"] = true.into();
        // As in the usual volume. A token that is asked for 3607 s stays valid for a year, for the sake of
        // programs that read it only once.
        let sources = json!([
            {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
            {"configMap": file("kube-root-ca.crt", "ca.crt")},
            {"configMap": openshift},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]);
        let volume = json!({"name": REAL_ACCOUNT, "projected": {"sources": sources}});
        add_volume(pod, index, volume, json!({"mountPath": REAL_ACCOUNT_DIR, "readOnly": true}))?;
    }
    add_volume(pod, index, memory(OPERATOR_ACCOUNT), json!({"mountPath": ACCOUNT_DIR}))
}

fn is_at(mount: &Value, dir: &str) -> bool {
    mount["mountPath"].as_str().is_some_and(|it| it.trim_end_matches('/') == dir)
}

/// kopf dials `kubernetes.default.svc`, whatever its environment says. So the operator's container gets a hosts
/// file that gives this name to `wrap`. `hostAliases` would not do: they reach the pod's other containers too,
/// which trust only the real API server.
pub fn give_wrap_the_service_name(
    pod: &mut Value,
    index: usize,
    services: &[Value],
    report: &mut Report,
) -> anyhow::Result<()> {
    let mount = json!({"name": BIN_VOLUME, "mountPath": HOSTS, "subPath": "hosts"});
    let obstacle = obstacle(pod, index, services);
    let mounts = entries(&mut pod["containers"][index], "volumeMounts")?;
    if let Some(obstacle) = obstacle {
        mounts.retain(|it| *it != mount);
        report.warn(format!(
            "{obstacle}, so `wrap` cannot answer as kubernetes.default.svc; a client that insists on that name, as \
             Amalthea does, will not trust the server there"
        ));
        return Ok(());
    }
    if !mounts.contains(&mount) {
        mounts.push(mount);
        report.changed("in the operator's container, `wrap` answers as kubernetes.default.svc, on port 443");
    }
    if let Some(installer) =
        entries(pod, "initContainers")?.iter_mut().find(|it| it["name"] == INIT_CONTAINER)
    {
        entries(installer, "args")?.push(format!("--hosts={BIN_DIR}/hosts").into());
    }
    let sysctls = entries(map_at(pod, &["securityContext"])?, "sysctls")?;
    if sysctls.iter().all(|it| it["name"] != LOWEST_PORT) {
        // Not 443. Some runtimes start with 0, and a container may rely on that for port 80.
        sysctls.push(json!({"name": LOWEST_PORT, "value": "0"}));
    }
    Ok(())
}

fn obstacle(pod: &Value, index: usize, services: &[Value]) -> Option<&'static str> {
    let is_target = |port: &Value| *port.get("targetPort").unwrap_or(&port["port"]) == 443;
    let mut containers = items(&pod["containers"]).iter().chain(items(&pod["initContainers"]));
    let mounts = items(&pod["containers"][index]["volumeMounts"]);
    let lowest = items(&pod["securityContext"]["sysctls"]).iter().find(|it| it["name"] == LOWEST_PORT);
    let lowest = lowest.and_then(|it| it["value"].as_str()?.parse::<u16>().ok());
    if pod["hostNetwork"] == true {
        Some("its pod is on the node's network")
    } else if containers.any(listens_on_443)
        || services.iter().any(|it| items(&it["spec"]["ports"]).iter().any(is_target))
    {
        Some("its pod uses port 443")
    } else if mounts.iter().any(|it| it["name"] != BIN_VOLUME && (is_at(it, HOSTS) || is_at(it, "/etc"))) {
        Some("it mounts a hosts file of its own")
    } else {
        (lowest > Some(443)).then_some("a sysctl of its pod reserves port 443")
    }
}

/// While `wrap` has port 443 of one address, nothing in the pod can listen on that port of all addresses. Ports
/// need not be declared, so probes, arguments and variables count too.
fn listens_on_443(container: &Value) -> bool {
    let mut probes = ["startupProbe", "livenessProbe", "readinessProbe"]
        .into_iter()
        .flat_map(|probe| ["httpGet", "tcpSocket", "grpc"].map(|kind| &container[probe][kind]["port"]));
    let variables = items(&container["env"]).iter().filter(|it| it["name"] != "KUBERNETES_SERVICE_PORT");
    let texts = ["command", "args"].into_iter().flat_map(|it| items(&container[it]));
    let mut words = (texts.chain(variables.map(|it| &it["value"])).filter_map(Value::as_str))
        .flat_map(|text| text.split([' ', '=', '\n', '/']));
    items(&container["ports"]).iter().any(|it| it["containerPort"] == 443)
        || probes.any(|port| *port == 443)
        || words.any(|word| ["443", ":443", "0.0.0.0:443", "[::]:443", "*:443"].contains(&word))
}

/// For the init container: the hosts file that the kubelet has made for the pod, with the API server's names first.
pub fn write_hosts(to: &Path) -> anyhow::Result<()> {
    let of_the_pod = std::fs::read_to_string(HOSTS).with_context(|| format!("cannot read {HOSTS}"))?;
    let hosts = format!("{SERVICE_ADDRESS}\t{}\n{of_the_pod}", SERVICE_NAMES.join(" "));
    std::fs::write(to, hosts).with_context(|| format!("cannot write {}", to.display()))
}

/// `wrap` would refuse to start, and this says so before the rollout.
pub fn warn_of_a_kubeconfig(container: &Value, flags: &WrapFlags, report: &mut Report) {
    let has = |name: &str| items(&container["env"]).iter().any(|it| it["name"] == name && it["value"] != "");
    let is_explained = flags.second_cluster
        || flags.cluster.is_named()
        || ["DOGWATCH_KUBECONFIG", "DOGWATCH_CONTEXT", "DOGWATCH_SECOND_CLUSTER"].into_iter().any(has);
    if has("KUBECONFIG") && !is_explained {
        report.warn("it sets KUBECONFIG, so `wrap` will not start without `-- --kubeconfig=FILE` or `-- --second-cluster`");
    }
}

/// Vault's injector gives its agent the first mount with `serviceaccount` in its path. That has only links, which
/// lead nowhere in the agent's container. An annotation names the real one instead, which must be a projected volume.
pub fn point_vault_at_the_real_token(
    template: &mut Value,
    index: usize,
    report: &mut Report,
) -> anyhow::Result<()> {
    let pod = &template["spec"];
    let mount =
        items(&pod["containers"][index]["volumeMounts"]).iter().find(|it| is_at(it, REAL_ACCOUNT_DIR));
    let volume = mount.and_then(|mount| items(&pod["volumes"]).iter().find(|it| it["name"] == mount["name"]));
    let projected = volume.filter(|it| it["projected"].is_object()).map(|it| it["name"].clone());
    let annotations = map_at(template, &["metadata", "annotations"])?;
    match projected {
        _ if annotations.get(VAULT_TOKEN_VOLUME).is_some() => {}
        Some(name) => {
            annotations[VAULT_TOKEN_VOLUME] = name;
            report.changed("an annotation gives Vault's agent, if it is injected, the real token");
        }
        None if annotations.get(VAULT_INJECT).is_some() => {
            report.warn(format!(
                "Vault's agent needs a projected token; name its volume in {VAULT_TOKEN_VOLUME}"
            ));
        }
        None => {}
    }
    Ok(())
}
