//! A ring under test: its replicas, whether it has settled, and who wrote what. Who holds a shard is
//! learnt through [`inspect`], so nothing here depends on how a ring stores that.

mod ledger;
mod replica;

use std::time::Duration;

pub use self::ledger::{Ledger, Term};
pub use self::replica::Replica;
use super::ControlPlane;
use super::error::{Error, Result};
use super::wait::{call, retry};
use crate::inspect::{self, RingName, RingStatus, Shard};
use crate::shard_of;

/// One ring on a control plane, as a test sees it from outside.
#[derive(Clone, Debug)]
pub struct Rig<'a> {
    plane: &'a ControlPlane,
    ring: RingName,
}

impl ControlPlane {
    /// The ring `ring`, whose Leases are in `namespace`. It need not exist yet.
    pub fn rig(&self, namespace: &str, ring: &str) -> Rig<'_> {
        Rig { plane: self, ring: RingName { namespace: namespace.into(), name: ring.into() } }
    }
}

impl Rig<'_> {
    /// What its Leases say now.
    pub async fn status(&self) -> Result<RingStatus> {
        let RingName { namespace, name } = &self.ring;
        call("read the ring's Leases", inspect::status(&self.plane.client(), namespace, name)).await
    }

    /// Its status, if it has settled: it has this many members, all of them healthy and with even
    /// shares, and every shard is served and has its standbys ready. Otherwise the error says what is lacking.
    pub async fn settled(&self, members: usize) -> Result<RingStatus> {
        let ring = self.status().await?;
        match lacking(&ring, members) {
            None => Ok(ring),
            Some(lack) => Err(Error::new(format!("{lack}: {ring:?}"))),
        }
    }

    /// Waits up to two minutes until it has [settled](Self::settled) with these replicas as its members.
    /// If one of them ends meanwhile, the error quotes its log.
    pub async fn settle(&self, replicas: &[Replica]) -> Result<RingStatus> {
        let processes: Vec<_> = replicas.iter().map(|replica| &replica.process).collect();
        retry("the ring to settle", &processes, || async {
            // Each look is a LIST, and takes processor time from replicas that are starting.
            tokio::time::sleep(Duration::from_millis(200)).await;
            self.settled(replicas.len()).await
        })
        .await
    }
}

fn lacking(ring: &RingStatus, members: usize) -> Option<&'static str> {
    let shards = || ring.shards.iter().filter(|shard| shard.in_scope);
    let shares = || ring.members.iter().map(|member| member.shards.len());
    let has_its_standbys = |shard: &Shard| {
        let others = ring.members.iter().filter(|member| shard.holder.as_ref() != Some(&member.identity));
        let wishes = others.map(|member| usize::from(member.standbys_wanted)).filter(|&wish| wish > 0);
        // A shard cannot have more standbys than there are replicas willing to be one.
        let wanted = wishes.clone().min().unwrap_or(0).min(wishes.count());
        shard.standbys.len() == wanted && shard.standbys.iter().all(|standby| standby.ready)
    };
    if ring.shard_count == 0 || ring.members.len() != members {
        Some("the members are not those expected")
    } else if !ring.members.iter().all(|member| member.live && member.eligible && !member.draining) {
        Some("a member is gone, on probation or draining")
    } else if shards().any(|shard| shard.expired || !shard.faults.is_empty()) {
        Some("a shard has expired or has a fault")
    } else if shares().sum::<usize>() != shards().count() {
        Some("a shard has no member as its holder")
    } else if shares().max() > shares().min().map(|least| least + 1) {
        Some("the shares are uneven")
    } else if !shards().all(has_its_standbys) {
        Some("the standbys are not filled")
    } else {
        None
    }
}

/// The first of `prefix-0`, `prefix-1` and so on that is in `shard`, of `shards` in all.
pub fn name_in_shard(prefix: &str, shard: u16, shards: u16) -> String {
    let mut names = (0..1_000_000).map(|number| format!("{prefix}-{number}"));
    names.find(|name| shard_of(name, shards) == shard).unwrap_or_default()
}
