//! The client, settings and lookups that `plan` and `hand-back` share between the kinds.

use std::time::Duration;

use jiff::SignedDuration;
use kube::Client;
use kube::api::ObjectMeta;

use super::settings::Common;
use crate::operator::idle::Prober;
use crate::operator::policy::edits::Apply;
use crate::operator::read::namespaces::Namespaces;

pub const SESSIONS_AT_ONCE: usize = 32;
/// A limit that runs out within this time of a change of operator is reported with that change.
pub const SOON: SignedDuration = SignedDuration::from_hours(1);

pub struct Planner {
    pub client: Client,
    pub common: Common,
    /// The namespaces to look in; none for the whole cluster.
    pub scope: Vec<String>,
    pub namespaces: Namespaces,
    /// Only with `--probe-via`: from outside the cluster, a session's address leads nowhere.
    pub prober: Option<Prober>,
}

impl Planner {
    pub fn new(client: &Client, common: Common, scope: Vec<String>) -> reqwest::Result<Self> {
        let prober =
            common.probe_via.clone().map(|via| Prober::new(Some(via), common.probe_timeout)).transpose()?;
        let namespaces = Namespaces::new(client.clone());
        Ok(Self { client: client.clone(), common, scope, namespaces, prober })
    }

    /// When the session's edits apply.
    pub async fn apply_edits(&self, session: &ObjectMeta) -> kube::Result<Apply> {
        Ok(self.common.apply_edits.of(session, &self.namespaces, Duration::MAX).await?.0)
    }
}
