//! How one run of the operator reaches `wrap`, and whose credentials a request has.
//!
//! In a pod every run has the same token, the pod's, because the operator may present it to Vault or to
//! kube-rbac-proxy. So the token cannot tell one run's requests from the next one's. Each run therefore gets a
//! port of its own, and a connection belongs for good to the run for which it was accepted.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;

/// What every pod calls the API server. kopf and many scripts use these names, whatever their environment says.
pub const SERVICE_NAMES: [&str; 4] =
    ["kubernetes.default.svc", "kubernetes.default.svc.cluster.local", "kubernetes.default", "kubernetes"];

/// The kubelet replaces the token about 30 times a day. One that is forgotten is sent to the API server as it is.
const MOST_TOKENS: usize = 4096;

/// A pod's service account, from which `wrap` fills the folder where in-cluster clients look.
#[derive(Clone, Debug, Default)]
pub struct PodAccount {
    /// Where it is really mounted.
    pub dir: PathBuf,
    /// Whether the operator gets the token file. By default it does, unless that would lead kopf astray.
    pub has_token: Option<bool>,
    /// The operator is kopf, which dials `kubernetes.default.svc` if it finds a token and has no client library.
    pub is_for_kopf: bool,
    /// The operator's `KUBECONFIG` is for another cluster, and is left as it is.
    pub keeps_kubeconfig: bool,
}

pub(super) struct Listeners {
    pub(super) tls: TlsAcceptor,
    /// The certificate of the authority that the operator trusts, in PEM.
    pub(super) authority: String,
    /// Port 443 of the address that [`SERVICE_NAMES`] have in this container. It serves the latest run.
    pub(super) by_name: Option<TcpListener>,
    /// Each run's own listener, which is sent before its process starts.
    pub(super) runs: mpsc::Receiver<(TcpListener, Login)>,
}

pub(super) struct Login {
    /// It is random, and names the run. Outside a pod it is also the operator's token.
    pub(super) token: String,
    pub(super) addr: SocketAddr,
    pod_token_file: Option<PathBuf>,
    /// Comparing tokens would take longer the more of a guess is right, so their digests are kept.
    digests: Mutex<HashSet<[u8; 32]>>,
}

impl Login {
    pub(super) fn new(token: String, addr: SocketAddr, pod_token_file: Option<PathBuf>) -> Self {
        let digests = Mutex::new([Sha256::digest(&token).into()].into());
        Self { token, addr, pod_token_file, digests }
    }

    /// The pod's token as it is now. An operator may go on using it after the kubelet has replaced it, so it
    /// is remembered.
    pub(super) fn read_pod_token(&self) -> Option<String> {
        let token = std::fs::read_to_string(self.pod_token_file.as_ref()?).ok()?.trim().to_owned();
        let mut digests = self.digests.lock();
        if digests.len() > MOST_TOKENS {
            *digests = [Sha256::digest(&self.token).into()].into();
        }
        digests.insert(Sha256::digest(&token).into());
        Some(token)
    }

    /// Whether an `Authorization` header has a token that the operator was given.
    pub(super) fn is_own(&self, authorization: &str) -> bool {
        let Some((scheme, token)) = authorization.split_once(' ') else { return false };
        let digest: [u8; 32] = Sha256::digest(token.trim()).into();
        let is_known = || self.digests.lock().contains(&digest);
        scheme.eq_ignore_ascii_case("bearer") && (is_known() || self.read_pod_token().is_some() && is_known())
    }
}

/// The loopback address that a hosts file gives to the API server's names, if it does.
pub(super) fn service_address(hosts: &str) -> Option<IpAddr> {
    let mut lines = hosts.lines().map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
    let mut line = lines.find(|words| words.clone().any(|word| word == SERVICE_NAMES[0]))?;
    line.next()?.parse().ok().filter(IpAddr::is_loopback)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loopback_entry_makes_wrap_answer_by_name() {
        for (hosts, address) in [
            ("127.0.0.1 localhost\n127.1.2.3\tkubernetes kubernetes.default.svc # ours\n", Some("127.1.2.3")),
            ("127.0.0.1 localhost # kubernetes.default.svc\n", None),
            ("10.96.0.1 kubernetes.default.svc\n127.1.2.3 kubernetes.default.svc\n", None),
        ] {
            assert_eq!(service_address(hosts).map(|it| it.to_string()).as_deref(), address, "{hosts}");
        }
    }
}
