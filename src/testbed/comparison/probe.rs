//! A container's probes, as a kubelet runs them. This shares no code with the probes of `wrap`, which it judges.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};

use crate::testbed::error::{Error, Result};

enum Check {
    /// The container has no such probe.
    Pass,
    Get(String),
    Connect(SocketAddr),
    Run(Vec<String>),
}

pub(super) struct Prober {
    check: Check,
    ticks: Interval,
    timeout: Duration,
    /// How many results in a row make a verdict: failures, then successes.
    thresholds: [u32; 2],
    verdict: Option<bool>,
}

impl Prober {
    pub(super) fn new(
        probe: &Option<Probe>,
        container: &Container,
        ip: Ipv4Addr,
        verdict: Option<bool>,
    ) -> Result<Self> {
        let addr = |port| Result::Ok(SocketAddr::from((ip, port_number(container, port)?)));
        let check = match probe {
            None => Check::Pass,
            Some(Probe { http_get: Some(get), .. }) => {
                let (scheme, path) =
                    (get.scheme.as_deref().unwrap_or("http"), get.path.as_deref().unwrap_or("/"));
                Check::Get(format!("{scheme}://{}/{}", addr(&get.port)?, path.trim_start_matches('/')))
            }
            Some(Probe { tcp_socket: Some(socket), .. }) => Check::Connect(addr(&socket.port)?),
            Some(Probe { exec: Some(exec), .. }) => Check::Run(exec.command.clone().unwrap_or_default()),
            Some(_) => return Err(Error::new("the testbed runs only httpGet, tcpSocket and exec probes")),
        };
        let probe = probe.clone().unwrap_or_default();
        let number =
            |field: Option<i32>, default| field.filter(|it| *it > 0).map_or(default, i32::unsigned_abs);
        let seconds = |field, default| Duration::from_secs(number(field, default).into());
        let first = Instant::now() + seconds(probe.initial_delay_seconds, 0);
        let mut ticks = interval_at(first, seconds(probe.period_seconds, 10));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let thresholds = [number(probe.failure_threshold, 3), number(probe.success_threshold, 1)];
        Ok(Self { check, ticks, timeout: seconds(probe.timeout_seconds, 1), thresholds, verdict })
    }

    /// Probes until the verdict changes, and returns the new one.
    pub(super) async fn next_verdict(&mut self) -> bool {
        let (mut last, mut in_a_row) = (false, 0);
        loop {
            self.ticks.tick().await;
            let passes = timeout(self.timeout, self.passes()).await.unwrap_or(false);
            (last, in_a_row) = (passes, if passes == last { in_a_row + 1 } else { 1 });
            if in_a_row >= self.thresholds[usize::from(passes)]
                && self.verdict.replace(passes) != Some(passes)
            {
                return passes;
            }
        }
    }

    async fn passes(&self) -> bool {
        match &self.check {
            Check::Pass => true,
            Check::Get(url) => get(url).await.is_some_and(|code| code < 400),
            Check::Connect(addr) => TcpStream::connect(addr).await.is_ok(),
            Check::Run(words) => {
                let mut command = Command::new("env");
                command.args(words).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
                command.status().await.is_ok_and(|status| status.success())
            }
        }
    }
}

/// The status of the answer, on a new connection. Like a kubelet, this trusts any certificate.
pub(super) async fn get(url: &str) -> Option<u16> {
    static CLIENT: LazyLock<Option<reqwest::Client>> = LazyLock::new(|| {
        let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        builder.pool_max_idle_per_host(0).danger_accept_invalid_certs(true).build().ok()
    });
    Some(CLIENT.as_ref()?.get(url).send().await.ok()?.status().as_u16())
}

pub(super) fn named_port(container: &Container, name: &str) -> Option<u16> {
    let port = container.ports.iter().flatten().find(|it| it.name.as_deref() == Some(name))?;
    port.container_port.try_into().ok()
}

pub(super) fn port_number(container: &Container, port: &IntOrString) -> Result<u16> {
    let number = match port {
        IntOrString::Int(number) => u16::try_from(*number).ok(),
        IntOrString::String(name) => named_port(container, name),
    };
    number.ok_or_else(|| Error::new(format!("the container has no port {port:?}")))
}
