//! Why a Notebook is in the state it is in, from what is stored in the cluster.
//!
//! The culler's forecast is read from its record, so it holds whatever flags the asker has.

use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use kube::api::{DynamicObject, ListParams};

use super::preview::Preview;
use super::record::{LAST_ACTIVITY, Record};
use super::resource::{KIND, Notebook, STOPPED};
use super::settings::{RouteApi, Routing};
use super::snapshot::{ByName, Snapshot};
use super::{pod_status, route};
use crate::operator::idle::Recorded;
use crate::operator::read::stuck::{StuckPod, TERMINATING_POD};
use crate::operator::read::{clock, pods, requests, storage};
use crate::operator::text::report::{Change, Effect, Explanation};
use crate::operator::text::values::stamp;

/// Each way of routing, and its routes if their CRD is installed.
type Routes = Vec<(Routing, Option<ByName<DynamicObject>>)>;

pub async fn explain(client: &Client, namespaces: &[String]) -> anyhow::Result<Vec<Explanation>> {
    let snapshot = Snapshot::read(client, namespaces).await?;
    let mut routes = Routes::new();
    for api in [RouteApi::Istio, RouteApi::Gateway].into_iter().filter(|_| !snapshot.notebooks.is_empty()) {
        // Routes that the asker may not read are left out.
        if let Ok(found) =
            ByName::read(client, &route::resource(api), namespaces, &ListParams::default()).await
        {
            routes.push((Routing { api, gateway: String::new(), host: String::new() }, found));
        }
    }
    Ok(snapshot.notebooks.iter().map(|notebook| session(notebook, &snapshot, &routes)).collect())
}

/// What the reconciler would decide, to show what blocks the Notebook. `explain` does not know the replicas'
/// flags, but only the routing mode bears on that. A mode is taken to be on if the Notebook has a route of
/// that mode, or a Warning about one.
fn decisions(notebook: &Notebook, snapshot: &Snapshot, routes: &Routes) -> Vec<Change> {
    let in_use = routes.iter().filter(|(routing, found)| match found {
        Some(found) => {
            let refused = format!("Cannot create the {}", route::resource(routing.api).kind);
            found.get(notebook.namespace(), &route::name(notebook)).is_some()
                || snapshot.last_warning(notebook, &refused).is_some()
        }
        None => snapshot.last_warning(notebook, &route::not_installed(routing.api).message).is_some(),
    });
    let modes = in_use.map(|(routing, found)| Some((routing, found.as_ref())));
    let mut changes = Vec::new();
    for routing in [None].into_iter().chain(modes) {
        let preview = Preview { snapshot, add_fs_group: true, cluster_domain: "", routing };
        for change in preview.changes(notebook, false) {
            if !changes.contains(&change) {
                changes.push(change);
            }
        }
    }
    changes
}

fn session(notebook: &Notebook, snapshot: &Snapshot, routes: &Routes) -> Explanation {
    let workload = snapshot.workload(notebook);
    let pod = workload.and_then(|(_, pod)| pod);
    let is_served = !notebook.is_deleted();
    let decisions = if is_served { decisions(notebook, snapshot, routes) } else { Vec::new() };
    let details = |effect| decisions.iter().filter(move |it| it.effect == effect).map(|it| it.detail.clone());
    let blockers: Vec<_> = details(Effect::Blocked)
        .chain(snapshot.pod_refusal(notebook).filter(|_| is_served).map(str::to_owned))
        .collect();
    let (state, reason) = match (notebook.annotation(STOPPED), pod) {
        _ if notebook.is_deleted() => ("deleting", None),
        (Some(value), _) => {
            let reason = Record::stop_in_force(notebook).map_or_else(
                || format!("someone set the annotation {STOPPED} to {value:?}"),
                |stop| format!("culled at {} because {}", stamp(stop.at), stop.why),
            );
            (if pod.is_some() { "stopping" } else { "stopped" }, Some(reason))
        }
        (None, Some(pod)) => state_of(notebook, pod),
        (None, None) => match blockers.first().cloned() {
            Some(message) => ("failed", Some(message)),
            None if workload.is_some() => ("starting", Some("its StatefulSet has no pod yet".into())),
            None => ("starting", Some("it has no StatefulSet yet".into())),
        },
    };

    let record = Some(Record::of(notebook)).filter(|_| !notebook.is_stopped()).unwrap_or_default();
    let now = clock::now();
    let mut problems: Vec<_> = reason.iter().filter(|_| state == "failed").cloned().collect();
    problems.extend(blockers);
    problems.dedup();
    let stuck = pod.and_then(|pod| StuckPod::of(pod, now));
    problems.extend(stuck.as_ref().map(StuckPod::with_remedy));
    problems.extend(pod.into_iter().flat_map(|pod| pod_status::oom_kills(pod, now)).map(|note| note.message));
    problems.extend(record.unknown.iter().map(|why| format!("its idleness is unknown: {why}")));
    let spec = notebook.pod_spec();
    let containers = spec["containers"].as_array().into_iter().flatten();
    Explanation {
        kind: KIND,
        namespace: notebook.namespace().into(),
        name: notebook.name().into(),
        state: state.into(),
        reason: stuck.as_ref().map(StuckPod::to_string).or(reason),
        created: notebook.metadata.creation_timestamp.as_ref().map(|time| time.0),
        requests: requests::total(containers.map(|container| &container["resources"])),
        // The annotation ages whatever the user does, unless the culler can see the Notebook.
        last_activity: (Recorded::read(notebook.annotation(LAST_ACTIVITY), now).time())
            .filter(|_| record.run_started.is_some() && record.unknown.is_none()),
        stops_at: record.stops_at.filter(|_| !record.dry_run),
        loses_files: workload
            .zip(pod)
            .is_some_and(|((set, _), pod)| storage::holds_only_copy(pod, set.is_ephemeral())),
        unread_signals: record.unread.clone(),
        culling: forecast(&record, pod.is_some() && !notebook.is_stopped()),
        pending_edits: details(Effect::Pending).collect(),
        problems,
    }
}

fn state_of(notebook: &Notebook, pod: &Pod) -> (&'static str, Option<String>) {
    // The containers of a pod that is evicted or replaced are killed, and their exit codes mean nothing.
    if pod.metadata.deletion_timestamp.is_some() {
        return ("starting", Some(TERMINATING_POD.into()));
    }
    if pods::is_ready(pod) {
        return ("running", None);
    }
    if let Some(failure) = pod_status::failure(pod, pod_status::server(notebook, &notebook.pod_spec(), pod)) {
        return ("failed", Some(failure));
    }
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let mut unmet = conditions.filter(|condition| condition.status == "False");
    ("starting", unmet.find_map(|condition| condition.message.clone().or(condition.reason.clone())))
}

fn forecast(record: &Record, has_run: bool) -> String {
    let would = if record.dry_run { "dry run: it would be" } else { "it will be" };
    match (record.stops_at.map(stamp), &record.unknown, record.idle_limit.as_deref()) {
        _ if !has_run => "no clock is running".into(),
        (_, _, None) => "culling is off, or has not checked it yet".into(),
        (Some(at), ..) if record.failed_since.is_some() => {
            format!("{would} stopped at {at} if it keeps failing")
        }
        (Some(at), Some(why), _) => format!("{would} stopped at {at} if it stays unreachable: {why}"),
        (Some(at), None, Some(limit)) => {
            format!("{would} stopped at {at} if it stays idle (the limit is {limit})")
        }
        (None, Some(why), _) => format!("it is not stopped while its idleness is unknown: {why}"),
        (None, None, Some("off")) => "it has no idle limit".into(),
        (None, None, Some(limit)) => format!("the idle limit of {limit} counts once it runs"),
    }
}
