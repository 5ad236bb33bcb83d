//! A proxy in front of the API server that breaks chosen requests.

mod answers;
mod delay;
mod download;
mod fault;
mod link;
mod relay;
mod rules;
mod server;
mod socket;
mod upload;
mod upstream;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use fault::{Fault, Rule};

use self::relay::Relay;
use self::rules::Rules;
use self::upstream::Upstream;
use super::error::{Context, Result};
use super::guard::Scratch;
use super::kubeconfig::Endpoint;
use super::listener::{Listener, bind};
use super::servers::MAX_STREAMS;

/// Options for a [`Proxy`].
#[derive(Debug)]
#[must_use]
pub struct ProxyBuilder {
    upstream: kube::Config,
    listen: SocketAddr,
    user_name: String,
    http2: bool,
    max_streams: u32,
}

impl ProxyBuilder {
    /// Listens here in place of a free port on 127.0.0.1.
    pub fn listen(mut self, addr: SocketAddr) -> Self {
        self.listen = addr;
        self
    }

    /// The user whom [`Fault::Forbidden`] names. It has no other effect.
    pub fn user_name(mut self, name: impl Into<String>) -> Self {
        self.user_name = name.into();
        self
    }

    /// Offers clients no HTTP/2, like some load balancers.
    pub fn http1_only(mut self) -> Self {
        self.http2 = false;
        self
    }

    /// How many requests one HTTP/2 connection may have open, in place of 250. An API server at its
    /// defaults allows 100, and a testbed's 250: requests beyond the upstream's limit wait.
    pub fn max_streams(mut self, streams: u32) -> Self {
        self.max_streams = streams;
        self
    }

    /// Starts the proxy, with no fault.
    pub fn start(self) -> Result<Proxy> {
        let socket = bind(self.listen)?;
        let addr = reachable(socket.local_addr().cannot(format!("listen on {}", self.listen))?);

        let endpoint = Endpoint::new(addr)?;
        let tls = endpoint.acceptor(self.http2)?;
        let (upstream, credential) = Upstream::new(&self.upstream)?;
        let namespace = &self.upstream.default_namespace;
        let dir = Scratch::new()?;
        let kubeconfig = dir.write("kubeconfig", endpoint.kubeconfig(&credential, namespace))?;

        let rules = Rules::default();
        let relay = Arc::new(Relay {
            rules: rules.clone(),
            upstream,
            user_name: self.user_name,
            max_streams: self.max_streams,
        });
        let serve = move |socket| server::serve(socket, tls.clone(), relay.clone());
        let listener = Listener::start("fault-proxy", socket, serve)?;
        let config = endpoint.config(&credential, namespace);
        Ok(Proxy { addr, config, kubeconfig, rules, _listener: listener, _dir: dir })
    }
}

/// A client cannot dial "every address".
fn reachable(mut addr: SocketAddr) -> SocketAddr {
    if addr.ip().is_unspecified() {
        addr.set_ip(if addr.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    addr
}

/// An HTTPS proxy in front of an API server, into which faults can be injected.
///
/// It speaks HTTP/2 and HTTP/1.1, streams, passes WebSockets through, and runs on a thread of its own.
/// Each client connection has its own connection to the API server, and ends when that does. Dropping
/// the proxy closes them all. [`User::proxy`](super::User::proxy) starts one for a testbed's user.
pub struct Proxy {
    addr: SocketAddr,
    config: kube::Config,
    kubeconfig: PathBuf,
    rules: Rules,
    _listener: Listener,
    _dir: Scratch,
}

impl Proxy {
    /// Begins a proxy for any cluster. Its clients act as the user of `upstream`.
    ///
    /// If that user has a token or a token file, clients present it themselves. Otherwise the proxy
    /// authenticates for them, and admits only those who have the token in its [kubeconfig](Self::kubeconfig).
    pub fn builder(upstream: kube::Config) -> ProxyBuilder {
        ProxyBuilder {
            upstream,
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            user_name: "unknown".to_owned(),
            http2: true,
            max_streams: MAX_STREAMS,
        }
    }

    /// Where clients connect.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// A configuration that goes through the proxy.
    pub fn config(&self) -> kube::Config {
        self.config.clone()
    }

    /// A kubeconfig file that goes through the proxy.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }
}

debug_fields!(Proxy: addr);
