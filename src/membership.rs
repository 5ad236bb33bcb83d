//! The ring: replicas that share out shards by Leases.

pub(crate) mod board;
mod driver;
pub(crate) mod machine;
mod narrator;
mod placement;
#[cfg(test)]
mod sim;
mod traces;
mod watchers;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;

use self::board::Board;
use self::driver::Driver;
use self::machine::Machine;
use self::narrator::Narrator;
use self::watchers::Watchers;
use crate::clock::{Moment, secs};
use crate::controller::{Catalog, Contents, Estate};
use crate::events::Events;
use crate::gate::{Gate, GatedClient, Rights};
use crate::lease::api::{Leases, RingLeases, etcd_read_path};
use crate::lease::predecessor;
use crate::lease::record::Profile;
use crate::metrics::Metrics;
use crate::site::Site;
use crate::timing::Timing;
use crate::transport::{FeedPool, Transport};
use crate::{Cache, ControllerBuilder, Error, Settings, Tenure, Watch, Watchable};

/// One replica's membership of a ring. Describe its controllers, then [`run`](Self::run) it; the
/// [crate's front page](crate) has an example.
pub struct Ring {
    settings: Settings,
    lease_namespace: String,
    estate: Arc<Estate>,
    rights: Arc<Rights>,
    client: kube::Client,
    catalog: Catalog,
    board: Arc<Board>,
}

/// What a running [`Ring`] can be asked.
#[derive(Clone)]
pub struct Handle(Arc<Board>);

impl Ring {
    /// Checks the settings and sets up the client. Nothing is sent to the API server yet.
    ///
    /// # Errors
    /// If a setting or the client's configuration cannot work, or there is no Tokio runtime.
    pub fn new(settings: Settings, config: kube::Config) -> Result<Self, Error> {
        let default_namespace = config.default_namespace.clone();
        let lease_namespace = settings.lease_namespace.clone().unwrap_or_else(|| default_namespace.clone());
        let settings = settings.lease_namespace(&lease_namespace);
        settings.check()?;
        tokio::runtime::Handle::try_current()
            .map_err(|_| Error::Process("a ring needs a Tokio runtime".into()))?;

        let metrics = Arc::new(Metrics::new().map_err(|error| Error::Process(error.to_string()))?);
        let transport = Transport::new(config, &settings.ring, Arc::clone(&metrics))?;
        let site = Arc::new(Site {
            feed_pool: FeedPool::new(Arc::clone(&transport)),
            etcd_read_path: etcd_read_path(&lease_namespace, &settings.ring),
            transport,
            metrics,
            supervisor: Arc::default(),
            timing: Timing::new(settings.lease_duration).into(),
            revision: Default::default(),
            audit_period: settings.audit_period,
            shard_count: OnceLock::new(),
            news: Default::default(),
            recoveries: AtomicU64::new(0),
            is_restore_suspected: AtomicBool::new(false),
        });
        let (gate, rights) = (Arc::new(Gate::new(site.timing())), Arc::new(Rights::new(Arc::clone(&site))));
        let gated = GatedClient::new(Arc::clone(&site), Arc::clone(&gate), Arc::clone(&rights));
        let client = gated.for_kube(&default_namespace);
        let events =
            Events::new(settings.ring.clone(), settings.identity.clone(), gated, site.transport.pool());
        let estate = Arc::new(Estate { site, gate, events, selected_namespaces: OnceLock::new() });
        let board = Arc::new(Board::new(Arc::clone(&estate), &settings));
        Ok(Self {
            catalog: Catalog::new(Arc::clone(&estate)),
            settings,
            lease_namespace,
            estate,
            rights,
            client,
            board,
        })
    }

    /// The client for reconcilers. It sends a write only while this replica holds the shard: inside
    /// a reconcile that of the reconciled object, elsewhere that of the write's target. Otherwise the
    /// write fails with [`NotOwner`](crate::NotOwner).
    ///
    /// Every request has a deadline. No write is retried; a read is, after a 429 with `Retry-After`.
    #[must_use]
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Starts describing a controller of `K`. If that kind is not installed, the controller waits
    /// until it is.
    pub fn controller<K: Watchable>(&self, watch: impl Into<Watch<K>>) -> ControllerBuilder<'_, K> {
        ControllerBuilder::new(&self.catalog, &watch.into())
    }

    /// A reader of the objects of `watch`. It shares its feed with the controllers that name the same
    /// watch. If none does, the feed counts as one of every controller.
    pub fn cache<K: Watchable>(&self, watch: impl Into<Watch<K>>) -> Cache<K> {
        self.catalog.cache(watch.into())
    }

    /// Runs `task` for as long as the ring runs. If it ends, panics or blocks its thread, the replica
    /// gives up its shards and fails `/livez`.
    pub fn spawn(&self, name: &str, task: impl Future<Output = ()> + Send + 'static) {
        self.catalog.add_task(name.to_owned(), Box::pin(task));
    }

    /// Adds what `render` returns, in Prometheus's text format, to each answer of `/metrics`.
    pub fn extend_metrics(&self, render: impl Fn() -> String + Send + Sync + 'static) {
        self.board.extend_metrics(Box::new(render));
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
        crate::admin::routes(Arc::clone(&self.board))
    }

    /// A handle that outlives the call of [`run`](Self::run).
    #[must_use]
    pub fn handle(&self) -> Handle {
        Handle(Arc::clone(&self.board))
    }

    /// Takes part in the ring until SIGTERM or Ctrl-C, then hands its shards over within 5 seconds.
    ///
    /// # Errors
    /// Only at the start: if a controller cannot be sharded, or signals cannot be caught.
    pub async fn run(self) -> Result<(), Error> {
        let signal =
            termination().map_err(|error| Error::Process(format!("cannot catch signals: {error}")))?;
        self.run_until(signal).await
    }

    /// Like [`run`](Self::run), but leaves when `shutdown` completes.
    ///
    /// # Errors
    /// Only at the start, if a controller cannot be sharded.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { settings, lease_namespace, estate, rights, catalog, board, .. } = self;
        let Contents { kinds, controllers, mut tasks } = catalog.close(&settings)?;
        let Settings { ring, identity, namespaces, .. } = settings;
        let site = Arc::clone(&estate.site);
        board.show(controllers.clone(), kinds.clone());

        tasks.push(("access reviews".into(), Box::pin(Arc::clone(&rights).review_for_ever())));
        let barred = Arc::new(AtomicBool::new(settings.predecessor.is_some()));
        if let Some((namespace, name)) = settings.predecessor {
            let (leases, barred) = (Leases::new(site.transport.pool(), &namespace), Arc::clone(&barred));
            let allow = move |may_work: bool| barred.store(!may_work, Ordering::Relaxed);
            let (site, holder) = (Arc::clone(&site), format!("dogwatch/{lease_namespace}/{ring}"));
            let deadline = move || Moment::now() + site.timing().write_patience() + site.timing().poll_gap();
            let keep = predecessor::keep(leases, name, holder, deadline, allow);
            tasks.push(("predecessor Lease".into(), Box::pin(keep)));
        }

        let random = getrandom::u64().map_err(|error| Error::Process(format!("no randomness: {error}")))?;
        let profile = Profile {
            version: env!("CARGO_PKG_VERSION").into(),
            namespaces: namespaces.clone(),
            selector: settings.namespace_selector,
            controllers: controllers.iter().map(|controller| controller.name().to_owned()).collect(),
            ..Profile::default()
        };
        let leases = Leases::new(site.transport.pool(), &lease_namespace);
        let driver = Driver {
            machine: Machine::new(
                format!("{identity}_{random:016x}").into(),
                profile,
                settings.shards,
                site.timing(),
                Moment::now(),
            ),
            leases: Arc::new(RingLeases::new(leases, ring.clone(), site.timing().period)),
            watchers: Watchers::new(Arc::clone(&estate), rights, controllers, kinds, namespaces),
            narrator: Narrator::new(Arc::clone(&estate), ring, identity, lease_namespace),
            site: Arc::clone(&site),
            board,
            barred,
        };

        let supervisor = &site.supervisor;
        let (leave, left) = (CancellationToken::new(), CancellationToken::new());
        let (driving, has_left) = (driver.run(leave.clone()), left.clone().drop_guard());
        tasks.push((
            "Leases".into(),
            Box::pin(async move {
                driving.await;
                drop(has_left);
                std::future::pending().await
            }),
        ));
        let _tasks: Vec<_> = tasks.into_iter().map(|(name, task)| supervisor.spawn(name, task)).collect();

        let give_up_if_broken = async {
            supervisor.broken().await;
            leave.cancel();
            std::future::pending().await
        };
        tokio::select! {
            () = shutdown => {}
            () = supervisor.look_for_hung_tasks() => {}
            () = give_up_if_broken => {}
        }
        tracing::info!("shutting down: handing over the shards");
        leave.cancel();
        // The machine is done within 5 seconds, unless it is the task that hangs.
        let _ = tokio::time::timeout(secs(5) + crate::clock::millis(300), left.cancelled()).await;
        estate.gate.shut_all();
        Ok(())
    }
}

impl Handle {
    /// The tenure under which this replica serves `namespace` now, if it does. For a cluster-scoped
    /// object, pass its name.
    #[must_use]
    pub fn tenure(&self, namespace: &str) -> Option<Tenure> {
        self.0.estate.tenure(namespace)
    }

    /// Whether `/readyz` would succeed.
    #[must_use]
    pub fn is_ready(&self) -> bool {
        self.0.readiness().iter().all(|(_, problem)| problem.is_none())
    }
}

#[cfg(unix)]
fn termination() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn termination() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
