//! Which of a session's edits apply now, and which wait. The reconciler acts on this decision, and `plan`
//! prints it.

use super::dependents::Dependents;
use super::edits::{self, Record};
use super::resource::JupyterServer;
use super::workload::{self, Resources};
use crate::operator::policy::edits::Apply;

#[derive(Default)]
pub struct Decision {
    /// dogwatch is about to start a pod, for a resume or a restart.
    pub starts: bool,
    /// The edited fields to write into the children now.
    pub applies: Vec<&'static str>,
    /// The edited fields that stay out of effect.
    pub waits: Vec<&'static str>,
    /// New resources would restart a pod that is in use, and wait for its next start.
    pub defers_resources: bool,
}

/// `record` is what the children were made from, and `restarts` says that a restart is being served.
/// `setting` may cost a request, so it is awaited only if it makes a difference.
pub async fn decide(
    server: &JupyterServer,
    dependents: &Dependents,
    record: Option<&Record>,
    restarts: bool,
    setting: impl Future<Output = kube::Result<Apply>>,
) -> kube::Result<Decision> {
    let Some(set) = &dependents.statefulset else { return Ok(Decision::default()) };
    let is_in_use = dependents.is_in_use(server) && !restarts;
    let may_rewrite = !is_in_use && !server.is_hibernated();
    let pending = record.map(|record| record.pending(&server.spec)).unwrap_or_default();
    // An edit of `auth` may take someone's access away, so it applies whatever the setting is. The others
    // have every child rendered again, which waits until none is missing.
    let is_optional = |field: &str| {
        !edits::is_auth(field)
            && dependents.has_all_children(server)
            && record.is_some_and(|it| !it.is_fixed(field))
    };
    let would_restart = is_in_use && workload::resources(server, set) == Resources::Changed;
    // Resources that wait already go on waiting, so that turning the setting off restarts nothing.
    let was_deferred = edits::reported(server).contains(&edits::RESOURCES);
    let needs_setting =
        (would_restart && !was_deferred) || (may_rewrite && pending.iter().any(|field| is_optional(field)));
    let is_next_start = needs_setting && setting.await? == Apply::NextStart;

    let (applies, waits) = pending
        .into_iter()
        .partition(|field| may_rewrite && (edits::is_auth(field) || (is_next_start && is_optional(field))));
    Ok(Decision {
        starts: may_rewrite && (restarts || !workload::is_scaled_up(set)),
        applies,
        waits,
        defers_resources: would_restart && (was_deferred || is_next_start),
    })
}
