//! Breaks one replica or its watches, and prints what follows, as seen from outside.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use dogwatch::inspect::RingStatus;
use dogwatch::testbed::{Fault, Replica, Requests};
use tokio::time::{sleep, timeout};

use super::cluster::{Cluster, LEASE_PERIOD};
use super::timeline::{POLL_PERIOD, Timeline};
use crate::cli::output::{GOOD, PLAIN, WARN, count};
use crate::cli::ring_state;

/// The time from the fault until others hold the victim's shards and have served work made meanwhile. With no `fault`
/// for its watches, it is killed.
pub async fn measure(
    cluster: &Cluster,
    victim: &Replica,
    fault: Option<Fault>,
    number: u32,
) -> anyhow::Result<Duration> {
    let ring = cluster.status().await?;
    let held = ring.shards.iter().filter(|shard| ring_state::live_holder(shard) == Some(&victim.name));
    let shards: Vec<_> = held.map(|shard| shard.index).collect();
    let namespaces = cluster.namespaces_in(&ring, &shards);
    let notebook = format!("during-fault-{number}");

    let timeline = Timeline::begin();
    let mut seen = Takeover { victim: &victim.name, unmoved: shards, noticed: false };
    match fault {
        Some(fault) => _ = victim.proxy.inject_now(Requests::watches().except_leases(), fault),
        None => victim.process.kill(),
    }
    let takeover = async {
        cluster.create_notebooks(&notebook, &namespaces).await?;
        timeline.print(
            PLAIN,
            &format!("users create {} in its namespaces", count(namespaces.len(), "Notebook")),
        )?;
        loop {
            let mut survivors =
                cluster.replicas.iter().filter(|it| fault.is_some() || it.name != victim.name);
            survivors.try_for_each(|replica| replica.process.ensure_running())?;
            seen.follow(&timeline, &cluster.status().await?)?;
            if seen.unmoved.is_empty() && cluster.count_served(&notebook).await? == namespaces.len() {
                return timeline
                    .print(GOOD, &format!("all {} new Notebooks have their StatefulSets", namespaces.len()));
            }
            sleep(POLL_PERIOD).await;
        }
    };
    let outcome = timeout(LEASE_PERIOD, takeover).await.ok();
    outcome.with_context(|| format!("the takeover from {} took over {LEASE_PERIOD:?}", victim.name))?
}

struct Takeover<'a> {
    victim: &'a str,
    unmoved: Vec<u16>,
    noticed: bool,
}

impl Takeover<'_> {
    /// Tells what has changed on the Leases.
    fn follow(&mut self, timeline: &Timeline, ring: &RingStatus) -> anyhow::Result<()> {
        let member = ring.members.iter().find(|member| member.identity == self.victim);
        let shards: Vec<_> = ring.shards.iter().filter(|it| self.unmoved.contains(&it.index)).collect();
        let on_shards = shards
            .iter()
            .filter(|it| ring_state::live_holder(it) == Some(self.victim))
            .flat_map(|it| &it.faults);
        let fault = on_shards.chain(member.into_iter().flat_map(|member| &member.faults)).next();
        if let Some(fault) = fault.filter(|_| !self.noticed) {
            self.noticed = true;
            timeline.print(WARN, &format!("{} reports: {fault}", self.victim))?;
        }

        let mut taken: BTreeMap<&str, Vec<u16>> = BTreeMap::new();
        for shard in shards {
            if let Some(holder) = ring_state::live_holder(shard).filter(|holder| *holder != self.victim) {
                taken.entry(holder).or_default().push(shard.index);
            }
        }
        for (holder, shards) in taken {
            self.unmoved.retain(|shard| !shards.contains(shard));
            timeline.print(PLAIN, &format!("{holder} takes {}", ring_state::shard_list(&shards)))?;
        }
        Ok(())
    }
}
