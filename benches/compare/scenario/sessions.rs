//! What `scale` leaves out: Events, JupyterServers and culling, at a usual size and at ten times that.
//! Events and JupyterServers are all in one namespace, where a cost that grows with it would show.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::testbed::{ControlPlane, Process, Requests};
use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Effort;
use crate::contender::usage;
use crate::page::{Section, row};
use crate::samples::{Samples, figure};
use crate::stage::objects::{Name, population};
use crate::stage::{Stage, for_all, until};

const SERVERS: &str = "/apis/amalthea.dev/v1alpha1/namespaces/team-0/jupyterservers";
const POLL: Duration = Duration::from_secs(1);
const CHECK_PERIOD: Duration = Duration::from_secs(10);

const RELAYING: &str = "Events: CPU to relay them, s";
const WITH_EVENTS: &str = "Events: peak memory, MiB";
const BUILDING: &str = "JupyterServers: CPU to build them and see them run, s";
const WITH_SERVERS: &str = "JupyterServers: peak memory, MiB";
const CHECKING: &str = "Notebooks with culling: CPU to check each once, s";
const WITH_CULLING: &str = "Notebooks with culling: peak memory, MiB";
const WITH_PATCHES: &str = "JupyterServers with 1 MB of patches each: memory that they add, MiB";
const ROWS: [(&str, usize); 7] = [
    (RELAYING, 2),
    (WITH_EVENTS, 0),
    (BUILDING, 2),
    (WITH_SERVERS, 0),
    (CHECKING, 2),
    (WITH_CULLING, 0),
    (WITH_PATCHES, 0),
];

pub async fn measure(effort: Effort) -> Result<Samples> {
    let mut samples = Samples::default();
    for times in [1, 10] {
        events(times * effort.pick(1000, 100), &mut samples).await?;
        servers(times * effort.pick(100, 5), &mut samples).await?;
        culling(times * effort.pick(200, 20), &mut samples).await?;
        patches(times, &mut samples).await?;
    }
    Ok(samples)
}

async fn stage(names: &[Name]) -> Result<Stage> {
    let stage = Stage::new(ControlPlane::builder().memory_gib(4), 1).await?;
    stage.add_namespaces(names).await.map(|()| stage)
}

/// One replica that serves every shard, and has nothing left to do.
async fn replica(stage: &Stage, flags: &[&str]) -> Result<Process> {
    let mut command = std::process::Command::new(crate::contender::dogwatch_program());
    command.args(["run", "--admin-addr=127.0.0.1:0", "--identity=replica-0"]).args(flags);
    command.env("KUBECONFIG", stage.users[0].kubeconfig());
    let replica = stage.spawn(command)?;
    stage.balanced(1).await?;
    usage(&replica).quiet().await.map(|()| replica)
}

/// Waits until the replica has created `count` of `resource` in the first namespace.
async fn created(stage: &Stage, resource: &str, count: usize) -> Result<()> {
    until(&format!("{count} {resource}"), POLL, async || {
        let writes = stage.plane.audit(Requests::verb("create").resource(resource).namespace("team-0"))?;
        let own =
            writes.iter().filter(|it| it.user != "admin" && it.succeeded() && !it.uri.contains("dryRun"));
        Ok((own.count() >= count).then_some(()))
    })
    .await
}

/// Ten Events for each Notebook, as a pod's start makes.
async fn events(size: usize, samples: &mut Samples) -> Result<()> {
    let names: Vec<_> = (0..size / 10).map(|number| Name::new(0, format!("notebook-{number}"))).collect();
    let (stage, started) = (stage(&names).await?, Timestamp::now());
    let replica = replica(&stage, &["--kinds=notebook"]).await?;
    stage.add_notebooks(&names).await?;
    stage.served(&names, started).await?;
    usage(&replica).quiet().await?;

    let before = usage(&replica).cpu_seconds()?;
    let subjects: Vec<_> = names.iter().cycle().take(size).enumerate().collect();
    for_all(&subjects, async |(number, name)| {
        let mut about = stage.statefulset(name).await?;
        about["namespace"] = json!(name.namespace);
        let event = json!({
            "metadata": {"name": format!("event-{number}")},
            "involvedObject": about,
            "type": "Normal",
            "reason": "Pulled",
            "message": "Successfully pulled the image in 1.2s (1.2s including waiting)",
        });
        stage.send(Method::POST, "/api/v1/namespaces/team-0/events", &event).await.map(drop)
    })
    .await?;
    created(&stage, "events", size).await?;
    samples.add(RELAYING, size, usage(&replica).cpu_seconds()? - before);
    samples.add(WITH_EVENTS, size, usage(&replica).peak_mib()?);
    Ok(())
}

fn server(name: &str, patches: Value) -> Value {
    let spec = json!({
        "routing": {"host": "example.com", "path": format!("/{name}")},
        "storage": {"pvc": {"enabled": true}},
        "patches": [{"type": "application/merge-patch+json", "patch": patches}],
    });
    json!({"apiVersion": "amalthea.dev/v1alpha1", "kind": "JupyterServer", "metadata": {"name": name}, "spec": spec})
}

async fn servers(size: usize, samples: &mut Samples) -> Result<()> {
    let names: Vec<_> = (0..size).map(|number| Name::new(0, format!("server-{number}"))).collect();
    let stage = stage(&names).await?;
    let replica = replica(&stage, &["--kinds=jupyterserver"]).await?;
    let before = usage(&replica).cpu_seconds()?;
    let create = async |name: &Name| stage.send(Method::POST, SERVERS, &server(&name.name, json!({}))).await;
    for_all(&names, async |name| create(name).await.map(drop)).await?;
    created(&stage, "statefulsets", size).await?;
    for_all(&names, async |name| {
        let made = stage.send(Method::GET, &format!("{SERVERS}/{}", name.name), &Value::Null).await?;
        let mut pod = crate::stage::objects::pod(name);
        pod["metadata"]["labels"] = json!({
            "amalthea.dev/main-pod": "true",
            "amalthea.dev/parent-name": name.name,
            "amalthea.dev/parent-uid": serde_json::from_str::<Value>(&made)?["metadata"]["uid"],
        });
        stage.add_pod(name, pod).await
    })
    .await?;
    until("the sessions to run", POLL, async || {
        let all = stage.send(Method::GET, SERVERS, &Value::Null).await?;
        Ok((all.matches(r#""containerStates""#).count() >= size && !all.contains(r#""state":"starting""#))
            .then_some(()))
    })
    .await?;
    samples.add(BUILDING, size, usage(&replica).cpu_seconds()? - before);
    samples.add(WITH_SERVERS, size, usage(&replica).peak_mib()?);
    Ok(())
}

/// Idle servers that answer all three probes, and are far from their limit.
async fn culling(size: usize, samples: &mut Samples) -> Result<()> {
    let (probes, last_activity) = (Arc::new(AtomicUsize::new(0)), Timestamp::now());
    let counted = Arc::clone(&probes);
    let answer = async move |uri: http::Uri| match uri.path().rsplit('/').next() {
        Some("kernels") => json!([{"execution_state": "idle", "last_activity": last_activity}]).to_string(),
        Some("status") => {
            counted.fetch_add(1, Ordering::Relaxed);
            json!({"last_activity": last_activity}).to_string()
        }
        _ => "[]".into(),
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let via = format!("--probe-via=http://{}", listener.local_addr()?);
    let jupyter = tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());

    let names = population(0..size);
    let (stage, started) = (stage(&names).await?, Timestamp::now());
    let period = format!("--idleness-check-period={}s", CHECK_PERIOD.as_secs());
    let replica = replica(&stage, &["--kinds=notebook", "--enable-culling", &period, &via]).await?;
    stage.add_notebooks(&names).await?;
    stage.served(&names, started).await?;
    stage.add_pods(&names).await?;
    // The first check of each writes its clock.
    tokio::time::sleep(CHECK_PERIOD * 3 / 2).await;

    let (before, checked) = (usage(&replica).cpu_seconds()?, probes.load(Ordering::Relaxed));
    tokio::time::sleep(CHECK_PERIOD).await;
    let checks = probes.load(Ordering::Relaxed) - checked;
    anyhow::ensure!(checks >= size / 2, "only {checks} of {size} Notebooks were checked");
    samples.add(CHECKING, size, (usage(&replica).cpu_seconds()? - before) * size as f64 / checks as f64);
    samples.add(WITH_CULLING, size, usage(&replica).peak_mib()?);
    jupyter.abort();
    Ok(())
}

/// The shape that takes the most memory as a tree.
async fn patches(size: usize, samples: &mut Samples) -> Result<()> {
    let stage = stage(&[Name::new(0, "")]).await?;
    let replica = replica(&stage, &["--kinds=jupyterserver"]).await?;
    let before = usage(&replica).peak_mib()?;
    let junk = json!({"configmap": {"junk": vec![json!({"a": 1}); 120_000]}});
    for number in 0..size {
        stage.send(Method::POST, SERVERS, &server(&format!("large-{number}"), junk.clone())).await?;
        let has_status = async || {
            let writes = stage.plane.audit(Requests::verb("patch").name(format!("large-{number}")))?;
            Ok(writes.iter().any(|write| write.succeeded()).then_some(()))
        };
        until("a status", POLL / 4, has_status).await?;
    }
    usage(&replica).quiet().await?;
    samples.add(WITH_PATCHES, size, usage(&replica).peak_mib()? - before);
    Ok(())
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let ends = |what| {
        let sizes = samples.sizes(what);
        sizes.first().copied().zip(sizes.last().copied()).with_context(|| format!("no sample of {what}"))
    };
    let (mut section, mut rows) = (Section::default(), Vec::new());
    for (what, decimals) in ROWS {
        let sizes: [usize; 2] = ends(what)?.into();
        rows.push(row(
            what,
            sizes.into_iter().flat_map(|size| [figure(size as f64, 0), samples.cell(what, size, decimals)]),
        ));
    }
    section.table(&["One replica, one run", "Usual count", "Measured", "Ten times", "Measured"], rows);
    for (what, title) in [(RELAYING, "Events"), (BUILDING, "JupyterServers"), (CHECKING, "idleness checks")] {
        let (small, large) = ends(what)?;
        let growth = samples.median(what, large)? / samples.median(what, small)?;
        section.at_most(&format!("CPU for ten times the {title}"), 11.0, growth, "×");
    }
    let count = ends(WITH_PATCHES)?.1;
    let each = samples.median(WITH_PATCHES, count)? / count as f64;
    section.at_most("Memory for each MB of patches", 5.0, each, " MiB");
    Ok(section)
}
