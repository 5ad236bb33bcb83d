//! How a client finds and trusts one of the testbed's servers.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::{CertificateParams, CertifiedKey, KeyPair};
use serde_json::json;
use tokio_rustls::TlsAcceptor;

use super::error::{Context, Error, Result};
use crate::client::crypto::{loopback_server, new_key};

/// A bearer token, given directly or by the file that holds it.
pub(super) enum Credential {
    Token(String),
    TokenFile(PathBuf),
}

pub(super) fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| Error::new(format!("cannot make a token: {error}")))?;
    Ok(format!("{:032x}", u128::from_be_bytes(bytes)))
}

fn url(addr: SocketAddr) -> Result<http::Uri> {
    format!("https://{addr}").parse().cannot(format!("make a URL of {addr}"))
}

/// An address with a self-signed certificate.
pub(super) struct Endpoint {
    url: http::Uri,
    pub(super) tls: Arc<CertifiedKey<KeyPair>>,
}

impl Endpoint {
    pub(super) fn new(addr: SocketAddr) -> Result<Self> {
        let signing_key = new_key().cannot("make a key")?;
        let cert = CertificateParams::new([addr.ip().to_string(), "localhost".to_owned()])
            .and_then(|names| names.self_signed(&signing_key))
            .cannot("make a certificate")?;
        Ok(Self { url: url(addr)?, tls: Arc::new(CertifiedKey { cert, signing_key }) })
    }

    /// Another port of the same host.
    pub(super) fn moved_to(&self, addr: SocketAddr) -> Result<Self> {
        Ok(Self { url: url(addr)?, tls: self.tls.clone() })
    }

    pub(super) fn acceptor(&self, http2: bool) -> Result<TlsAcceptor> {
        let mut config = loopback_server(&self.tls.cert, &self.tls.signing_key).cannot("set up TLS")?;
        config.alpn_protocols.extend(http2.then(|| b"h2".to_vec()));
        config.alpn_protocols.push(b"http/1.1".to_vec());
        Ok(Arc::new(config).into())
    }

    pub(super) fn config(&self, credential: &Credential, namespace: &str) -> kube::Config {
        let mut config = kube::Config::new(self.url.clone());
        config.default_namespace = namespace.to_owned();
        config.root_cert = Some(vec![self.tls.cert.der().to_vec()]);
        match credential {
            Credential::Token(token) => config.auth_info.token = Some(token.as_str().into()),
            Credential::TokenFile(path) => config.auth_info.token_file = Some(path.display().to_string()),
        }
        config
    }

    /// The text of a kubeconfig file that says the same as [`Self::config`].
    pub(super) fn kubeconfig(&self, credential: &Credential, namespace: &str) -> String {
        let user = match credential {
            Credential::Token(token) => json!({"token": token}),
            Credential::TokenFile(path) => json!({"tokenFile": path.display().to_string()}),
        };
        let cluster = json!({
            "server": self.url.to_string().trim_end_matches('/'),
            "certificate-authority-data": BASE64_STANDARD.encode(self.tls.cert.pem()),
        });
        let context = json!({"cluster": "testbed", "user": "testbed", "namespace": namespace});
        let file = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "testbed", "cluster": cluster}],
            "users": [{"name": "testbed", "user": user}],
            "contexts": [{"name": "testbed", "context": context}],
            "current-context": "testbed",
        });
        format!("{file:#}\n")
    }
}
