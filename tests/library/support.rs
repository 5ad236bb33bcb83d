//! A custom resource to reconcile, and replicas to do it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use dogwatch::testbed::{ControlPlane, Fault, Grant, Proxy, Requests, Rights, Rule, User};
use dogwatch::{Action, Handle, Ring, Settings, Tenure};
use k8s_openapi::api::core::v1::Event;
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta, Patch, PatchParams};
use kube::core::NamespaceResourceScope;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tower::ServiceExt;

use crate::common::{equal, eventually, open_crd, start_plane, throughout};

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
    with_widgets(start_plane().await).await
}

pub async fn with_widgets(plane: ControlPlane) -> ControlPlane {
    plane.create_namespaces(NAMESPACES).await.unwrap();
    install(&plane, "Widget", "Namespaced").await;
    plane
}

pub async fn put_widget(plane: &ControlPlane, namespace: &str, name: &str, size: impl Serialize) {
    let metadata = json!({"namespace": namespace, "name": name});
    let widget = json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": {"size": size}});
    plane.apply(&widget.to_string()).await.unwrap();
}

/// Applies an object of the core group, or a Gadget. A cluster-scoped one has an empty namespace.
pub async fn put(plane: &ControlPlane, kind: &str, [namespace, name]: [&str; 2], labels: Value) {
    let version = if kind == "Gadget" { "example.com/v1" } else { "v1" };
    let namespace = Some(namespace).filter(|it| !it.is_empty());
    let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
    plane.apply_object(&json!({"apiVersion": version, "kind": kind, "metadata": metadata})).await.unwrap();
}

pub fn all() -> Config {
    Config::default()
}

pub fn gadgets() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("example.com", "v1", "Gadget"))
}

/// The widget that an object's labels name.
pub fn named_by<K: ResourceExt>(object: &K) -> Option<ObjectRef<Widget>> {
    Some(ObjectRef::new(object.labels().get("widget")?).within(object.labels().get("in")?))
}

/// What has happened, in order.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub fn add(&self, line: impl Into<String>) {
        self.0.lock().push(line.into());
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    /// Waits for exactly these lines, in any order, and forgets them.
    pub async fn gets(&self, expected: &[&str]) {
        let mut expected = expected.to_vec();
        expected.sort_unstable();
        let is_as_expected = async || {
            let mut lines = self.lines();
            lines.sort_unstable();
            equal(lines, &*expected)
        };
        eventually("the expected lines", &is_as_expected).await;
        throughout(Duration::from_millis(500), "no further line", &is_as_expected).await;
        self.take();
    }

    /// A reconciler that adds `identity namespace/name`.
    pub fn reconciler(
        &self,
        identity: &'static str,
    ) -> impl Fn(Arc<Widget>, Arc<()>) -> std::future::Ready<kube::Result<Action>> + use<> {
        let log = self.clone();
        move |widget, _| {
            assert!(Tenure::current().is_some());
            log.add(format!("{identity} {}/{}", widget.namespace().unwrap(), widget.name_any()));
            std::future::ready(Ok(Action::await_change()))
        }
    }
}

/// Waits until each of two members holds a shard and stands by for the other's. Returns them by shard.
pub async fn settled<'a>(plane: &ControlPlane, mut members: [&'a Member; 2]) -> [&'a Member; 2] {
    eventually("the ring has settled", async || {
        plane.rig("default", "widgets").settled(2).await.map_err(|error| error.to_string())?;
        equal(members.map(|member| member.held().len()), [1, 1])
    })
    .await;
    members.sort_by_key(|member| dogwatch::shard_of(member.held()[0], 2));
    members
}

pub fn assert_one_writer(plane: &ControlPlane) {
    plane.ledger("widgets", 2).unwrap().assert_single_writer();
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
    pub name: String,
    pub handle: Handle,
    pub client: Client,
    pub proxy: Proxy,
    pub user: User,
    routes: Router,
    shutdown: CancellationToken,
    running: AbortOnDropHandle<Result<(), dogwatch::Error>>,
    _grants: Vec<Grant>,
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
        let register = |ring: &Ring| {
            register(ring);
            vec![Rights::all()]
        };
        Self::start_with_rights(plane, user, settings, register).await
    }

    /// `register` returns the rights that it gets.
    pub async fn start_with_rights(
        plane: &ControlPlane,
        user: &str,
        settings: Settings,
        register: impl FnOnce(&Ring) -> Vec<Rights>,
    ) -> Self {
        let (name, user) = (user.to_owned(), plane.user(user).await.unwrap());
        let proxy = user.proxy().unwrap();
        let (ring, mut _grants) = (Ring::new(settings, proxy.config()).unwrap(), Vec::new());
        for rights in register(&ring) {
            _grants.push(user.grant(rights).await.unwrap());
        }
        let routes = Router::new().route("/own", axum::routing::get("mine")).merge(ring.admin_routes());
        let (handle, client, shutdown) = (ring.handle(), ring.client(), CancellationToken::new());
        let running =
            AbortOnDropHandle::new(tokio::spawn(ring.run_until(shutdown.clone().cancelled_owned())));
        Self { name, handle, client, proxy, user, routes, shutdown, running, _grants }
    }

    pub fn held(&self) -> Vec<&'static str> {
        NAMESPACES.into_iter().filter(|namespace| self.handle.tenure(namespace).is_some()).collect()
    }

    pub async fn holds(&self, count: usize) {
        eventually(&format!("{} holds {count} shards", self.name), async || equal(self.held().len(), count))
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

    pub fn has_ended(&self) -> bool {
        self.running.is_finished()
    }

    pub fn forbid(&self, resource: &str) -> Rule {
        let rule = self.proxy.inject_now(Requests::watches().resource(resource), Fault::Forbidden);
        self.proxy.reset_watches();
        rule
    }

    pub async fn stop(self) {
        self.shutdown.cancel();
        self.running.await.unwrap().unwrap();
    }
}

/// Registers the plain widget controller.
pub fn widgets(ring: &Ring) {
    ring.controller::<Widget>(all()).reconcile(serve, retry, Arc::new(ring.client()));
}
