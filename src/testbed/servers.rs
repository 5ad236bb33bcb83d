//! The command lines of etcd and the API server, and the files they name.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use rcgen::KeyPair;

use super::audit::{self, ADMIN};
use super::error::{Context, Result};
use super::guard::Scratch;
use super::install::Binaries;
use super::kubeconfig::Endpoint;

pub(super) const ETCD_DATA: &str = "etcd";
/// On one HTTP/2 connection, at a proxy and at the API server behind it.
pub(super) const MAX_STREAMS: u32 = 250;

pub(super) fn write_files(
    dir: &Scratch,
    endpoint: &Endpoint,
    token: &str,
    audit: audit::Policy,
) -> Result<()> {
    let signing_key = KeyPair::generate().cannot("make a signing key")?;
    dir.write("service-accounts.key", signing_key.serialize_pem())?;
    dir.write("service-accounts.pub", signing_key.public_key_pem())?;
    dir.write("serving.crt", endpoint.tls.cert.pem())?;
    dir.write("serving.key", endpoint.tls.signing_key.serialize_pem())?;
    dir.write("tokens.csv", format!("{token},{ADMIN},{ADMIN},system:masters\n"))?;
    dir.write("audit-policy.json", audit.to_json())?;
    Ok(())
}

fn go_program(binary: &Path, dir: &Scratch) -> Command {
    let mut command = Command::new(binary);
    // Both servers read settings from the environment, and etcd refuses to start on a conflict.
    command.env_clear().current_dir(dir.path());
    command
}

/// A server's start is mostly allocation, and Go's collector would take much of the time. So it runs seldom
/// until the heap nears the limit.
pub(super) fn limit_memory(server: &mut Command, gib: u32) {
    server.env("GOGC", "400").env("GOMEMLIMIT", format!("{gib}GiB"));
}

pub(super) fn etcd(binaries: &Binaries, dir: &Scratch, client: SocketAddr, peer: SocketAddr) -> Command {
    let mut command = go_program(&binaries.etcd, dir);
    if cfg!(target_arch = "aarch64") {
        // etcd 3.4 refuses to start on ARM without this.
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    command.args([
        &format!("--data-dir={ETCD_DATA}"),
        "--unsafe-no-fsync",
        "--logger=zap",
        "--log-level=warn",
        &format!("--listen-client-urls=http://{client}"),
        &format!("--advertise-client-urls=http://{client}"),
        &format!("--listen-peer-urls=http://{peer}"),
        &format!("--initial-advertise-peer-urls=http://{peer}"),
        &format!("--initial-cluster=default=http://{peer}"),
    ]);
    command
}

pub(super) fn api_server(
    binaries: &Binaries,
    dir: &Scratch,
    addr: SocketAddr,
    etcd: SocketAddr,
    audit_log: &str,
) -> Command {
    let mut command = go_program(&binaries.api_server, dir);
    command.args([
        &format!("--etcd-servers=http://{etcd}"),
        &format!("--bind-address={}", addr.ip()),
        &format!("--advertise-address={}", addr.ip()),
        &format!("--secure-port={}", addr.port()),
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--tls-cert-file=serving.crt",
        "--tls-private-key-file=serving.key",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-signing-key-file=service-accounts.key",
        "--service-account-key-file=service-accounts.pub",
        "--allow-privileged",
        // These two wait for controllers that do not run here: no Pod could be created in a namespace
        // without a default ServiceAccount, and no claim could be deleted.
        "--disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection",
        "--audit-policy-file=audit-policy.json",
        &format!("--audit-log-path={audit_log}"),
        // Megabytes: the reader follows one file, which must never rotate.
        "--audit-log-maxsize=1000000",
        &format!("--http2-max-streams-per-connection={MAX_STREAMS}"),
        "--profiling=false",
        "--etcd-count-metric-poll-period=0",
        "--etcd-db-metric-poll-interval=0",
    ]);
    command
}
