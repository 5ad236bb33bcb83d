//! What makes the operator talk to `wrap` in place of the API server: files, environment variables and a port.
//!
//! In a pod the operator keeps its real token, and trusts only `wrap`'s certificate authority. So a client that
//! finds the real API server in some other way does not get past the handshake.

use std::fs;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyUsagePurpose,
};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tower::BoxError;

use crate::Error;
use crate::client::crypto::{loopback_server, new_key};
use crate::objects::names::hex;
use crate::observe::admin_port::listen;
use crate::wrap::login::{Listeners, Login, PodAccount, SERVICE_NAMES, service_address};

/// Where in-cluster clients look for their credentials.
pub const ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub(in crate::wrap) struct Access {
    ip: IpAddr,
    namespace: String,
    dir: PathBuf,
    temporary: Option<TempDir>,
    account: Option<PodAccount>,
    answers_by_name: bool,
    /// Why it does not, although the hosts file leads those names to it.
    name_problem: Option<Error>,
    runs: mpsc::Sender<(TcpListener, Login)>,
}

impl Access {
    pub(in crate::wrap) fn new(
        namespace: String,
        account: Option<PodAccount>,
    ) -> Result<(Self, Listeners), Error> {
        let ip = own_address();
        let (authority, tls) =
            certify(ip).map_err(|error| Error::Process(format!("cannot make a certificate: {error}")))?;
        // `inject` writes this entry, unless something else in the pod shows that it wants the port.
        let hosts = account.as_ref().and_then(|_| fs::read_to_string("/etc/hosts").ok());
        let (by_name, name_problem) =
            match hosts.as_deref().and_then(service_address).map(|ip| listen((ip, 443).into())) {
                Some(Ok((_, listener))) => (Some(listener), None),
                other => (None, other.and_then(Result::err)),
            };
        let parent = if account.is_some() { ACCOUNT_DIR.into() } else { std::env::temp_dir() };
        let cannot =
            |error| Error::Process(format!("cannot write the operator's credentials in {parent:?}: {error}"));
        let private = || {
            tempfile::Builder::new()
                .prefix("dogwatch-")
                .permissions(fs::Permissions::from_mode(0o700))
                .tempdir()
        };
        let temporary = account.is_none().then(private).transpose().map_err(cannot)?;
        let dir = temporary.as_ref().map_or(&*parent, TempDir::path).to_owned();
        let (sender, runs) = mpsc::channel(4);
        let access = Self {
            ip,
            namespace,
            dir,
            temporary,
            account,
            answers_by_name: by_name.is_some(),
            name_problem,
            runs: sender,
        };
        access
            .link_account()
            .and_then(|()| access.write("ca.crt", &authority))
            .and_then(|()| access.write("namespace", &access.namespace))
            .map_err(cannot)?;
        Ok((access, Listeners { tls, authority, by_name, runs }))
    }

    /// Links each of the account's files into the usual folder, so that the operator sees them change when the
    /// kubelet replaces them.
    fn link_account(&self) -> io::Result<()> {
        let Some(account) = &self.account else { return Ok(()) };
        let has_token = account.has_token.unwrap_or(self.answers_by_name || !account.is_for_kopf);
        for file in fs::read_dir(std::path::absolute(&account.dir)?)? {
            let file = file?;
            let (name, link) = (file.file_name(), self.dir.join(file.file_name()));
            // The kubelet keeps the versions of the files in folders whose names begin with two dots.
            if !name.as_encoded_bytes().starts_with(b"..") {
                remove(&link)?;
                if has_token || name != "token" {
                    symlink(file.path(), link)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn temporary_dir(&self) -> Option<&Path> {
        self.temporary.as_ref().map(TempDir::path)
    }

    /// Opens a port for a new run, and tells `command` how to use it. Returns the token that names the run.
    pub(super) fn issue(&self, command: &mut Command) -> io::Result<String> {
        if let Some(error) = &self.name_problem {
            tracing::warn!(%error, "the operator cannot reach the API server as kubernetes.default.svc");
        }
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
        let token = hex(random);
        let (addr, listener) = listen((self.ip, 0).into()).map_err(io::Error::other)?;
        let token_file = self.account.as_ref().map(|account| account.dir.join("token"));
        let login = Login::new(token.clone(), addr, token_file.clone());
        // kopf reads only `token`. client-go prefers the file, and follows its rotation.
        let user = match login.read_pod_token().zip(token_file) {
            Some((token, file)) => {
                json!({"token": token, "tokenFile": std::path::absolute(file)?.to_string_lossy()})
            }
            None => json!({"token": token}),
        };
        self.runs.try_send((listener, login)).map_err(|_| io::Error::other("the proxy has stopped"))?;
        // The kubeconfig names the CA's file. Given the data itself, Python's client would copy it to /tmp,
        // which may be read-only.
        let cluster = json!({"server": format!("https://{addr}"), "certificate-authority": self.dir.join("ca.crt").to_string_lossy()});
        let context = json!({"cluster": "dogwatch", "user": "dogwatch", "namespace": self.namespace});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "dogwatch",
            "clusters": [{"name": "dogwatch", "cluster": cluster}],
            "users": [{"name": "dogwatch", "user": user}],
            "contexts": [{"name": "dogwatch", "context": context}],
        });
        self.write("kubeconfig", &kubeconfig.to_string())?;
        if !self.account.as_ref().is_some_and(|account| account.keeps_kubeconfig) {
            command.env("KUBECONFIG", self.dir.join("kubeconfig"));
        }

        // Scripts also use the variables that the kubelet sets for every Service.
        let (host, port, url) = (addr.ip().to_string(), addr.port().to_string(), format!("tcp://{addr}"));
        for (value, names) in [
            (&host, &["SERVICE_HOST", "PORT_443_TCP_ADDR"][..]),
            (&port, &["SERVICE_PORT", "SERVICE_PORT_HTTPS", "PORT_443_TCP_PORT"]),
            (&url, &["PORT", "PORT_443_TCP"]),
        ] {
            command.envs(names.iter().map(|name| (format!("KUBERNETES_{name}"), value)));
        }
        // Python's clients, unlike Go's, send even loopback traffic to `HTTPS_PROXY`. So our address and
        // names are added to `NO_PROXY`.
        let variable = |names: [&str; 2]| {
            names.into_iter().find_map(|it| std::env::var(it).ok().filter(|it| !it.is_empty()))
        };
        let exempt = variable(["no_proxy", "NO_PROXY"]);
        if variable(["https_proxy", "HTTPS_PROXY"]).is_some() && exempt.as_deref() != Some("*") {
            let names = SERVICE_NAMES.into_iter().filter(|_| self.answers_by_name);
            let exempt =
                exempt.as_deref().into_iter().chain([&*host]).chain(names).collect::<Vec<_>>().join(",");
            command.env("no_proxy", &exempt).env("NO_PROXY", &exempt);
        }
        Ok(token)
    }

    fn write(&self, name: &str, text: &str) -> io::Result<()> {
        let path = self.dir.join(name);
        // It may be a link to the real account's file, which must not be written.
        remove(&path)?;
        fs::File::options().write(true).create_new(true).mode(0o600).open(path)?.write_all(text.as_bytes())
    }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// A loopback address that nothing else is likely to mention, so that it can be told in a write. Each of its parts
/// has three digits, so it is not the start of another. Only Linux has all of 127.0.0.0/8.
fn own_address() -> IpAddr {
    let part = || fastrand::u8(101..255);
    let random = Ipv4Addr::new(127, part(), part(), part());
    if std::net::TcpListener::bind((random, 0)).is_ok() { random } else { Ipv4Addr::LOCALHOST }.into()
}

/// Makes a CA, whose key is thrown away, and a server certificate that it signs. Returns the CA in PEM.
/// Python's strict mode refuses certificates that lack key usages and key identifiers.
fn certify(ip: IpAddr) -> Result<(String, TlsAcceptor), BoxError> {
    let (authority_key, key) = (new_key()?, new_key()?);
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "dogwatch wrap authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let mut server =
        CertificateParams::new([&[ip.to_string()][..], &SERVICE_NAMES.map(String::from)].concat())?;
    server.distinguished_name.push(DnType::CommonName, "dogwatch wrap");
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    server.use_authority_key_identifier_extension = true;

    let pem = authority.self_signed(&authority_key)?.pem();
    let certificate = server.signed_by(&key, &Issuer::new(authority, authority_key))?;
    Ok((pem, Arc::new(loopback_server(&certificate, &key)?).into()))
}
