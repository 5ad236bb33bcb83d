//! The startup, liveness and readiness probes that the operator's container had. Pure.

use std::str::FromStr;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use k8s_openapi::api::core::v1::{HTTPGetAction, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use reqwest::Url;

use crate::protocol::secs;

/// The probes of the operator's container.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the fields are a container's")]
pub struct Probes {
    pub startup: Option<ContainerProbe>,
    pub liveness: Option<ContainerProbe>,
    pub readiness: Option<ContainerProbe>,
}

/// A probe, parsed from the JSON of Kubernetes' own. Its port must be a number.
#[derive(Clone, Debug)]
pub struct ContainerProbe {
    pub(super) action: Action,
    pub(super) initial_delay: Duration,
    pub(super) period: Duration,
    pub(super) timeout: Duration,
    pub(super) successes: u32,
    pub(super) failures: u32,
}

impl FromStr for ContainerProbe {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let probe: Probe =
            serde_json::from_str(text).map_err(|error| format!("not a probe in JSON: {error}"))?;
        // Kubernetes takes a zero for "not set".
        let or = |set: Option<i32>, usual| {
            set.and_then(|it| u32::try_from(it).ok()).filter(|&it| it > 0).unwrap_or(usual)
        };
        Ok(Self {
            initial_delay: secs(or(probe.initial_delay_seconds, 0).into()),
            period: secs(or(probe.period_seconds, 10).into()),
            timeout: secs(or(probe.timeout_seconds, 1).into()),
            successes: or(probe.success_threshold, 1),
            failures: or(probe.failure_threshold, 3),
            action: Action::of(probe)?,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    Http { host: Option<String>, port: u16, url: Url, headers: HeaderMap },
    Tcp { host: Option<String>, port: u16 },
    Grpc { port: u16, service: String },
    Exec { program: String, arguments: Vec<String> },
}

fn number(port: &IntOrString) -> Result<u16, String> {
    let number = match port {
        IntOrString::Int(number) => u16::try_from(*number).ok(),
        IntOrString::String(text) => text.parse().ok(),
    };
    number.filter(|&it| it > 0).ok_or_else(|| "its port must be a number from 1 to 65535".into())
}

impl Action {
    fn of(probe: Probe) -> Result<Self, String> {
        match (probe.http_get, probe.tcp_socket, probe.grpc, probe.exec) {
            (Some(get), None, None, None) => Self::http(get),
            (None, Some(tcp), None, None) => Ok(Self::Tcp { port: number(&tcp.port)?, host: tcp.host }),
            (None, None, Some(grpc), None) => Ok(Self::Grpc {
                port: number(&IntOrString::Int(grpc.port))?,
                service: grpc.service.unwrap_or_default(),
            }),
            (None, None, None, Some(exec)) => {
                let mut words = exec.command.into_iter().flatten();
                Ok(Self::Exec {
                    program: words.next().ok_or("it has no command")?,
                    arguments: words.collect(),
                })
            }
            _ => Err("it needs exactly one of httpGet, tcpSocket, grpc and exec".into()),
        }
    }

    fn http(get: HTTPGetAction) -> Result<Self, String> {
        let scheme = if get.scheme.as_deref() == Some("HTTPS") { "https" } else { "http" };
        let path = get.path.unwrap_or_default();
        let url = Url::parse(&format!("{scheme}://host/{}", path.strip_prefix('/').unwrap_or(&path)));
        let mut headers = HeaderMap::new();
        for given in get.http_headers.into_iter().flatten() {
            let pair = HeaderName::try_from(&given.name).ok().zip(HeaderValue::try_from(given.value).ok());
            let (name, value) = pair.ok_or_else(|| format!("its header {:?} cannot be sent", given.name))?;
            headers.append(name, value);
        }
        // Servers and meshes know the kubelet by this, and let it past their log-in.
        headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static("kube-probe/dogwatch"));
        let url = url.map_err(|error| format!("its path: {error}"))?;
        Ok(Self::Http { port: number(&get.port)?, host: get.host, url, headers })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_gets_the_kubelet_s_defaults_or_an_error_that_names_the_cause() {
        let probe: ContainerProbe = r#"{"tcpSocket": {"port": 80}, "periodSeconds": 0}"#.parse().unwrap();
        assert_eq!((probe.period, probe.timeout, probe.failures), (secs(10), secs(1), 3));
        for (text, cause) in [
            ("httpGet: {}", "not a probe in JSON"),
            ("{}", "exactly one of"),
            (r#"{"tcpSocket": {"port": 80}, "grpc": {"port": 80}}"#, "exactly one of"),
            (r#"{"httpGet": {"port": "health"}}"#, "a number from 1 to 65535"),
            (r#"{"grpc": {"port": 70000}}"#, "a number from 1 to 65535"),
            (r#"{"exec": {"command": []}}"#, "no command"),
        ] {
            let error = text.parse::<ContainerProbe>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
