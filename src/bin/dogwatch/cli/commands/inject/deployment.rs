//! Putting one Deployment under `wrap`. Doing it again changes nothing.

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::accounts::{self, OPERATOR_ACCOUNT};
use super::fields::{add_volume, items, map_at, memory, name_of, put};
use super::launch::{self, BIN_DIR, BIN_VOLUME, INIT_CONTAINER, Launch, PORT_NAME, PROGRAM, STATE_DIR};
use super::related::Related;
use super::report::Report;
use super::{probes, scheduling, traffic};
use crate::cli::output::list;

pub const COPY_COMMAND: &str = "copy-to";
const DEFAULT_IMAGE: &str = concat!("localhost/dogwatch:", env!("CARGO_PKG_VERSION"));

const STATE_VOLUME: &str = "dogwatch-state";

#[derive(Debug, Default, PartialEq, clap::Args)]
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

impl Choices {
    /// Two Deployments seldom run the same program, and the wrong one would go unnoticed until a pod starts.
    pub fn check_command(&self, deployments: &[Value]) -> anyhow::Result<()> {
        let mut lacking = deployments.iter().filter(|deployment| {
            let template = &deployment["spec"]["template"];
            choose_container(template, self.container.as_deref())
                .is_ok_and(|index| items(&template["spec"]["containers"][index]["command"]).is_empty())
        });
        if let (Some(_), Some(one), Some(other)) = (&self.command, lacking.next(), lacking.next()) {
            bail!(
                "--command would reach both {} and {}; pipe the input through `inject` once for each, with --deployment",
                name_of(one),
                name_of(other)
            );
        }
        Ok(())
    }
}

pub fn is_wrapped(deployment: &Value) -> bool {
    items(&deployment["spec"]["template"]["spec"]["containers"]).iter().any(runs_wrap)
}

fn runs_wrap(container: &Value) -> bool {
    container["command"][0] == PROGRAM
}

/// Returns the name of its ring.
pub fn wrap(
    deployment: &mut Value,
    choices: &Choices,
    related: &Related,
    report: &mut Report,
) -> anyhow::Result<String> {
    let name = deployment["metadata"]["name"].as_str().context("it has no name")?;
    let was_wrapped = is_wrapped(deployment);
    let services: Vec<_> = related.services(deployment).cloned().collect();
    let index = choose_container(&deployment["spec"]["template"], choices.container.as_deref())?;
    let container = &deployment["spec"]["template"]["spec"]["containers"][index];
    let command: Option<Vec<String>> = serde_json::from_value(container["command"].clone())
        .ok()
        .context("its `command` is not a list of strings")?;
    let command = command.unwrap_or_default();
    let (earlier, own) = launch::take_apart(&command);
    let mut launch = launch(name, container, earlier, own, choices)?;
    let has_partial_webhooks = traffic::serve_webhooks(deployment, container, related, &mut launch, report);
    let mut service_ports = traffic::service_ports(deployment, container, related, report);
    service_ports.remove(&launch.flags.member.admin_addr.port());
    launch
        .dropped(earlier)
        .for_each(|flag| report.warn(format!("it had {flag}, which the new flags leave out")));
    if choices.command.is_some() && !own.is_empty() && !was_wrapped {
        report.warn("it has a `command` of its own, so --command is not used");
    }
    if launch.command() != command {
        let mode = if launch.flags.webhooks { " with --webhooks" } else { "" };
        report.changed(format!(
            "it runs under `dogwatch wrap`{mode}, in the ring {}",
            launch.flags.member.ring
        ));
    }
    let replicas = &deployment["spec"]["replicas"];
    ensure!(replicas.is_null() || replicas.is_u64(), "its `replicas` is not a whole number");
    // One replica that is rolled out with no surge never runs beside another, and may hold a lock outside Kubernetes.
    let surge = &deployment["spec"]["strategy"]["rollingUpdate"]["maxSurge"];
    let was_single = replicas.as_u64().is_none_or(|count| count == 1);
    let runs_alone = (surge == 0 || surge == "0%") && was_single;
    let may_be_scaled =
        traffic::shows_election(container, &launch) || deployment["spec"]["strategy"]["type"] == "Recreate";
    set_replicas(&mut deployment["spec"], choices.replicas, was_wrapped, has_partial_webhooks, report);

    let has_spare = deployment["spec"]["replicas"].as_u64().is_some_and(|count| count > 1);
    // A Deployment's controller scales its old ReplicaSet first, and only then begins the rollout.
    if has_spare && was_single && !was_wrapped && !may_be_scaled {
        report.warn(
            "if it runs bare now and holds no leader election, apply it with `--replicas 1` first: Kubernetes \
             would start the added replicas from the old template, and they would all work at once",
        );
    }
    let template = &mut deployment["spec"]["template"];
    let ring = launch.flags.member.ring.clone();
    map_at(template, &["metadata", "labels"])?[scheduling::RING_LABEL] = ring.as_str().into();
    // Before the init container copies the operator's resources.
    scheduling::add_memory(template, index, report)?;
    scheduling::allow_eviction(template, &[BIN_VOLUME, OPERATOR_ACCOUNT, STATE_VOLUME], report)?;
    let pod = &mut template["spec"];
    scheduling::spread(pod, &ring, report)?;
    scheduling::leave_lost_nodes(pod, report)?;
    if has_spare {
        scheduling::warn_of_obstacles(pod, report);
    }
    let port = launch.flags.member.admin_addr.port();
    let mut ports = items(&pod["containers"]).iter().flat_map(|it| items(&it["ports"]));
    ensure!(
        !ports.any(|it| it["containerPort"] == port && it["name"] != PORT_NAME),
        "its pod uses port {port} already; choose another for dogwatch with `-- --admin-addr=:PORT`"
    );
    add_program(pod, index, choices.image.as_deref(), report)?;
    accounts::add(pod, index)?;
    accounts::warn_of_a_kubeconfig(&pod["containers"][index], &launch.flags, report);
    add_volume(pod, index, memory(STATE_VOLUME), json!({"mountPath": STATE_DIR}))?;
    accounts::give_wrap_the_service_name(pod, index, &services, report)?;
    pass_grace_period(pod, index, report)?;
    let container = &mut pod["containers"][index];
    container["command"] = launch.command().into();
    for (variable, field) in [
        ("DOGWATCH_IDENTITY", "metadata.name"),
        ("DOGWATCH_NODE", "spec.nodeName"),
        ("DOGWATCH_POD_UID", "metadata.uid"),
        ("DOGWATCH_POD_IPS", "status.podIPs"),
        ("DOGWATCH_REVISION", "metadata.labels['pod-template-hash']"),
    ] {
        put(container, "env", json!({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": field}}}))?;
    }
    if runs_alone && !was_wrapped && !launch.flags.webhooks {
        put(container, "env", json!({"name": "DOGWATCH_COLD_STANDBYS", "value": "true"}))?;
        report.changed("its standbys are always cold, since its rollouts have no surge");
    }
    put(container, "ports", json!({"name": PORT_NAME, "containerPort": port}))?;
    traffic::relay(container, &service_ports, report)?;
    probes::move_to_wrap(container, launch.flags.webhooks || !service_ports.is_empty(), report)?;
    accounts::point_vault_at_the_real_token(template, index, report)?;
    Ok(ring)
}

fn set_replicas(
    spec: &mut Value,
    chosen: Option<u16>,
    was_wrapped: bool,
    has_partial_webhooks: bool,
    report: &mut Report,
) {
    let is_single = !was_wrapped && (spec["replicas"].is_null() || spec["replicas"] == 1);
    match chosen.or(is_single.then_some(3)).filter(|count| spec["replicas"] != *count) {
        Some(_) if chosen.is_none() && has_partial_webhooks => {
            report.warn("it keeps one replica for the sake of its webhooks, so no other can take over");
        }
        Some(count) => {
            spec["replicas"] = count.into();
            report.changed(format!("its replicas, to {count}"));
        }
        None => {}
    }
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

fn launch(
    deployment: &str,
    container: &Value,
    earlier: &[String],
    own: &[String],
    choices: &Choices,
) -> anyhow::Result<Launch> {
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
    let arguments = items(&container["args"]).iter().filter_map(Value::as_str).map(str::to_owned);
    Launch::new(deployment, earlier, &choices.flags, operator, arguments.collect())
}

fn add_program(
    pod: &mut Value,
    index: usize,
    image: Option<&str>,
    report: &mut Report,
) -> anyhow::Result<()> {
    let volume = json!({"name": BIN_VOLUME, "emptyDir": {}});
    add_volume(pod, index, volume, json!({"mountPath": BIN_DIR, "readOnly": true}))?;
    let earlier = items(&pod["initContainers"]).iter().find(|it| it["name"] == INIT_CONTAINER);
    let earlier = earlier.and_then(|it| it["image"].as_str());
    let image = image.map(str::trim).or(earlier).unwrap_or(DEFAULT_IMAGE);
    if earlier != Some(image) {
        report.changed(format!("the init container {INIT_CONTAINER} copies dogwatch from {image}"));
    }
    if image == DEFAULT_IMAGE {
        report.warn(format!("{image} must be on each node already; name another with --image"));
    }
    let mut installer = json!({
        "name": INIT_CONTAINER,
        "image": image,
        "args": [COPY_COMMAND, PROGRAM],
        "volumeMounts": [{"name": BIN_VOLUME, "mountPath": BIN_DIR}],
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

/// The pod's grace period starts before its `preStop` hook, and `wrap` gets SIGTERM only after the hook. The
/// rest goes into a variable, so that each pass can renew it while a `--grace-period` of the user's still wins.
fn pass_grace_period(pod: &mut Value, index: usize, report: &mut Report) -> anyhow::Result<()> {
    let period = pod["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
    let container = &mut pod["containers"][index];
    let hook = &container["lifecycle"]["preStop"];
    let sleep = hook["sleep"]["seconds"].as_u64();
    if sleep.is_none() && !hook.is_null() {
        report.warn("its preStop hook takes an unknown part of the grace period; give the rest as `-- --grace-period`");
    }
    let rest = format!("{}s", period.saturating_sub(sleep.unwrap_or(0)));
    let variable = json!({"name": "DOGWATCH_GRACE_PERIOD", "value": rest});
    if !items(&container["env"]).contains(&variable) {
        report.changed(format!("`wrap` is told that the pod has {rest} to end"));
    }
    put(container, "env", variable)
}
