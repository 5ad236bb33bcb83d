//! How a limit ends a session: the steps that every stop, hibernation and deletion goes through.

use std::fmt;

use kube::ResourceExt;

use super::writer::Writer;
use crate::operator::read::resource::Session;
use crate::operator::write::events::Notice;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Stopped,
    Hibernated,
    Deleted,
}

impl fmt::Display for Fate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The end of a session that is past a limit.
pub struct Ending<'a, K: Session> {
    pub writer: &'a Writer<K>,
    pub session: &'a K,
    pub fate: Fate,
    pub why: &'a str,
}

impl<K: Session> Ending<'_, K> {
    /// False in a dry run, during a pause and at the cap on stops. An Event then tells the session's owner.
    pub async fn is_allowed(&self) -> bool {
        let Self { writer, session, fate, why } = *self;
        if writer.shared.settings.dry_run {
            if writer.post(session, &Notice::normal("WouldCull", format!("Would be {fate}: {why}"))).await {
                self.log("dry run: would have ");
            }
            return false;
        }
        let Err(held) = writer.shared.stops.check().await else { return true };
        writer.post(session, &held.notice(why)).await;
        false
    }

    /// Sends `write`, which ends the session, if that [is allowed](Self::is_allowed). Says whether it did.
    pub async fn carry_out<T>(&self, write: impl Future<Output = kube::Result<T>>) -> kube::Result<bool> {
        let Self { writer, session, fate, why } = *self;
        // Another session may have used up the cap while the pause was being read.
        if !self.is_allowed().await || !writer.shared.stops.try_spend() {
            return Ok(false);
        }
        writer.shared.stops.record(if fate == Fate::Deleted { "delete" } else { "stop" }, write.await)?;
        self.log("");
        writer.post(session, &Notice::normal("Culled", format!("{fate:?}: {why}"))).await;
        Ok(true)
    }

    fn log(&self, prefix: &str) {
        let Self { session, fate, why, .. } = *self;
        let (namespace, name) = (session.namespace(), session.name_any());
        tracing::info!(namespace, name, why, "{prefix}{fate} a {}", K::kind(&()));
    }
}
