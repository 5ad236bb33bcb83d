//! Putting one Deployment under `wrap`. Doing it again changes nothing.

use anyhow::{Context, bail, ensure};
use dogwatch::wrap::ACCOUNT_DIR;
use serde_json::{Value, json};

use super::launch::{self, BIN_DIR, Launch, PROGRAM, REAL_ACCOUNT_DIR, STATE_DIR};
use crate::cli::{flags::WrapFlags, output::list};

pub const COPY_COMMAND: &str = "copy-to";
pub const PORT_NAME: &str = "dogwatch";
const INIT_CONTAINER: &str = "dogwatch-install";
const DEFAULT_IMAGE: &str = concat!("localhost/dogwatch:", env!("CARGO_PKG_VERSION"));

/// The volume that takes the place of the service account's.
const OPERATOR_ACCOUNT: &str = "dogwatch-operator-account";

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Choices {
    /// The operator's container [default: the only one, or the pod's default container]
    #[arg(long, value_name = "NAME")]
    container: Option<String>,

    /// What its image runs, if the container has no `command`: plain words, or a JSON array
    #[arg(long, value_name = "COMMAND")]
    command: Option<String>,

    /// dogwatch's image, from which an init container copies the program [default: localhost/dogwatch:VERSION]
    #[arg(long, value_name = "IMAGE")]
    image: Option<String>,

    /// How many replicas to run [default: 3 in place of 1]
    #[arg(long, value_name = "COUNT")]
    replicas: Option<u16>,

    /// Flags for `dogwatch wrap`, such as --webhooks
    #[arg(last = true, value_name = "WRAP_FLAGS")]
    flags: Vec<String>,
}

pub fn is_wrapped(deployment: &Value) -> bool {
    items(&deployment["spec"]["template"]["spec"]["containers"]).iter().any(runs_wrap)
}

fn runs_wrap(container: &Value) -> bool {
    container["command"][0] == PROGRAM
}

/// Returns the name of its ring.
pub fn wrap(deployment: &mut Value, choices: &Choices) -> anyhow::Result<String> {
    let name = deployment["metadata"]["name"].as_str().context("it has no name")?.to_owned();
    let was_wrapped = is_wrapped(deployment);
    let index = choose_container(&deployment["spec"]["template"], choices.container.as_deref())?;
    let spec = &mut deployment["spec"];
    let is_single = !was_wrapped && (spec["replicas"].is_null() || spec["replicas"] == 1);
    if let Some(replicas) = choices.replicas.or(is_single.then_some(3)) {
        spec["replicas"] = replicas.into();
    }

    let pod = &mut spec["template"]["spec"];
    let Launch { command, flags } = launch(&name, &pod["containers"][index], choices)?;
    let port = flags.member.admin_addr.port();
    let mut ports = items(&pod["containers"]).iter().flat_map(|it| items(&it["ports"]));
    ensure!(
        !ports.any(|it| it["containerPort"] == port && it["name"] != PORT_NAME),
        "its pod uses port {port} already; choose another for dogwatch with `-- --admin-addr=:PORT`"
    );
    add_program(pod, index, choices.image.as_deref())?;
    add_accounts(pod, index)?;
    add_volume(pod, index, memory("dogwatch-state"), json!({"mountPath": STATE_DIR}))?;
    let container = &mut pod["containers"][index];
    container["command"] = command.into();
    for (variable, field) in [("DOGWATCH_IDENTITY", "metadata.name"), ("DOGWATCH_NODE", "spec.nodeName")] {
        put(container, "env", json!({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": field}}}))?;
    }
    add_probes(container, &flags, was_wrapped)?;
    Ok(flags.member.ring)
}

fn choose_container(template: &Value, named: Option<&str>) -> anyhow::Result<usize> {
    let containers = items(&template["spec"]["containers"]);
    ensure!(
        !containers.is_empty() && containers.iter().all(Value::is_object),
        "it has no list of containers"
    );
    let names = list(containers.iter().filter_map(|it| it["name"].as_str()));
    let position = |name: &str| containers.iter().position(|it| it["name"] == name.trim());
    let default = template["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"].as_str();
    let wrapped = containers.iter().position(runs_wrap);
    let chosen = match named {
        Some(name) => position(name).with_context(|| format!("it has no container {name}, only {names}"))?,
        None => (wrapped.or(default.and_then(position)).or((containers.len() == 1).then_some(0)))
            .with_context(|| {
                format!("it has several containers ({names}); name the operator's with --container")
            })?,
    };
    ensure!(wrapped.is_none_or(|wrapped| wrapped == chosen), "another of its containers is wrapped already");
    Ok(chosen)
}

fn launch(deployment: &str, container: &Value, choices: &Choices) -> anyhow::Result<Launch> {
    let command: Option<Vec<String>> = serde_json::from_value(container["command"].clone())
        .ok()
        .context("its `command` is not a list of strings")?;
    let (earlier, own) = launch::take_apart(command.as_deref().unwrap_or_default());
    let named =
        choices.command.as_deref().filter(|_| own.is_empty()).map(launch::parse_command).transpose()?;
    let operator = named.as_deref().unwrap_or(own);
    let Some(program) = operator.first() else {
        let [name, image] = ["name", "image"].map(|field| container[field].as_str().unwrap_or_default());
        bail!(
            "its container {name} has no `command`, so only its image knows what to run; add one, or pass \
             --command with the image's Entrypoint, followed by its Cmd unless the container has `args` \
             (`docker inspect {image}` shows both)"
        );
    };
    ensure!(program.rsplit('/').next() != Some("dogwatch"), "it runs dogwatch already");
    Launch::new(deployment, earlier, &choices.flags, operator)
}

fn add_program(pod: &mut Value, index: usize, image: Option<&str>) -> anyhow::Result<()> {
    let volume = "dogwatch-bin";
    add_volume(
        pod,
        index,
        json!({"name": volume, "emptyDir": {}}),
        json!({"mountPath": BIN_DIR, "readOnly": true}),
    )?;
    let earlier = items(&pod["initContainers"]).iter().find(|it| it["name"] == INIT_CONTAINER);
    let mut installer = json!({
        "name": INIT_CONTAINER,
        "image": image.map(str::trim).or(earlier.and_then(|it| it["image"].as_str())).unwrap_or(DEFAULT_IMAGE),
        "args": [COPY_COMMAND, PROGRAM],
        "volumeMounts": [{"name": volume, "mountPath": BIN_DIR}],
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": pod["securityContext"]["runAsUser"] != 0,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    // A quota wants them of every container, and these add nothing to what the pod asks for.
    for kind in ["requests", "limits"] {
        for resource in ["cpu", "memory"] {
            if let Some(amount) = pod.pointer(&format!("/containers/{index}/resources/{kind}/{resource}")) {
                installer["resources"][kind][resource] = amount.clone();
            }
        }
    }
    put(pod, "initContainers", installer)
}

/// The real account goes where only `wrap` looks. Kubernetes mounts none over another volume, so the
/// pod's other containers keep theirs.
fn add_accounts(pod: &mut Value, index: usize) -> anyhow::Result<()> {
    let is_at = |mount: &Value, dir: &str| {
        mount["mountPath"].as_str().is_some_and(|it| it.trim_end_matches('/') == dir)
    };
    let mounts = entries(&mut pod["containers"][index], "volumeMounts")?;
    if let Some(own) = mounts.iter_mut().find(|it| is_at(it, ACCOUNT_DIR) && it["name"] != OPERATOR_ACCOUNT) {
        own["mountPath"] = REAL_ACCOUNT_DIR.into();
    }
    if !mounts.iter().any(|it| is_at(it, REAL_ACCOUNT_DIR)) {
        let sources = json!([
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]);
        let volume = json!({"name": "dogwatch-account", "projected": {"sources": sources}});
        add_volume(pod, index, volume, json!({"mountPath": REAL_ACCOUNT_DIR, "readOnly": true}))?;
    }
    add_volume(pod, index, memory(OPERATOR_ACCOUNT), json!({"mountPath": ACCOUNT_DIR}))
}

/// The operator's own would fail wherever it does not run. One that serves webhooks always runs, and
/// only it knows when it is ready for them.
fn add_probes(container: &mut Value, flags: &WrapFlags, was_wrapped: bool) -> anyhow::Result<()> {
    put(container, "ports", json!({"name": PORT_NAME, "containerPort": flags.member.admin_addr.port()}))?;
    let probe = |path, period| json!({"httpGet": {"path": path, "port": PORT_NAME}, "periodSeconds": period, "timeoutSeconds": 3});
    let is_ours = |probe: &Value| was_wrapped && probe["httpGet"]["port"] == PORT_NAME;
    if !is_ours(&container["livenessProbe"]) {
        container["livenessProbe"] = probe("/livez", 10);
    }
    let readiness = &container["readinessProbe"];
    if readiness.is_null() || !(flags.webhooks || is_ours(readiness)) {
        container["readinessProbe"] = probe("/readyz", 2);
    }
    if let Some(fields) = container.as_object_mut().filter(|_| !flags.webhooks) {
        fields.remove("startupProbe");
    }
    Ok(())
}

fn memory(name: &str) -> Value {
    json!({"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}})
}

fn add_volume(pod: &mut Value, index: usize, volume: Value, mut mount: Value) -> anyhow::Result<()> {
    mount["name"] = volume["name"].clone();
    put(&mut pod["containers"][index], "volumeMounts", mount)?;
    put(pod, "volumes", volume)
}

/// Adds `entry` to a list, in place of one with its name.
fn put(object: &mut Value, field: &str, entry: Value) -> anyhow::Result<()> {
    let entries = entries(object, field)?;
    match entries.iter_mut().find(|it| it["name"] == entry["name"]) {
        Some(earlier) => *earlier = entry,
        None => entries.push(entry),
    }
    Ok(())
}

fn entries<'a>(object: &'a mut Value, field: &str) -> anyhow::Result<&'a mut Vec<Value>> {
    if object[field].is_null() {
        object[field] = json!([]);
    }
    object[field].as_array_mut().with_context(|| format!("its `{field}` is not a list"))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
