//! What makes the operator talk to `wrap` in place of the API server: files, environment variables and a
//! token.

use std::fs;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyUsagePurpose,
};
use serde_json::json;
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;
use tower::BoxError;

use crate::Error;
use crate::client::crypto::{loopback_server, new_key};
use crate::objects::names::hex;
use crate::wrap::shared::WrapOptions;

/// Where in-cluster clients look for their credentials.
pub const ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub(in crate::wrap) struct Access {
    addr: SocketAddr,
    namespace: String,
    dir: PathBuf,
    temporary: Option<TempDir>,
    has_token_file: bool,
}

impl Access {
    pub(in crate::wrap) fn new(
        addr: SocketAddr,
        namespace: String,
        options: &WrapOptions,
    ) -> Result<(Self, TlsAcceptor), Error> {
        let (authority, tls) =
            certify(addr).map_err(|error| Error::Process(format!("cannot make a certificate: {error}")))?;
        let parent = options.account_dir.clone().unwrap_or_else(std::env::temp_dir);
        let cannot =
            |error| Error::Process(format!("cannot write the operator's credentials in {parent:?}: {error}"));
        let private = || {
            tempfile::Builder::new()
                .prefix("dogwatch-")
                .permissions(fs::Permissions::from_mode(0o700))
                .tempdir()
        };
        let temporary = options.account_dir.is_none().then(private).transpose().map_err(cannot)?;
        let dir = temporary.as_ref().map_or(&*parent, TempDir::path).to_owned();
        let has_token_file = options.has_account_token && temporary.is_none();
        let access = Self { addr, namespace, dir, temporary, has_token_file };
        access
            .write("ca.crt", &authority)
            .and_then(|()| access.write("namespace", &access.namespace))
            .map_err(cannot)?;
        Ok((access, tls))
    }

    pub(super) fn temporary_dir(&self) -> Option<&Path> {
        self.temporary.as_ref().map(TempDir::path)
    }

    /// Stores a new token where `command` will find it, and returns it.
    pub(super) fn issue(&self, command: &mut Command) -> io::Result<String> {
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
        let token = hex(random);
        // The kubeconfig names the CA's file. Given the data itself, Python's client would copy it to /tmp,
        // which may be read-only.
        let cluster = json!({"server": format!("https://{}", self.addr), "certificate-authority": self.dir.join("ca.crt").to_string_lossy()});
        let context = json!({"cluster": "dogwatch", "user": "dogwatch", "namespace": self.namespace});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "dogwatch",
            "clusters": [{"name": "dogwatch", "cluster": cluster}],
            "users": [{"name": "dogwatch", "user": {"token": token}}],
            "contexts": [{"name": "dogwatch", "context": context}],
        });
        self.write("kubeconfig", &kubeconfig.to_string())?;
        if self.has_token_file {
            self.write("token", &token)?;
        }

        let (host, port) = (self.addr.ip().to_string(), self.addr.port().to_string());
        command.env("KUBECONFIG", self.dir.join("kubeconfig")).env("KUBERNETES_SERVICE_HOST", &host);
        command.env("KUBERNETES_SERVICE_PORT", &port).env("KUBERNETES_SERVICE_PORT_HTTPS", &port);
        // Python's clients, unlike Go's, send even loopback traffic to `HTTPS_PROXY`. So our address is
        // added to `NO_PROXY`.
        let variable = |names: [&str; 2]| {
            names.into_iter().find_map(|it| std::env::var(it).ok().filter(|it| !it.is_empty()))
        };
        let exempt = variable(["no_proxy", "NO_PROXY"]);
        if variable(["https_proxy", "HTTPS_PROXY"]).is_some() && exempt.as_deref() != Some("*") {
            let exempt = exempt.map_or(host.clone(), |others| format!("{others},{host}"));
            command.env("no_proxy", &exempt).env("NO_PROXY", &exempt);
        }
        Ok(token)
    }

    fn write(&self, name: &str, text: &str) -> io::Result<()> {
        let mut options = fs::File::options();
        options
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.dir.join(name))?
            .write_all(text.as_bytes())
    }
}

/// Makes a CA, whose key is thrown away, and a server certificate that it signs. Returns the CA in PEM.
/// Python's strict mode refuses certificates that lack key usages and key identifiers.
fn certify(addr: SocketAddr) -> Result<(String, TlsAcceptor), BoxError> {
    let (authority_key, key) = (new_key()?, new_key()?);
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "dogwatch wrap authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let mut server = CertificateParams::new([addr.ip().to_string()])?;
    server.distinguished_name.push(DnType::CommonName, "dogwatch wrap");
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    server.use_authority_key_identifier_extension = true;

    let pem = authority.self_signed(&authority_key)?.pem();
    let certificate = server.signed_by(&key, &Issuer::new(authority, authority_key))?;
    Ok((pem, Arc::new(loopback_server(&certificate, &key)?).into()))
}
