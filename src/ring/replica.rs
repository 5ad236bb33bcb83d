//! This process's means of acting on its shards.

use std::sync::Arc;

use super::events::EventPoster;
use crate::client::Context;
use crate::gate::{Gate, GatedClient, Rights, Tenure};
use crate::lease::api::etcd_read_path;
use crate::observe::{ReplicaState, Status};
use crate::{Error, Settings};

pub(crate) struct Replica {
    pub(crate) context: Arc<Context>,
    pub(crate) gate: Arc<Gate>,
    pub(crate) client: GatedClient,
    pub(crate) events: EventPoster,
    pub(crate) status: Arc<Status>,
    pub(super) rights: Arc<Rights>,
    pub(crate) lease_namespace: String,
}

impl Replica {
    pub(crate) fn new(settings: &Settings, config: kube::Config) -> Result<Self, Error> {
        let lease_namespace = settings.lease_namespace.as_ref().unwrap_or(&config.default_namespace).clone();
        settings.clone().lease_namespace(&lease_namespace).check()?;
        tokio::runtime::Handle::try_current()
            .map_err(|_| Error::Process("a ring needs a Tokio runtime".into()))?;

        let context =
            Arc::new(Context::new(settings, etcd_read_path(&lease_namespace, &settings.ring), config)?);
        let (gate, rights) =
            (Arc::new(Gate::new(context.timing())), Arc::new(Rights::new(Arc::clone(&context))));
        let client = GatedClient::new(Arc::clone(&context), Arc::clone(&gate), Arc::clone(&rights));
        let events = EventPoster::new(settings, client.clone(), context.transport.pool());
        let state = {
            let (context, gate) = (Arc::clone(&context), Arc::clone(&gate));
            move || ReplicaState {
                timing: context.timing(),
                shard_count: context.shard_count.get().copied(),
                held: gate.held(),
                broken_task: context.supervisor.fault().map(str::to_owned),
                stale_credentials: context.transport.reason_to_restart(),
            }
        };
        let status = Arc::new(Status::new(settings, Arc::clone(&context.metrics), Box::new(state)));
        Ok(Self { context, gate, client, events, status, rights, lease_namespace })
    }

    /// `home` is a namespace, or the name of a cluster-scoped object.
    pub(crate) fn tenure(&self, home: &str) -> Option<Tenure> {
        self.gate.tenure(self.context.shard_of(home)?)
    }
}
