//! The kubelet's part: one container as a local process, with its account, probes, restarts and grace period.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::probe::{self, Prober};
use crate::testbed::error::{Context, Error, Result};
use crate::testbed::wait::POLL;
use crate::testbed::{ControlPlane, Replica, Rights};

/// Where clients look for the pod's account, below `/var/run`.
const ACCOUNT: &str = "secrets/kubernetes.io/serviceaccount";

/// Goes in front of the operator's command, on both sides. `$TESTBED_FIRST` makes a version broken or slow.
pub(super) const PROLOGUE: [&str; 2] = ["sh", "/var/run/prologue"];
const PROLOGUE_TEXT: &str = r#"echo $$ >/var/run/operator.pid; eval "$TESTBED_FIRST"; exec "$@""#;

/// The container gets a `/var/run` of its own, and containerd's soft limit on open files.
const ENTER: &str = r#"mount --bind "$0" /var/run && ulimit -Sn 1024 && exec "$@""#;

/// A kubelet looks at its containers once a second.
const RELIST: Duration = Duration::from_secs(1);

/// One version of a Deployment's pods.
#[derive(Clone)]
pub(super) struct Template {
    pub(super) spec: PodSpec,
    pub(super) namespace: String,
    pub(super) labels: BTreeMap<String, String>,
    /// A shell command that runs before the operator.
    pub(super) first: &'static str,
    /// Beside those of the container.
    pub(super) variables: Vec<(String, String)>,
}

pub(super) struct Pod {
    pub(super) name: String,
    pub(super) ip: Ipv4Addr,
    pub(super) revision: usize,
    pub(super) container: Container,
    /// The container's `/var/run`.
    dir: PathBuf,
    pub(super) replica: Mutex<Replica>,
    pub(super) ready_since: Mutex<Option<Instant>>,
    pub(super) deleted: CancellationToken,
    grace_period: Duration,
    earlier_output: Mutex<String>,
}

impl Pod {
    pub(super) async fn start(plane: &ControlPlane, template: &Template, revision: usize) -> Result<Self> {
        let [container] = &*template.spec.containers else {
            return Err(Error::new("the operator's pod must have exactly one container"));
        };
        let name = format!("v{revision}-{:08x}", fastrand::u32(..));
        let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        let user = plane.user(&name).await?;
        user.grant(Rights::all()).await?;
        let proxy = user.proxy_builder().listen((ip, 0).into()).start()?;
        let dir = plane.dir().join(&name);
        mount_volumes(&dir, template, container, &proxy.config()).cannot("make a pod's volumes")?;

        let api = proxy.addr();
        let mut env = BTreeMap::from([
            ("KUBERNETES_SERVICE_HOST".to_owned(), api.ip().to_string()),
            ("KUBERNETES_SERVICE_PORT".to_owned(), api.port().to_string()),
            ("HOSTNAME".to_owned(), name.clone()),
            ("HOME".to_owned(), dir.display().to_string()),
            ("PATH".to_owned(), std::env::var("PATH").unwrap_or_default()),
            ("TESTBED_FIRST".to_owned(), template.first.to_owned()),
        ]);
        env.extend(template.variables.clone());
        // All pods share this machine's network, so `wrap` cannot listen on every address.
        if let Some(port) = probe::named_port(container, "dogwatch") {
            env.insert("DOGWATCH_ADMIN_ADDR".into(), SocketAddr::from((ip, port)).to_string());
            // Nor can it answer as `kubernetes.default.svc`, without which it would keep the token from kopf.
            env.insert("DOGWATCH_ACCOUNT_TOKEN".into(), "true".into());
        }
        let field = |path: &str| match path {
            "metadata.name" | "metadata.uid" | "spec.nodeName" => Some(name.clone()),
            "metadata.namespace" => Some(template.namespace.clone()),
            "metadata.labels['pod-template-hash']" => Some(format!("v{revision}")),
            "status.podIP" | "status.podIPs" => Some(ip.to_string()),
            _ => template.labels.get(path.strip_prefix("metadata.labels['")?.strip_suffix("']")?).cloned(),
        };
        for EnvVar { name, value, value_from } in container.env.iter().flatten() {
            let value = match value_from {
                None => Some(expand(value.as_deref().unwrap_or_default(), &env)),
                Some(source) => source.field_ref.as_ref().and_then(|it| field(&it.field_path)),
            };
            let unknown = || Error::new(format!("the testbed cannot fill in the variable {name}"));
            env.insert(name.clone(), value.ok_or_else(unknown)?);
        }
        let words = container.command.iter().chain(&container.args).flatten();
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", ENTER]).arg(&dir);
        command.args(words.map(|word| expand(word, &env))).env_clear().envs(&env);

        let grace_seconds = template.spec.termination_grace_period_seconds.unwrap_or(30);
        Ok(Self {
            replica: Mutex::new(plane.replica_behind(proxy, &name, command)?),
            container: container.clone(),
            grace_period: Duration::from_secs(grace_seconds.unsigned_abs()),
            ready_since: Mutex::default(),
            deleted: CancellationToken::new(),
            earlier_output: Mutex::default(),
            name,
            ip,
            revision,
            dir,
        })
    }

    /// Restarts the container whenever it ends or fails a probe, until the pod is deleted and has ended.
    pub(super) async fn supervise(&self) -> Result<()> {
        let restarts = async {
            let mut backoff = Duration::ZERO;
            loop {
                tokio::select! {
                    () = self.exit() => {}
                    probed = self.probe() => {
                        probed?;
                        self.stop().await;
                    }
                }
                self.set_ready(false);
                sleep(RELIST + backoff).await;
                backoff = (backoff * 2).clamp(Duration::from_secs(10), Duration::from_secs(300));
                let mut replica = self.replica.lock();
                self.earlier_output.lock().push_str(&replica.process.log());
                replica.respawn()?;
            }
        };
        self.deleted.run_until_cancelled(restarts).await.unwrap_or(Ok(()))?;
        self.set_ready(false);
        self.stop().await;
        Ok(())
    }

    /// Keeps the pod's readiness up to date. Returns when the startup or the liveness probe has failed.
    async fn probe(&self) -> Result<()> {
        let Container { startup_probe, liveness_probe, readiness_probe, .. } = &self.container;
        let prober = |probe, passes| Prober::new(probe, &self.container, self.ip, passes);
        let (mut liveness, mut readiness) =
            (prober(liveness_probe, Some(true))?, prober(readiness_probe, None)?);
        let mut startup = prober(startup_probe, None)?;
        sleep(RELIST).await;
        if !startup.next_verdict().await {
            return Ok(());
        }
        let report_readiness = async {
            loop {
                self.set_ready(readiness.next_verdict().await);
            }
        };
        tokio::select! {
            _failed = liveness.next_verdict() => Ok(()),
            never = report_readiness => never,
        }
    }

    fn set_ready(&self, is_ready: bool) {
        *self.ready_since.lock() = is_ready.then(Instant::now);
    }

    async fn exit(&self) {
        while self.replica.lock().process.exit_status().is_none() {
            sleep(POLL).await;
        }
    }

    async fn stop(&self) {
        let hook = self.container.lifecycle.as_ref().and_then(|it| it.pre_stop.as_ref()?.sleep.as_ref());
        let graceful = async {
            sleep(Duration::from_secs(hook.map_or(0, |it| it.seconds.unsigned_abs()))).await;
            self.replica.lock().process.terminate();
            self.exit().await;
        };
        let _ = timeout(self.grace_period, graceful).await;
        self.replica.lock().process.kill();
    }

    /// What all its containers have printed.
    pub(super) fn output(&self) -> String {
        let replica = self.replica.lock();
        self.earlier_output.lock().clone() + &replica.process.log()
    }

    /// A file of the account, as the operator finds it. A link leads into the container's `/var/run`, not ours.
    pub(super) fn account_file(&self, name: &str) -> PathBuf {
        let path = self.dir.join(ACCOUNT).join(name);
        let target = fs::read_link(&path).unwrap_or_default();
        target.strip_prefix("/var/run").map_or(path, |inside| self.dir.join(inside))
    }

    /// The operator's own process, which under `wrap` is not the container's first.
    pub(super) fn operator_pid(&self) -> Result<Pid> {
        let action = "find the operator's process";
        let number = fs::read_to_string(self.dir.join("operator.pid")).cannot(action)?;
        Pid::from_raw(number.trim().parse().cannot(action)?)
            .ok_or_else(|| Error::new(format!("cannot {action}")))
    }

    pub(super) fn signal_operator(&self, signal: Signal) -> Result<()> {
        kill_process(self.operator_pid()?, signal).cannot("signal the operator")
    }
}

/// Makes a directory for each mount below `/var/run`, and puts the account where the pod's spec asks for it.
fn mount_volumes(
    dir: &Path,
    template: &Template,
    container: &Container,
    api: &kube::Config,
) -> io::Result<()> {
    let projects_token = |name: &str| {
        let volumes = template.spec.volumes.iter().flatten().filter(|it| it.name == name);
        let mut sources = volumes.filter_map(|it| it.projected.as_ref()?.sources.as_ref()).flatten();
        sources.any(|it| it.service_account_token.is_some())
    };
    let mut mounts = BTreeMap::from([(ACCOUNT, true)]);
    for mount in container.volume_mounts.iter().flatten() {
        mounts.extend(mount.mount_path.strip_prefix("/var/run/").map(|it| (it, projects_token(&mount.name))));
    }
    for (path, is_account) in mounts {
        let volume = dir.join(path);
        fs::create_dir_all(&volume)?;
        if is_account {
            fs::copy(api.auth_info.token_file.as_deref().unwrap_or_default(), volume.join("token"))?;
            fs::write(
                volume.join("ca.crt"),
                api.root_cert.iter().flatten().map(|it| pem(it)).collect::<String>(),
            )?;
            fs::write(volume.join("namespace"), &template.namespace)?;
        }
    }
    fs::write(dir.join("prologue"), PROLOGUE_TEXT)
}

fn pem(certificate: &[u8]) -> String {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// Replaces `$(NAME)` and `$$` as a kubelet does.
fn expand(text: &str, env: &BTreeMap<String, String>) -> String {
    let fill = |part: &str| {
        env.iter().fold(part.to_owned(), |text, (name, value)| text.replace(&format!("$({name})"), value))
    };
    text.split("$$").map(fill).collect::<Vec<_>>().join("$")
}
