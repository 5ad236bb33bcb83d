//! The proxy's way to the API server.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http::{HeaderValue, Request, Response, header};
use hyper::body::Incoming;
use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, ResolveServerName};
use hyper_util::client::legacy::connect::HttpConnector;
use kube::client::ConfigExt;
use kube::client::middleware::{AuthLayer, BaseUriLayer, ExtraHeadersLayer};
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::link::{Connector, Link};
use super::upload::Upload;
use crate::testbed::error::{Context, Error, Result};
use crate::testbed::kubeconfig::{Credential, random_token};

pub(super) struct Upstream {
    http1: Connector,
    http2: Connector,
    base: BaseUriLayer,
    auth: Option<AuthLayer>,
    headers: ExtraHeadersLayer,
    /// What a client must show, if the proxy authenticates in its place.
    admission: Option<HeaderValue>,
}

impl Upstream {
    /// Also returns the credential for the proxy's clients.
    ///
    /// A token is handed on to them and the API server judges what they send, so that their handling of
    /// rotation is what gets tested. Any other credential stays here, behind a token of the proxy's own.
    pub(super) fn new(config: &kube::Config) -> Result<(Self, Credential)> {
        if config.proxy_url.is_some() {
            return Err(Error::new("the fault proxy cannot reach an API server through another proxy"));
        }
        let mut config = config.clone();
        let (credential, admission) = match bearer_credential(&config)? {
            Some(credential) => {
                config.auth_info = without_credentials(&config.auth_info);
                (credential, None)
            }
            None => {
                let token = random_token()?;
                let header = format!("Bearer {token}").parse().cannot("make a token")?;
                (Credential::Token(token), Some(header))
            }
        };

        let action = "use the upstream configuration";
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(config.connect_timeout);
        let connector = |protocols: &[&str]| -> Result<Connector> {
            let mut tls = config.rustls_client_config().cannot(action)?;
            tls.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
            let names: Arc<dyn ResolveServerName + Send + Sync> = match config.tls_server_name.clone() {
                Some(name) => Arc::new(FixedServerNameResolver::new(name.try_into().cannot(action)?)),
                None => Arc::new(DefaultServerNameResolver::default()),
            };
            Ok(Connector::new(tcp.clone(), tls, false, names))
        };
        let upstream = Self {
            http1: connector(&["http/1.1"])?,
            http2: connector(&["h2", "http/1.1"])?,
            base: config.base_uri_layer(),
            auth: config.auth_layer().cannot(action)?,
            headers: config.extra_headers_layer().cannot(action)?,
            admission,
        };
        Ok((upstream, credential))
    }

    /// For one client connection, in its protocol.
    pub(super) fn link(&self, http2: bool) -> Arc<Link> {
        Arc::new(Link::new(if http2 { &self.http2 } else { &self.http1 }.clone(), http2))
    }

    pub(super) fn admits<B>(&self, request: &Request<B>) -> bool {
        self.admission
            .as_ref()
            .is_none_or(|token| request.headers().get(header::AUTHORIZATION) == Some(token))
    }

    /// This has no deadline of its own: when the client times out and hangs up, this future is dropped.
    pub(super) fn send(
        &self,
        mut request: Request<Upload>,
        link: &Arc<Link>,
    ) -> BoxFuture<'static, std::result::Result<Response<Incoming>, BoxError>> {
        let headers = request.headers_mut();
        headers.remove(header::HOST);
        headers.remove(header::TRANSFER_ENCODING);
        if self.admission.is_some() {
            headers.remove(header::AUTHORIZATION);
        }
        let link = link.clone();
        let service = tower::service_fn(move |request| link.clone().send(request).boxed());
        let stack =
            ServiceBuilder::new().layer(&self.base).option_layer(self.auth.as_ref()).layer(&self.headers);
        let sent = stack.service(service).oneshot(request);
        sent.inspect_err(|error| tracing::debug!(?error, "the fault proxy cannot reach its upstream")).boxed()
    }
}

fn bearer_credential(config: &kube::Config) -> Result<Option<Credential>> {
    // Serialising is how kube gives the secret up.
    let auth = serde_json::to_value(&config.auth_info).cannot("read the upstream credentials")?;
    Ok(match (auth["token"].as_str(), &config.auth_info.token_file) {
        (_, Some(file)) => {
            Some(Credential::TokenFile(std::path::absolute(file).cannot("find the token file")?))
        }
        (token, None) => token.map(|token| Credential::Token(token.to_owned())),
    })
}

fn without_credentials(auth: &kube::config::AuthInfo) -> kube::config::AuthInfo {
    kube::config::AuthInfo {
        impersonate: auth.impersonate.clone(),
        impersonate_uid: auth.impersonate_uid.clone(),
        impersonate_groups: auth.impersonate_groups.clone(),
        impersonate_user_extra: auth.impersonate_user_extra.clone(),
        ..Default::default()
    }
}
