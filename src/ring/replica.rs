//! This process's means of acting on its shards.

use std::sync::Arc;

use super::events::EventPoster;
use crate::client::Transport;
use crate::feed::Upstream;
use crate::gate::{Gate, GatedClient, Rights, Tenure};
use crate::lease::api::etcd_read_path;
use crate::observe::{Metrics, ReplicaState, Status};
use crate::protocol::Timing;
use crate::runtime::ring_link::RingLink;
use crate::runtime::supervisor::Supervisor;
use crate::{Error, Settings};

pub(crate) struct Replica {
    pub(crate) transport: Arc<Transport>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) ring: Arc<RingLink>,
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) gate: Arc<Gate>,
    pub(crate) client: GatedClient,
    pub(crate) events: EventPoster,
    pub(crate) status: Arc<Status>,
    pub(crate) rights: Arc<Rights>,
    pub(crate) lease_namespace: String,
}

impl Replica {
    pub(crate) fn new(settings: &Settings, config: kube::Config) -> Result<Self, Error> {
        let lease_namespace = settings.lease_namespace.as_ref().unwrap_or(&config.default_namespace).clone();
        settings.clone().lease_namespace(&lease_namespace).check()?;
        tokio::runtime::Handle::try_current()
            .map_err(|_| Error::Process("a ring needs a Tokio runtime".into()))?;

        let metrics = Arc::new(Metrics::new().map_err(|error| Error::Process(error.to_string()))?);
        let transport = Transport::new(config, &settings.ring, Arc::clone(&metrics))?;
        let ring = Arc::new(RingLink::new(Timing::new(settings.lease_duration)));
        let supervisor = Arc::<Supervisor>::default();
        let etcd_read_path = etcd_read_path(&lease_namespace, &settings.ring);
        let upstream = Arc::new(Upstream::new(transport.clone(), ring.clone(), etcd_read_path));
        let gate = Arc::new(Gate::new(settings.lease_duration));
        let rights = Arc::new(Rights::new(transport.clone(), ring.clone(), settings.location.node.clone()));
        let client =
            GatedClient::new(transport.clone(), metrics.clone(), ring.clone(), gate.clone(), rights.clone());
        let events = EventPoster::new(settings, client.clone(), transport.pool());
        let state = {
            let (ring, gate, supervisor, transport) =
                (ring.clone(), gate.clone(), supervisor.clone(), transport.clone());
            move || ReplicaState {
                timing: ring.timing(),
                shard_count: ring.shard_count(),
                held: gate.held(),
                broken_task: supervisor.fault().map(str::to_owned),
                stale_credentials: transport.reason_to_restart(),
            }
        };
        let status = Arc::new(Status::new(settings, Arc::clone(&metrics), Box::new(state)));
        Ok(Self {
            transport,
            metrics,
            supervisor,
            ring,
            upstream,
            gate,
            client,
            events,
            status,
            rights,
            lease_namespace,
        })
    }

    /// `home` is a namespace, or the name of a cluster-scoped object.
    pub(crate) fn tenure(&self, home: &str) -> Option<Tenure> {
        self.gate.tenure(self.ring.shard_of(home)?)
    }
}
