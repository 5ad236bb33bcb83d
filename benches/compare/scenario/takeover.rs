//! Three replicas, a fault, and the time until new work is served in every namespace.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::testbed::{ControlPlane, Fault, Process, Proxy, Requests, User};
use futures::future::try_join_all;
use http::Method;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::sleep;

use super::{Effort, LEASE_SECONDS};
use crate::contender::Contender::{self, Dogwatch, Kopf, KubeRs};
use crate::contender::OPERATORS;
use crate::page::{Section, row};
use crate::plot::Bars;
use crate::samples::{Samples, figure};
use crate::stage::objects::{Name, namespace};
use crate::stage::{Stage, seconds, until};

const REPLICAS: usize = 3;
const NAMESPACES: usize = 6;
const LANES: usize = 10;
const CUT_OFF: f64 = 120.0;
const OUTAGE: Duration = Duration::from_secs(20);
/// On SIGTERM, being this much slower still counts as level.
const LEVEL: f64 = 0.25;

#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Forbidden,
    Silent,
    PodsSilent,
    OpenSilent,
    Partition,
    Killed,
    Paused,
    Unauthorized,
    Terminated,
    AllForbidden,
    ServerDown,
}

const TROUBLES: [(Trouble, &str); 11] = [
    (Trouble::Forbidden, "Watches get 403"),
    (Trouble::Silent, "All watches go silent"),
    (Trouble::PodsSilent, "The Pod watch alone goes silent"),
    (Trouble::OpenSilent, "Open watches go silent, new ones work"),
    (Trouble::Unauthorized, "Every request gets 401"),
    (Trouble::Partition, "Partition"),
    (Trouble::Killed, "SIGKILL"),
    (Trouble::Paused, "SIGSTOP"),
    (Trouble::Terminated, "SIGTERM"),
    (Trouble::AllForbidden, "All replicas lose their rights for 20 s"),
    (Trouble::ServerDown, "The API server is down for 20 s"),
];

type Trial = (Contender, (Trouble, &'static str));

pub async fn measure(effort: Effort) -> Result<Samples> {
    // Mixed, so that every contender meets the same load.
    let mut trials = Vec::new();
    for round in 0..effort.pick(10, 1) {
        let contenders = if [0, 3, 6].contains(&round) { &OPERATORS[..] } else { &[Dogwatch] };
        trials.extend(TROUBLES.iter().flat_map(|&trouble| contenders.iter().map(move |&it| (it, trouble))));
    }
    // Trials mostly wait, so several run at once, each on a control plane of its own. Starting an
    // API server takes the whole machine, so those trials run apart.
    let lanes = try_join_all((0..LANES).map(|_| Stage::new(ControlPlane::builder(), REPLICAS))).await?;
    let (heavy, light) = trials.into_iter().partition(|(_, (trouble, _))| *trouble == Trouble::ServerDown);
    let (samples, cut_off) = (RefCell::default(), effort.pick(CUT_OFF, 25.0));
    run(&lanes, light, cut_off, &samples).await?;
    run(&lanes[..LANES / 2], heavy, cut_off, &samples).await?;
    Ok(samples.into_inner())
}

async fn run(lanes: &[Stage], trials: Vec<Trial>, cut_off: f64, samples: &RefCell<Samples>) -> Result<()> {
    let trials = RefCell::new(trials.into_iter());
    let next = || trials.borrow_mut().next();
    let stagger = OUTAGE * 2 / u32::try_from(lanes.len())?;
    try_join_all(lanes.iter().zip(0..).map(async |(stage, lane)| {
        sleep(stagger * lane).await;
        while let Some((contender, (trouble, label))) = next() {
            let took = trial(stage, contender, trouble, cut_off).await;
            let took = took.with_context(|| format!("{contender}: {label}"))?;
            samples.borrow_mut().add(label, contender, took.unwrap_or(CUT_OFF));
        }
        anyhow::Ok(())
    }))
    .await
    .map(drop)
}

struct Replicas<'a> {
    stage: &'a Stage,
    contender: Contender,
    proxies: Vec<Proxy>,
    processes: Vec<Process>,
    /// The one that was told to end.
    ended: Option<usize>,
}

impl Replicas<'_> {
    fn start(&self, index: usize) -> Result<Process> {
        self.stage.spawn(self.contender.command(index, self.proxies[index].kubeconfig()))
    }

    /// The control plane's files go with it, so an error quotes them.
    fn evidence(&self, since: Timestamp) -> String {
        let writes = self.stage.writes(since).unwrap_or_default().into_iter();
        let writes =
            writes.map(|it| format!("{} {} {} {}: {}\n", it.received, it.user, it.verb, it.uri, it.code));
        writes.chain(self.processes.iter().map(Process::log)).collect()
    }

    /// Does a kubelet's job, without its back-off.
    fn restart_crashed(&mut self) -> Result<()> {
        for index in (0..REPLICAS).filter(|&index| Some(index) != self.ended) {
            if self.processes[index].exit_status().is_some() {
                self.processes[index] = self.start(index)?;
            }
        }
        Ok(())
    }

    async fn endure_outage(&mut self) -> Result<()> {
        for _ in 0..OUTAGE.as_secs() {
            sleep(Duration::from_secs(1)).await;
            self.restart_crashed()?;
        }
        Ok(())
    }

    /// Returns after the repair of a fault that all replicas share, and otherwise at once.
    async fn suffer(&mut self, trouble: Trouble, victim: usize) -> Result<()> {
        let (proxy, process) = (&self.proxies[victim], &self.processes[victim]);
        // Not kopf's watch of its peers, which stands where the others' Lease does.
        let on_watches = |fault| {
            for resource in ["notebooks", "statefulsets", "services", "pods", "events"] {
                proxy.inject(Requests::watches().resource(resource), fault);
            }
        };
        match trouble {
            Trouble::Forbidden => {
                on_watches(Fault::Forbidden);
                proxy.reset_watches();
            }
            Trouble::Silent => on_watches(Fault::Silence),
            Trouble::PodsSilent => _ = proxy.inject(Requests::watches().resource("pods"), Fault::Silence),
            Trouble::OpenSilent => on_watches(Fault::SilenceOpen),
            Trouble::Partition => _ = proxy.inject(Requests::all(), Fault::Partition),
            Trouble::Unauthorized => _ = proxy.inject(Requests::all(), Fault::Unauthorized),
            Trouble::Killed => process.kill(),
            Trouble::Paused => process.pause(),
            Trouble::Terminated => process.terminate(),
            Trouble::AllForbidden => {
                for proxy in &self.proxies {
                    proxy.inject(Requests::all(), Fault::Forbidden);
                    proxy.reset_watches();
                }
                self.endure_outage().await?;
                self.proxies.iter().for_each(Proxy::lift_all);
            }
            Trouble::ServerDown => {
                self.stage.plane.kill_api_server();
                self.endure_outage().await?;
                self.stage.plane.restart_api_server().await?;
            }
        }
        self.ended = matches!(trouble, Trouble::Killed | Trouble::Terminated).then_some(victim);
        Ok(())
    }
}

/// Seconds until each namespace has a new Notebook's StatefulSet, and an old one's changed status.
async fn trial(stage: &Stage, contender: Contender, trouble: Trouble, cut_off: f64) -> Result<Option<f64>> {
    let named = |name| (0..NAMESPACES).map(|team| Name::new(team, name)).collect::<Vec<_>>();
    let (old, new) = (named("old"), named("new"));
    stage.add_namespaces(&old).await?;
    let proxies = stage.users.iter().map(User::proxy).collect::<Result<_, _>>()?;
    let mut replicas = Replicas { stage, contender, proxies, processes: Vec::new(), ended: None };
    for index in 0..REPLICAS {
        replicas.processes.push(replicas.start(index)?);
        // kube-leader-election can give a new Lease to two at once.
        sleep(Duration::from_secs((contender != Dogwatch).into()) * 2).await;
    }
    if contender == Dogwatch {
        stage.balanced(REPLICAS).await?;
    }
    let began = Timestamp::now();
    stage.add_pods(&old).await?;
    stage.add_notebooks(&old).await?;
    stage.served(&old, began).await.with_context(|| replicas.evidence(began))?;
    let write = stage.first_writes("statefulsets", &old[..1], began)?.pop().flatten();
    let writer = write.context("no StatefulSet")?.user;
    let victim = stage.users.iter().position(|user| user.name() == writer).context("an unknown writer")?;
    // At any point between two renewals, and of a watch's window.
    sleep(Duration::from_millis(fastrand::u64(1000..5000))).await;

    replicas.suffer(trouble, victim).await?;
    let struck = Timestamp::now();
    for (old, new) in old.iter().zip(&new) {
        // A server that has just started may not serve its custom resources yet.
        until("a create", Duration::from_millis(50), async || Ok(stage.add_notebook(new).await.ok())).await?;
        stage.report_pod(old, false).await?;
    }
    let took = until("the cut-off", Duration::from_millis(500), async || {
        replicas.restart_crashed()?;
        let done =
            stage.done_at("statefulsets", &new, struck)?.zip(stage.done_at("notebooks", &old, struck)?);
        let took = done.map(|(created, reported)| seconds(struck, created.max(reported)));
        Ok((took.is_some() || seconds(struck, Timestamp::now()) > cut_off).then_some(took))
    })
    .await?;
    drop(replicas);
    clear(stage).await?;
    Ok(took)
}

async fn clear(stage: &Stage) -> Result<()> {
    let collections = [
        ("apis/kubeflow.org", "notebooks"),
        ("apis/apps", "statefulsets"),
        ("api", "services"),
        ("api", "pods"),
    ];
    for team in 0..NAMESPACES {
        for (group, plural) in collections {
            let path = format!("/{group}/v1/namespaces/{}/{plural}", namespace(team));
            stage.send(Method::DELETE, &path, &json!({})).await?;
        }
    }
    stage.forget_leaders().await
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let time = |took: f64| if took < CUT_OFF { figure(took, 1) } else { format!("over {CUT_OFF}") };
    let mut groups = Vec::new();
    for (_, label) in TROUBLES {
        let of = |contender| samples.spread(label, contender);
        groups.push((label.to_owned(), [of(Dogwatch)?, of(KubeRs)?, of(Kopf)?]));
    }
    let mut section = Section::default();
    section.table(
        &["Seconds: median, worst", "dogwatch", "kube-rs", "kopf"],
        groups.iter().map(|(label, spreads)| {
            row(
                label,
                spreads.map(|it| match it.median {
                    CUT_OFF.. => time(it.median),
                    median => format!("{}, {}", time(median), time(it.most)),
                }),
            )
        }),
    );

    let worst = groups.iter().map(|(_, [ours, ..])| ours.most).fold(0.0, f64::max);
    section.at_most("Worst of all trials", LEASE_SECONDS, worst, " s");
    // By how much our median is the lower.
    let leads = TROUBLES.iter().zip(&groups).map(|(&(trouble, label), (_, [ours, kube_rs, kopf]))| {
        (trouble, label, kube_rs.median.min(kopf.median) - ours.median)
    });
    let (terminated, others): (Vec<_>, Vec<_>) = leads
        .filter(|(trouble, ..)| !matches!(trouble, Trouble::AllForbidden | Trouble::ServerDown))
        .partition(|(trouble, ..)| *trouble == Trouble::Terminated);
    let lost: Vec<_> = others.iter().filter(|(.., lead)| *lead <= 0.0).map(|(_, label, _)| *label).collect();
    let ahead = format!("{} of {}", others.len() - lost.len(), others.len());
    let measured = if lost.is_empty() { ahead } else { format!("{ahead}; not: {}", lost.join("; ")) };
    section.target(
        "Faults to one replica with a median ahead of both peers'",
        "all",
        measured,
        lost.is_empty(),
    );
    for (.., lead) in terminated {
        let measured = format!("{:.1} s {}", lead.abs(), if lead < 0.0 { "behind" } else { "ahead" });
        section.target("SIGTERM, beside the faster peer", "level", measured, lead > -LEVEL);
    }

    let bars = Bars {
        title: "Seconds until new work is served: median, and best to worst",
        series: OPERATORS.map(Contender::name),
        groups,
        longest: 2.0 * LEASE_SECONDS,
        label: &time,
        mark: Some(LEASE_SECONDS),
    };
    section.plot("takeover", "The table above as bars", bars.to_svg()?);
    Ok(section)
}
