//! A proxy, a client that goes through it, and a namespace of ConfigMaps to look at.

use std::fmt::Debug;
use std::path::Path;
use std::time::Duration;

use dogwatch::testbed::{ControlPlane, Proxy, Rights, User};
use futures::StreamExt;
use futures::stream::BoxStream;
use http::Request;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self};
use hyper_util::rt::TokioExecutor;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ListParams, ObjectMeta, PostParams, WatchEvent, WatchParams};
use kube::client::ConfigExt;
use kube::config::Kubeconfig;
use kube::core::Status;
use kube::{Api, Client, Config, ResourceExt};
use tokio::time::timeout;
use tower::{BoxError, ServiceBuilder};

use crate::common::TIMEOUT;

/// How long nothing must happen to count as silence. A slow machine cannot make this fail.
const QUIET: Duration = Duration::from_millis(500);

pub async fn in_time<T>(future: impl Future<Output = T>) -> T {
    timeout(TIMEOUT, future).await.expect("an answer")
}

pub async fn assert_silent<T: Debug>(future: impl Future<Output = T>) {
    if let Ok(outcome) = timeout(QUIET, future).await {
        panic!("expected silence, got {outcome:?}");
    }
}

pub fn refusal<T>(result: kube::Result<T>) -> Status {
    match result {
        Err(kube::Error::Api(status)) => *status,
        Err(other) => panic!("expected a refusal, got {other:?}"),
        Ok(_) => panic!("expected a refusal, got success"),
    }
}

/// A client with connections of its own that never retries.
pub fn client(mut config: Config) -> Client {
    config.default_retry = false;
    Client::try_from(config).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    /// Where it is offered.
    Http2,
}

impl Protocol {
    pub fn client(self, config: Config) -> Client {
        if self == Self::Http1 {
            return client(config);
        }
        let mut tls = config.rustls_client_config().unwrap();
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let http = legacy::Client::builder(TokioExecutor::new()).build(HttpsConnector::from((tcp, tls)));
        let stack =
            ServiceBuilder::new().layer(config.base_uri_layer()).option_layer(config.auth_layer().unwrap());
        Client::new(stack.map_err(BoxError::from).service(http), config.default_namespace)
    }
}

pub async fn client_from_file(path: &Path) -> Client {
    let file = Kubeconfig::read_from(path).unwrap();
    let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await.unwrap();
    // kube takes one from the environment.
    config.proxy_url = None;
    client(config)
}

pub fn get(uri: &str) -> Request<kube::client::Body> {
    Request::get(uri).body(kube::client::Body::empty()).unwrap()
}

pub async fn create(api: &Api<ConfigMap>, name: &str) -> kube::Result<ConfigMap> {
    let metadata = ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() };
    api.create(&PostParams::default(), &ConfigMap { metadata, ..ConfigMap::default() }).await
}

pub async fn names(api: &Api<ConfigMap>) -> kube::Result<Vec<String>> {
    Ok(api.list(&ListParams::default()).await?.iter().map(ResourceExt::name_any).collect())
}

pub struct Events(BoxStream<'static, kube::Result<WatchEvent<ConfigMap>>>);

impl Events {
    /// The next thing that happens to the watch, in a word or two.
    pub async fn next(&mut self) -> String {
        match in_time(self.0.next()).await {
            Some(Ok(WatchEvent::Added(object))) => format!("added {}", object.name_any()),
            Some(Ok(WatchEvent::Deleted(object))) => format!("deleted {}", object.name_any()),
            Some(Ok(WatchEvent::Error(status))) => format!("error event {}", status.code),
            Some(Ok(other)) => format!("{other:?}"),
            Some(Err(kube::Error::Api(status))) => format!("refused {}", status.code),
            Some(Err(_)) => "broken".to_owned(),
            None => "ended".to_owned(),
        }
    }
}

pub struct Fixture {
    pub protocol: Protocol,
    pub namespace: String,
    pub user: User,
    pub proxy: Proxy,
    /// Through the proxy.
    pub api: Api<ConfigMap>,
    /// Around it, as the administrator.
    pub direct: Api<ConfigMap>,
}

impl Fixture {
    pub async fn new(plane: &ControlPlane, name: &str) -> Self {
        Self::over(Protocol::Http1, plane, name).await
    }

    pub async fn over(protocol: Protocol, plane: &ControlPlane, name: &str) -> Self {
        let name = &if protocol == Protocol::Http2 { format!("{name}-h2") } else { name.to_owned() };
        plane.create_namespaces([name]).await.unwrap();
        let user = plane.user(name).await.unwrap();
        user.grant(Rights::all()).await.unwrap();
        let proxy = user.proxy().unwrap();
        let api = match protocol {
            Protocol::Http1 => Api::namespaced(client_from_file(proxy.kubeconfig()).await, name),
            Protocol::Http2 => Api::namespaced(protocol.client(proxy.config()), name),
        };
        Self {
            protocol,
            namespace: name.to_owned(),
            user,
            proxy,
            api,
            direct: Api::namespaced(plane.client(), name),
        }
    }

    pub fn fresh_client(&self) -> Client {
        self.protocol.client(self.proxy.config())
    }

    pub fn fresh_api(&self) -> Api<ConfigMap> {
        Api::namespaced(self.fresh_client(), &self.namespace)
    }

    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/configmaps", self.namespace)
    }

    pub async fn add(&self, name: &str) {
        create(&self.direct, name).await.unwrap();
    }

    /// Watches from now on, through the proxy.
    pub async fn watch(&self) -> Events {
        let version =
            self.direct.list(&ListParams::default()).await.unwrap().metadata.resource_version.unwrap();
        let opened = in_time(self.api.watch(&WatchParams::default().disable_bookmarks(), &version)).await;
        Events(opened.map_or_else(|error| futures::stream::iter([Err(error)]).boxed(), StreamExt::boxed))
    }

    /// A watch that has been seen to work.
    pub async fn working_watch(&self, proof: &str) -> Events {
        let mut events = self.watch().await;
        self.add(proof).await;
        assert_eq!(events.next().await, format!("added {proof}"));
        events
    }
}
