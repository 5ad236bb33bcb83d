//! [`Ring`], the one place where a ring and its controllers are joined.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::controller::{Cache, ControllerBuilder, Hook, Registry, Rules, Watch, Watchable};
use crate::gate::Tenure;
use crate::observe::{admin, admin_port};
use crate::ring::{self, Replica};
use crate::runtime::signals::termination;
use crate::{Error, Settings};

/// One replica's membership of a ring. Describe its controllers, then [`run`](Self::run) it; the
/// [crate's front page](crate) has an example.
pub struct Ring {
    settings: Settings,
    replica: Arc<Replica>,
    client: kube::Client,
    registry: Registry,
}

/// What a running [`Ring`] can be asked.
#[derive(Clone)]
pub struct Handle(Arc<Replica>);

impl Ring {
    /// Checks the settings and sets up the client. Nothing is sent to the API server yet.
    ///
    /// # Errors
    /// If a setting or the client's configuration cannot work, or there is no Tokio runtime.
    pub fn new(settings: Settings, config: kube::Config) -> Result<Self, Error> {
        let default_namespace = config.default_namespace.clone();
        let replica = Arc::new(Replica::new(&settings, config)?);
        let client = replica.client.for_kube(&default_namespace);
        Ok(Self { registry: Registry::new(Arc::clone(&replica))?, settings, replica, client })
    }

    /// The client for reconcilers. It sends a write only while this replica holds the shard: inside
    /// a reconcile that of the reconciled object, elsewhere that of the write's target. Otherwise the
    /// write fails with [`NotOwner`](crate::NotOwner).
    ///
    /// An exec, an attach or a port-forward needs the shard too, and is cut when the shard is lost.
    ///
    /// Every request has a deadline. A read is retried after a 429, a 503 or a 504. A write is sent again
    /// only if its short deadline made a busy API server drop it from its queue, unread.
    #[must_use]
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Starts describing a controller of `K`. If that kind is not installed, the controller waits
    /// until it is.
    pub fn controller<K: Watchable>(&self, watch: impl Into<Watch<K>>) -> ControllerBuilder<'_, K> {
        ControllerBuilder::new(&self.registry, &watch.into())
    }

    /// A reader of the objects of `watch`. It shares its feed with the controllers that name the same
    /// watch. If none does, the feed counts as one of every controller.
    pub fn cache<K: Watchable>(&self, watch: impl Into<Watch<K>>) -> Cache<K> {
        self.registry.cache(watch.into())
    }

    /// Runs `task` for as long as the ring runs. If it ends, panics or blocks its thread, the replica
    /// gives up its shards and fails `/livez`.
    pub fn spawn(&self, name: &str, task: impl Future<Output = ()> + Send + 'static) {
        self.registry.add_task(name.to_owned(), Box::pin(task));
    }

    /// Runs `task` on exactly one replica, the holder of shard 0, as [`Tenure::run`] does: its writes go
    /// under that tenure, and it is dropped when that ends. The next holder starts it afresh, once the
    /// caches that are kept [everywhere](Watch::everywhere) have caught up. Other caches may be partial.
    ///
    /// It may end. If it panics or blocks its thread, the replica gives up its shards and fails `/livez`.
    ///
    /// ```
    /// # async fn collect_garbage(_: &kube::Client) {}
    /// # fn register(ring: &dogwatch::Ring) {
    /// let client = ring.client();
    /// ring.spawn_singleton("garbage collector", move || {
    ///     let client = client.clone();
    ///     async move {
    ///         loop {
    ///             collect_garbage(&client).await;
    ///             tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    ///         }
    ///     }
    /// });
    /// # }
    /// ```
    pub fn spawn_singleton<Task>(&self, name: &str, task: impl Fn() -> Task + Send + Sync + 'static)
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        self.registry.add_singleton(name.to_owned(), Box::new(move || Box::pin(task())));
    }

    /// Calls `hook` when this replica has gained a shard, before the first reconcile there. It must not
    /// block or panic; start longer work with [`Tenure::run`].
    ///
    /// ```
    /// # async fn poll_cloud(_shard: u16) {}
    /// # fn register(ring: &dogwatch::Ring) {
    /// ring.on_gain(|tenure| _ = tokio::spawn(tenure.clone().run(poll_cloud(tenure.shard()))));
    /// ring.on_loss(|shard| println!("shard {shard} has gone"));
    /// # }
    /// ```
    pub fn on_gain(&self, hook: impl Fn(&Tenure) + Send + Sync + 'static) {
        self.registry.add_hook(Hook::Gain(Box::new(hook)));
    }

    /// Calls `hook` when a tenure that [`on_gain`](Self::on_gain) was told of has ended, and before it
    /// is told of the shard's next. Another replica may be at work there already.
    pub fn on_loss(&self, hook: impl Fn(u16) + Send + Sync + 'static) {
        self.registry.add_hook(Hook::Loss(Box::new(hook)));
    }

    /// The rights that the ring needs, with the watches that have been described so far.
    ///
    /// ```
    /// # use k8s_openapi::api::rbac::v1::ClusterRole;
    /// fn cluster_role(ring: &dogwatch::Ring) -> ClusterRole {
    ///     ClusterRole { rules: Some(ring.rules().cluster), ..ClusterRole::default() }
    /// }
    /// ```
    #[must_use]
    pub fn rules(&self) -> Rules {
        self.registry.rules(&self.settings)
    }

    /// Serves the [admin routes](Self::admin_routes) at [`Settings::admin_addr`] while the ring runs, and
    /// returns the address that it got.
    ///
    /// ```
    /// # async fn run(ring: dogwatch::Ring) -> Result<(), dogwatch::Error> {
    /// ring.serve_admin()?;
    /// ring.run().await
    /// # }
    /// ```
    ///
    /// # Errors
    /// If the address cannot be listened on.
    pub fn serve_admin(&self) -> Result<SocketAddr, Error> {
        let (bound, listener) = admin_port::listen(self.settings.admin_addr)?;
        self.spawn("admin", admin_port::serve(listener, self.admin_routes()));
        Ok(bound)
    }

    /// Adds what `render` returns, in Prometheus's text format, to each answer of `/metrics`.
    pub fn extend_metrics(&self, render: impl Fn() -> String + Send + Sync + 'static) {
        self.replica.status.extend_metrics(Box::new(render));
    }

    /// `/livez`, `/healthz`, `/readyz`, `/metrics` and `/shards`, to serve or to merge with your own.
    ///
    /// ```
    /// # async fn serve(ring: &dogwatch::Ring) -> std::io::Result<()> {
    /// let listener = tokio::net::TcpListener::bind("0.0.0.0:8080").await?;
    /// tokio::spawn(axum::serve(listener, ring.admin_routes()).into_future());
    /// # Ok(()) }
    /// ```
    pub fn admin_routes(&self) -> axum::Router {
        admin::routes(Arc::clone(&self.replica.status))
    }

    /// A handle that outlives the call of [`run`](Self::run).
    #[must_use]
    pub fn handle(&self) -> Handle {
        Handle(Arc::clone(&self.replica))
    }

    /// Takes part in the ring until SIGTERM or Ctrl-C, then hands its shards over within 5 seconds.
    ///
    /// # Errors
    /// Only at the start: if a controller cannot run as it was described, or signals cannot be caught.
    pub async fn run(self) -> Result<(), Error> {
        self.run_until(termination()?).await
    }

    /// Like [`run`](Self::run), but leaves when `shutdown` completes.
    ///
    /// # Errors
    /// Only at the start, if a controller cannot run as it was described.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let (controllers, tasks) = self.registry.close(&self.settings)?;
        let finished = controllers.finished();
        let shutdown = async {
            tokio::select! {
                () = shutdown => {}
                () = finished => {}
            }
        };
        ring::run(self.replica, self.settings, Box::new(controllers), tasks, shutdown).await
    }
}

impl Handle {
    /// The tenure under which this replica serves `namespace` now, if it does. For a cluster-scoped
    /// object, pass its name.
    #[must_use]
    pub fn tenure(&self, namespace: &str) -> Option<Tenure> {
        self.0.tenure(namespace)
    }

    /// Says that a pod in `namespace` which should answer at `address`, a host and a port, has not. `node` is the
    /// pod's, or empty if the address is not a pod's.
    ///
    /// If this replica cannot connect there and another can, this one is cut off, and gives up its shards. If
    /// it can, or none can, nothing moves.
    ///
    /// ```
    /// # fn after_a_timeout(handle: &dogwatch::Handle) {
    /// handle.report_unreachable("team-a", "10.0.3.7:5432", "worker-2");
    /// # }
    /// ```
    pub fn report_unreachable(&self, namespace: &str, address: &str, node: &str) {
        if let Some(tenure) = self.0.tenure(namespace) {
            self.0.rights.suspect_route(tenure.shard(), namespace, address, node);
        }
    }

    /// Whether `/readyz` would succeed.
    #[must_use]
    pub fn is_ready(&self) -> bool {
        self.0.status.readiness().iter().all(|(_, problem)| problem.is_none())
    }
}
