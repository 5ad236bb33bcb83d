//! Calls that arrive in the operator's pods. On a standby, `wrap` passes them on, or the operator answers them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::fields::{items, put, title};
use super::launch::{Launch, PORT_NAME};
use super::related::{Related, declared, target};
use super::report::Report;

const PORTS_VARIABLE: &str = "DOGWATCH_SERVICE_PORTS";

/// Turns on `--webhooks` if a webhook calls an operator that holds an election. Returns whether a webhook would be
/// answered by replicas that see only some namespaces.
pub fn serve_webhooks(
    deployment: &Value,
    container: &Value,
    related: &Related,
    launch: &mut Launch,
    report: &mut Report,
) -> bool {
    let mut is_partial = false;
    for webhook in related.webhooks(deployment) {
        let name = title(webhook.object);
        if let Some(other) = webhook.container.filter(|it| container["name"] != *it) {
            report.warn(format!(
                "{name} calls its container {other}; if that passes calls on to the operator, add `-- --webhooks`"
            ));
        } else if launch.flags.member.shards > Some(1) {
            report.warn(format!("{name} calls the operator, which with --shards sees only some namespaces"));
            is_partial = true;
        } else if let Some(elected) = launch.with_webhooks().ok().filter(|it| shows_election(container, it)) {
            *launch = elected;
            report.warn(format!(
                "{name} calls the operator, so every replica runs it; keep its leader election on"
            ));
        }
    }
    is_partial
}

/// The operator's ports to which the Services in the input lead, and those that an earlier pass has found.
pub fn service_ports(
    deployment: &Value,
    container: &Value,
    related: &Related,
    report: &mut Report,
) -> BTreeSet<u16> {
    let pod = &deployment["spec"]["template"]["spec"];
    let has_sidecars = items(&pod["containers"]).len() > 1
        || items(&pod["initContainers"]).iter().any(|it| it["restartPolicy"] == "Always");
    let mut ports = relayed_ports(container);
    for service in related.services(deployment) {
        for port in items(&service["spec"]["ports"]) {
            let is_tcp = port["protocol"].as_str().is_none_or(|it| it == "TCP");
            // A port that nobody declares may be a sidecar's, which would fail to start if `wrap` had it.
            let own = match declared(port, deployment) {
                Some((owner, number)) => Some(number).filter(|_| owner == container),
                None => Some(target(port)).filter(|_| !has_sidecars),
            };
            match own.and_then(|it| u16::try_from(it.as_u64()?).ok()).filter(|&it| is_tcp && it > 0) {
                _ if target(port) == PORT_NAME => {}
                Some(number) => _ = ports.insert(number),
                None => report.warn(format!(
                    "{} leads to {}, which is not a TCP port of the operator's container; if the operator answers \
                     there, a standby that does not run it fails those calls",
                    title(service),
                    target(port)
                )),
            }
        }
    }
    ports
}

pub fn relayed_ports(container: &Value) -> BTreeSet<u16> {
    let variable = items(&container["env"]).iter().find(|it| it["name"] == PORTS_VARIABLE);
    let ports = variable.and_then(|it| it["value"].as_str()).unwrap_or_default();
    ports.split(',').filter_map(|it| it.trim().parse().ok()).collect()
}

pub fn relay(container: &mut Value, ports: &BTreeSet<u16>, report: &mut Report) -> anyhow::Result<()> {
    if relayed_ports(container) == *ports {
        return Ok(());
    }
    let ports = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
    report.changed(format!(
        "a standby that does not run the operator passes calls to port {ports} on to the holder"
    ));
    put(container, "env", json!({"name": PORTS_VARIABLE, "value": ports}))
}

/// On a standby, an operator without an election would repeat what the holder does outside Kubernetes. So
/// `--webhooks` is added only if the manifest shows an election.
pub fn shows_election(container: &Value, launch: &Launch) -> bool {
    let words =
        ["command", "args"].into_iter().flat_map(|it| items(&container[it])).filter_map(Value::as_str);
    let variables = items(&container["env"]).iter().flat_map(|it| [&it["name"], &it["value"]]);
    let text: String = words
        .chain(variables.map(|it| it.as_str().unwrap_or("unknown")))
        .flat_map(|word| word.chars().chain([' ']))
        .filter(|it| !"-_\"'".contains(*it))
        .map(|it| it.to_ascii_lowercase())
        .collect();
    let words: Vec<_> = text.split(|it: char| it == '=' || it.is_whitespace()).collect();
    let switches = ["leaderelect", "leaderelection", "enableleaderelection", "leaderelectionenabled"];
    let last_switch = words.windows(2).rfind(|pair| switches.contains(&pair[0]));
    let is_on = last_switch.map(|pair| !["false", "f", "0", "no", "off", "unknown"].contains(&pair[1]));
    is_on.unwrap_or(launch.flags.election_lease.is_some())
}
