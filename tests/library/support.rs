//! A custom resource to reconcile, and replicas to do it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use dogwatch::testbed::{ControlPlane, Grant, Proxy, Rights, User};
use dogwatch::{Action, Handle, Ring, Settings};
use k8s_openapi::api::core::v1::Event;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tower::ServiceExt;

use crate::common::{equal, eventually, open_crd, start_plane};

/// With two shards, these namespaces are in different ones.
pub const NAMESPACES: [&str; 2] = ["east", "north"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Widget {
    pub metadata: ObjectMeta,
    pub spec: WidgetSpec,
    #[serde(default)]
    pub status: Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WidgetSpec {
    pub size: u32,
}

impl Resource for Widget {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Widget".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "example.com".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "widgets".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// A CRD in the group example.com that accepts anything.
pub async fn install(plane: &ControlPlane, kind: &str, scope: &str) {
    let plural = format!("{}s", kind.to_lowercase());
    let mut crd = open_crd("example.com", "v1", kind, &plural);
    crd["spec"]["scope"] = json!(scope);
    crd["spec"]["versions"][0]["subresources"] = json!({"status": {}});
    plane.apply(&crd.to_string()).await.unwrap();
}

pub async fn plane_with_widgets() -> ControlPlane {
    let plane = start_plane().await;
    plane.create_namespaces(NAMESPACES).await.unwrap();
    install(&plane, "Widget", "Namespaced").await;
    plane
}

pub async fn put_widget(plane: &ControlPlane, namespace: &str, name: &str, size: impl Serialize) {
    let metadata = json!({"namespace": namespace, "name": name});
    let widget = json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": {"size": size}});
    plane.apply(&widget.to_string()).await.unwrap();
}

pub fn api_for(widget: &Widget, client: &Client) -> Api<Widget> {
    Api::namespaced(client.clone(), &widget.namespace().unwrap())
}

/// Copies the size into the status.
pub async fn serve(widget: Arc<Widget>, client: Arc<Client>) -> kube::Result<Action> {
    if widget.status["size"] != widget.spec.size {
        let patch = Patch::Merge(json!({"status": {"size": widget.spec.size}}));
        api_for(&widget, &client).patch_status(&widget.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(Action::await_change())
}

pub fn retry<K, E, C>(_: Arc<K>, _: &E, _: Arc<C>) -> Action {
    Action::requeue(Duration::from_secs(1))
}

pub async fn is_served(plane: &ControlPlane, namespace: &str, name: &str) -> Result<(), String> {
    let widget = Api::<Widget>::namespaced(plane.client(), namespace).get(name).await.unwrap();
    equal(widget.status["size"].clone(), widget.spec.size)
}

/// Creates a widget in each namespace and waits until both are served.
pub async fn serve_new_widgets(plane: &ControlPlane, name: &str) {
    for namespace in NAMESPACES {
        put_widget(plane, namespace, name, 1).await;
        eventually(&format!("{namespace}/{name} is served"), async || {
            is_served(plane, namespace, name).await
        })
        .await;
    }
}

/// The type, reason and message of each Event about the object `name`.
pub async fn events_about(plane: &ControlPlane, name: &str) -> Vec<[String; 3]> {
    let events = Api::<Event>::all(plane.client()).list(&Default::default()).await.unwrap();
    let about = events.into_iter().filter(|event| event.involved_object.name.as_deref() == Some(name));
    about.map(|event| [event.type_, event.reason, event.message].map(Option::unwrap_or_default)).collect()
}

pub fn settings(identity: &str) -> Settings {
    Settings::new("widgets").identity(identity).lease_namespace("default").shards(2)
}

pub struct Member {
    pub handle: Handle,
    pub client: Client,
    pub proxy: Proxy,
    pub user: User,
    routes: Router,
    shutdown: CancellationToken,
    running: AbortOnDropHandle<Result<(), dogwatch::Error>>,
    _grant: Grant,
}

impl Member {
    pub async fn start(plane: &ControlPlane, identity: &str, register: impl FnOnce(&Ring)) -> Self {
        Self::start_with(plane, identity, settings(identity), register).await
    }

    pub async fn start_with(
        plane: &ControlPlane,
        user: &str,
        settings: Settings,
        register: impl FnOnce(&Ring),
    ) -> Self {
        let user = plane.user(user).await.unwrap();
        let _grant = user.grant(Rights::all()).await.unwrap();
        let proxy = user.proxy().unwrap();
        let ring = Ring::new(settings, proxy.config()).unwrap();
        register(&ring);
        let routes = Router::new().route("/own", axum::routing::get("mine")).merge(ring.admin_routes());
        let (handle, client, shutdown) = (ring.handle(), ring.client(), CancellationToken::new());
        let running =
            AbortOnDropHandle::new(tokio::spawn(ring.run_until(shutdown.clone().cancelled_owned())));
        Self { handle, client, proxy, user, routes, shutdown, running, _grant }
    }

    pub fn held(&self) -> Vec<&'static str> {
        NAMESPACES.into_iter().filter(|namespace| self.handle.tenure(namespace).is_some()).collect()
    }

    pub async fn holds(&self, count: usize) {
        eventually(&format!("{} holds {count} shards", self.user.name()), async || {
            equal(self.held().len(), count)
        })
        .await;
    }

    pub async fn get(&self, route: &str) -> (u16, String) {
        let answer = self
            .routes
            .clone()
            .oneshot(http::Request::get(route).body(Body::empty()).unwrap())
            .await
            .unwrap();
        let status = answer.status().as_u16();
        (
            status,
            String::from_utf8(axum::body::to_bytes(answer.into_body(), 1 << 20).await.unwrap().into())
                .unwrap(),
        )
    }

    /// The value of one series, written as in `/metrics`.
    pub async fn metric(&self, series: &str) -> f64 {
        let (_, text) = self.get("/metrics").await;
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in\n{text}")).parse().unwrap()
    }

    pub async fn stop(self) {
        self.shutdown.cancel();
        self.running.await.unwrap().unwrap();
    }
}

/// Registers the plain widget controller.
pub fn widgets(ring: &Ring) {
    ring.controller::<Widget>(kube::runtime::watcher::Config::default()).reconcile(
        serve,
        retry,
        Arc::new(ring.client()),
    );
}
