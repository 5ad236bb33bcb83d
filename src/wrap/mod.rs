//! An unmodified operator as a ring's work: this process is its parent and its API server.
//!
//! `child` starts and ends the operator's process, `proxy` answers its requests, and `work` tells the ring
//! whether the process and its watches work. Their common state is in `shared`.

mod child;
mod container_probe;
mod encoding;
mod errors;
mod experience;
mod failures;
mod instance;
mod login;
mod page;
mod policy;
mod probe;
mod problems;
mod protobuf;
mod proving;
mod proxy;
mod readiness;
mod refusal;
mod shared;
mod status;
mod usual;
mod watched;
mod watchers;
mod work;

use std::net::SocketAddr;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub use self::child::{ACCOUNT_DIR, GUARD_COMMAND, guard};
use self::child::{Access, Supervisor};
pub use self::container_probe::{ContainerProbe, Probes};
pub use self::login::{PodAccount, SERVICE_NAMES};
use self::shared::Shared;
pub use self::shared::WrapOptions;
use self::work::Wrapped;
use crate::observe::{admin, admin_port};
use crate::ring::{self, NamedTask, Replica};
use crate::runtime::signals::termination;
use crate::{Error, Settings};

/// One replica of `dogwatch wrap`.
pub struct Wrapper {
    settings: Settings,
    shared: Arc<Shared>,
    supervisor: Supervisor,
    tasks: Vec<NamedTask>,
    admin_addr: SocketAddr,
}

impl Wrapper {
    /// Opens its ports and writes the operator's credentials. Nothing is sent to the API server yet.
    ///
    /// # Errors
    /// If a setting cannot work, or a port, a file or a process cannot be had.
    pub fn new(settings: Settings, config: kube::Config, options: WrapOptions) -> Result<Self, Error> {
        let namespace = config.default_namespace.clone();
        let replica = Arc::new(Replica::new(&settings, config)?);
        let (admin_addr, admin_listener) = admin_port::listen(settings.admin_addr)?;
        let (access, listeners) = Access::new(namespace, options.account.clone())?;
        let routes = admin::routes(Arc::clone(&replica.status));
        let shared = Arc::new(Shared::new(replica, options, settings.shard_count() > 1));
        let supervisor = Supervisor::new(Arc::clone(&shared), access)?;
        let tasks: Vec<NamedTask> = vec![
            ("admin".into(), Box::pin(admin_port::serve(admin_listener, routes))),
            ("proxy".into(), Box::pin(proxy::serve(listeners, settings.clone(), Arc::clone(&shared)))),
        ];
        Ok(Self { settings, shared, supervisor, tasks, admin_addr })
    }

    /// Where the admin routes are served.
    #[must_use]
    pub fn admin_addr(&self) -> SocketAddr {
        self.admin_addr
    }

    /// Takes part in the ring until SIGTERM or Ctrl-C, or until its container must be restarted. Returns
    /// the exit code of the operator that was ended then, as a shell would give it, or zero if none ran.
    ///
    /// # Errors
    /// If the ring turns out to be sharded and this replica was not told to be, or to be another operator's.
    pub async fn run(self) -> Result<u8, Error> {
        let Self { settings, shared, mut supervisor, tasks, .. } = self;
        let (signal, leaving, left) = (termination()?, CancellationToken::new(), CancellationToken::new());
        let finished = CancellationToken::new();
        let shutdown = async {
            tokio::select! {
                () = signal => {}
                () = shared.refused_ring.cancelled() => {}
                () = finished.cancelled() => {}
            }
            // The replica keeps its Leases, and serves the operator's requests, until that has finished.
            leaving.cancel();
            finished.cancelled().await;
        };
        let (work, ring) = (Box::new(Wrapped::new(Arc::clone(&shared))), settings.ring.clone());
        let membership = async {
            let _left = left.clone().drop_guard();
            ring::run(Arc::clone(&shared.replica), settings, work, tasks, shutdown).await
        };
        let supervision = async {
            let _finished = finished.clone().drop_guard();
            supervisor.run(&leaving, &left).await
        };
        let (joined, code) = tokio::join!(membership, supervision);
        supervisor.linger().await;
        joined?;
        match shared.unwanted_shards() {
            None if shared.refused_ring.is_cancelled() => Err(Error::Setting {
                setting: "ring name",
                problem: format!(
                    "another command is at work in the ring {ring}, and only one of the two would run; give \
                     this operator a --ring of its own, or pass --ring {ring} if it is the same one"
                ),
            }),
            None => Ok(code),
            Some(shards) => Err(Error::Setting {
                setting: "shard count",
                problem: format!(
                    "the ring {ring} has {shards} shards, which would hide namespaces from the operator; give \
                     it a --ring of its own, or stop every replica and delete the ring's Leases"
                ),
            }),
        }
    }
}
