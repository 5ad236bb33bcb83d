//! Slows every write down with a hanging webhook, and prints how the ring carries on.

use std::time::Duration;

use anyhow::{Context, ensure};
use dogwatch::inspect::RingStatus;
use tokio::time::{sleep, timeout};

use super::cluster::{Cluster, LEASE_PERIOD};
use super::timeline::{POLL_PERIOD, Timeline};
use crate::cli::output::{GOOD, PLAIN, WARN, count};

pub const HANG: Duration = Duration::from_secs(3);
const NOTEBOOK: &str = "during-webhook";
const DEADLINE: Duration = LEASE_PERIOD.saturating_mul(2);

/// The time from the creation of a Notebook in every namespace until all are served.
pub async fn measure(cluster: &Cluster) -> anyhow::Result<Duration> {
    let before = cluster.status().await?;
    let webhook = cluster.plane.hanging_webhook(&["*"], HANG).await?;
    let timeline = Timeline::begin();
    let both = async { tokio::try_join!(serve(cluster, &timeline), watch_ring(cluster, &timeline, &before)) };
    let outcome = timeout(DEADLINE, both).await.ok();
    let (wait, ()) =
        outcome.with_context(|| format!("the ring did not adapt to the webhook within {DEADLINE:?}"))??;
    ensure_unmoved(&before, &cluster.status().await?)?;
    timeline.print(GOOD, "no shard has moved, and every Lease has been renewed through the webhook")?;
    webhook.lift().await?;
    Ok(wait)
}

async fn serve(cluster: &Cluster, timeline: &Timeline) -> anyhow::Result<Duration> {
    let total = cluster.namespaces.len();
    cluster.create_notebooks(NOTEBOOK, &cluster.namespaces).await?;
    let created = timeline.print(PLAIN, &format!("users have created {}", count(total, "Notebook")))?;
    cluster.until_served(NOTEBOOK).await?;
    Ok(timeline.print(GOOD, &format!("all {total} new Notebooks have their StatefulSets"))? - created)
}

/// A Lease that could not be renewed through the webhook would run out within a lease period, so this watches
/// for that long.
async fn watch_ring(cluster: &Cluster, timeline: &Timeline, before: &RingStatus) -> anyhow::Result<()> {
    let mut noticed = false;
    loop {
        cluster.ensure_replicas_run()?;
        let ring = cluster.status().await?;
        ensure_unmoved(before, &ring)?;
        if let Some(slowness) = ring.slowness.as_ref().filter(|it| it.write_seconds > 0.0 && !noticed) {
            noticed = true;
            timeline.print(WARN, &format!("status says: {slowness}"))?;
        }
        if noticed && timeline.elapsed() > LEASE_PERIOD && ring.shards.iter().all(|shard| !shard.expired) {
            return Ok(());
        }
        sleep(POLL_PERIOD).await;
    }
}

fn ensure_unmoved(before: &RingStatus, now: &RingStatus) -> anyhow::Result<()> {
    for (before, now) in before.shards.iter().zip(&now.shards) {
        ensure!(before.holder == now.holder, "shard {} moved while the webhook hung", now.index);
    }
    Ok(())
}
