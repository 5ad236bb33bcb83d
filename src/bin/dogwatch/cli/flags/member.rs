//! The flags by which a replica joins its ring, whatever its work.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use dogwatch::Settings;

use super::names;
use crate::operator;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Ring")]
pub struct MemberFlags {
    /// This replica's name, unique in the ring [default: the host's name]
    #[arg(long, env = "DOGWATCH_IDENTITY", value_name = "NAME")]
    pub identity: Option<String>,

    /// The name shared by the replicas that split the work, and the prefix of their Leases
    #[arg(long, env = "DOGWATCH_RING", value_name = "NAME", default_value = "dogwatch")]
    pub ring: String,

    /// Where the ring keeps its Leases [default: the pod's or the context's namespace]
    #[arg(long, env = "DOGWATCH_LEASE_NAMESPACE", value_name = "NAMESPACE", value_parser = names::label)]
    pub lease_namespace: Option<String>,

    /// How many shards the ring is to have, once every replica asks for that [default: 12 for a new ring]
    #[arg(long, env = "DOGWATCH_SHARDS", value_name = "COUNT")]
    pub shards: Option<u16>,

    /// The longest that a faulty replica keeps a shard from a healthy one, 5s to 5m
    #[arg(long, env = "DOGWATCH_LEASE_DURATION", value_name = "DURATION", default_value = "15s")]
    #[arg(value_parser = operator::text::values::duration)]
    pub lease_duration: Duration,

    /// How long a successor waits after a crash, 2s to four fifths of the lease duration [default: 2s]
    #[arg(long, env = "DOGWATCH_PERMIT", value_name = "DURATION", value_parser = operator::text::values::duration)]
    permit: Option<Duration>,

    /// How many other replicas keep each shard cached, 0 to 2
    #[arg(long, env = "DOGWATCH_STANDBYS", value_name = "COUNT", default_value_t = 1)]
    standbys: u8,

    /// This replica's zone, so that a shard's standby is in another
    #[arg(long, env = "DOGWATCH_ZONE", value_name = "NAME")]
    zone: Option<String>,

    /// This replica's node, so that a shard's standby is on another
    #[arg(long, env = "DOGWATCH_NODE", value_name = "NAME")]
    node: Option<String>,

    /// A directory that outlasts a restart, so that the replica need not wait for its old permit
    #[arg(long, env = "DOGWATCH_STATE_DIR", value_name = "DIRECTORY")]
    state_dir: Option<PathBuf>,

    /// The leader-election Lease of the operator being replaced; nothing is served while it holds it
    #[arg(long, env = "DOGWATCH_PREDECESSOR_LEASE", value_name = "NAMESPACE/NAME", value_parser = names::object)]
    pub predecessor_lease: Option<(String, String)>,

    /// Where to serve /livez, /readyz, /metrics and /shards
    #[arg(long, env = "DOGWATCH_ADMIN_ADDR", value_name = "IP:PORT", default_value = "0.0.0.0:8080")]
    #[arg(value_parser = dogwatch::settings::typed::socket_address)]
    pub admin_addr: SocketAddr,
}

impl MemberFlags {
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::new(&self.ring)
            .standbys(self.standbys)
            .lease_duration(self.lease_duration)
            .admin_addr(self.admin_addr)
            .zone(self.zone.clone().unwrap_or_default())
            .node(self.node.clone().unwrap_or_default());
        if let Some(shards) = self.shards {
            settings = settings.shards(shards);
        }
        if let Some(permit) = self.permit {
            settings = settings.permit(permit);
        }
        if let Some(directory) = &self.state_dir {
            settings = settings.state_dir(directory);
        }
        if let Some(identity) = &self.identity {
            settings = settings.identity(identity);
        }
        if let Some(namespace) = &self.lease_namespace {
            settings = settings.lease_namespace(namespace);
        }
        if let Some((namespace, name)) = &self.predecessor_lease {
            settings = settings.predecessor_lease(namespace, name);
        }
        settings
    }

    /// For logs and traces.
    pub fn name(&self) -> String {
        self.identity.clone().unwrap_or_else(|| gethostname::gethostname().display().to_string())
    }

    /// Names the flag, if the error is about its port.
    pub fn blame(&self, error: dogwatch::Error) -> anyhow::Error {
        match error {
            dogwatch::Error::Listen { addr, cause, .. } if addr == self.admin_addr => {
                anyhow::anyhow!("cannot listen on --admin-addr {addr}: {cause}")
            }
            other => other.into(),
        }
    }
}
