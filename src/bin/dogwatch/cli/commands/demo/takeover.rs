//! Breaks one replica's watches and narrates what follows, as seen from outside.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use dogwatch::{
    inspect::RingStatus,
    testbed::{Fault, Requests},
};
use tokio::time::{sleep, timeout};

use super::{
    LEASE_PERIOD,
    stage::{Replica, Stage},
    story::{POLL_PERIOD, Story},
};
use crate::cli::{
    health,
    output::{GOOD, PLAIN, WARN, count},
};

/// The time from the fault until others hold the victim's shards and have served work made meanwhile.
pub async fn measure(stage: &Stage, victim: &Replica, fault: Fault, act: u32) -> anyhow::Result<Duration> {
    let ring = stage.status().await?;
    let held = ring.shards.iter().filter(|shard| health::server(shard) == Some(victim.name));
    let shards: Vec<_> = held.map(|shard| shard.index).collect();
    let namespaces = stage.namespaces_in(&ring, &shards);
    let notebook = format!("during-fault-{act}");

    let story = Story::begin();
    let mut progress = Progress { victim: victim.name, unmoved: shards, noticed: false };
    victim.proxy.inject(Requests::watches(), fault);
    if fault == Fault::Forbidden {
        // Rights are checked only when a watch opens: one that is open would go on delivering.
        victim.proxy.reset_watches();
    }
    let takeover = async {
        stage.create_notebooks(&notebook, &namespaces).await?;
        story.tell(
            PLAIN,
            &format!("users create {} in its namespaces", count(namespaces.len(), "Notebook")),
        )?;
        loop {
            stage.ensure_replicas_run()?;
            progress.follow(&story, &stage.status().await?)?;
            if progress.unmoved.is_empty() && stage.count_served(&notebook).await? == namespaces.len() {
                return story
                    .tell(GOOD, &format!("all {} new Notebooks have their StatefulSets", namespaces.len()));
            }
            sleep(POLL_PERIOD).await;
        }
    };
    let outcome = timeout(LEASE_PERIOD, takeover).await.ok();
    outcome.with_context(|| format!("the takeover from {} took over {LEASE_PERIOD:?}", victim.name))?
}

struct Progress {
    victim: &'static str,
    unmoved: Vec<u16>,
    noticed: bool,
}

impl Progress {
    /// Tells what has changed on the Leases.
    fn follow(&mut self, story: &Story, ring: &RingStatus) -> anyhow::Result<()> {
        let member = ring.members.iter().find(|member| member.identity == self.victim);
        let shards: Vec<_> = ring.shards.iter().filter(|it| self.unmoved.contains(&it.index)).collect();
        let on_shards =
            shards.iter().filter(|it| health::server(it) == Some(self.victim)).flat_map(|it| &it.faults);
        let fault = on_shards.chain(member.into_iter().flat_map(|member| &member.faults)).next();
        if let Some(fault) = fault.filter(|_| !self.noticed) {
            self.noticed = true;
            story.tell(WARN, &format!("{} reports: {fault}", self.victim))?;
        }

        let mut taken: BTreeMap<&str, Vec<u16>> = BTreeMap::new();
        for shard in shards {
            if let Some(holder) = health::server(shard).filter(|holder| *holder != self.victim) {
                taken.entry(holder).or_default().push(shard.index);
            }
        }
        for (holder, shards) in taken {
            self.unmoved.retain(|shard| !shards.contains(shard));
            story.tell(PLAIN, &format!("{holder} takes {}", health::shard_list(&shards)))?;
        }
        Ok(())
    }
}
