//! Slows every write down with a hanging webhook, and narrates how the ring carries on.

use std::time::Duration;

use anyhow::{Context, ensure};
use dogwatch::inspect::RingStatus;
use tokio::time::{sleep, timeout};

use super::{
    LEASE_PERIOD,
    stage::Stage,
    story::{POLL_PERIOD, Story},
};
use crate::cli::output::{GOOD, PLAIN, WARN, count};

pub const HANG: Duration = Duration::from_secs(3);
const NOTEBOOK: &str = "during-webhook";
const DEADLINE: Duration = LEASE_PERIOD.saturating_mul(2);

/// The time from the creation of a Notebook in every namespace until all are served.
pub async fn measure(stage: &Stage) -> anyhow::Result<Duration> {
    let before = stage.status().await?;
    let webhook = stage.plane.hanging_webhook(&["*"], HANG).await?;
    let story = Story::begin();
    let act = async { tokio::try_join!(serve(stage, &story), watch_ring(stage, &story, &before)) };
    let outcome = timeout(DEADLINE, act).await.ok();
    let (wait, ()) =
        outcome.with_context(|| format!("the ring did not adapt to the webhook within {DEADLINE:?}"))??;
    ensure_unmoved(&before, &stage.status().await?)?;
    story.tell(GOOD, "no shard has moved, and every Lease has been renewed through the webhook")?;
    webhook.lift().await?;
    Ok(wait)
}

async fn serve(stage: &Stage, story: &Story) -> anyhow::Result<Duration> {
    let total = stage.namespaces.len();
    stage.create_notebooks(NOTEBOOK, &stage.namespaces).await?;
    let created = story.tell(PLAIN, &format!("users have created {}", count(total, "Notebook")))?;
    while stage.count_served(NOTEBOOK).await? < total {
        sleep(POLL_PERIOD).await;
    }
    Ok(story.tell(GOOD, &format!("all {total} new Notebooks have their StatefulSets"))? - created)
}

/// Watches for a whole lease period, in which a Lease that could not be renewed would run out.
async fn watch_ring(stage: &Stage, story: &Story, before: &RingStatus) -> anyhow::Result<()> {
    let mut noticed = false;
    loop {
        stage.ensure_replicas_run()?;
        let ring = stage.status().await?;
        ensure_unmoved(before, &ring)?;
        if let Some(slowness) = ring.slowness.as_ref().filter(|it| it.write_seconds > 0.0 && !noticed) {
            noticed = true;
            story.tell(WARN, &format!("status says: {slowness}"))?;
        }
        if noticed && story.elapsed() > LEASE_PERIOD && ring.shards.iter().all(|shard| !shard.expired) {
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
