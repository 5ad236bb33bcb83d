//! Leaving a Notebook so that Kubeflow's controller carries on with it, and foreseeing what that then does.
//!
//! That controller keeps no record. On each pass it writes the pod spec that it renders into the StatefulSet
//! of the Notebook's name, and its culler stops whatever has an old `last-activity`.

use futures::{StreamExt, TryStreamExt, stream};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::culling::IDLE_TIME;
use super::mark::{self, Mark};
use super::record::{LAST_ACTIVITY, RECORD, Record};
use super::resource::{CHECKED, Notebook, StatefulSet};
use super::settings::Settings;
use super::snapshot::Snapshot;
use super::workload::Workload;
use super::{pending, template};
use crate::operator::kind::hand_back::HandBack;
use crate::operator::kind::planner::{Planner, SESSIONS_AT_ONCE};
use crate::operator::read::clock;
use crate::operator::text::report::Effect;
use crate::operator::write::children::{Ownership, is_owned_by, merge_patch};
use crate::operator::write::template::{is_unfinished, would_change};

pub async fn hand_back(planner: &Planner, settings: &Settings) -> anyhow::Result<Vec<HandBack>> {
    let snapshot = Snapshot::read(&planner.client, &planner.scope).await?;
    let live = snapshot.notebooks.iter().filter(|notebook| !notebook.is_deleted());
    let each: Vec<_> =
        live.map(|notebook| session(&planner.client, notebook, &snapshot, settings.add_fs_group)).collect();
    stream::iter(each).buffered(SESSIONS_AT_ONCE).try_collect().await
}

async fn session(
    client: &Client,
    notebook: &Notebook,
    snapshot: &Snapshot,
    add_fs_group: bool,
) -> anyhow::Result<HandBack> {
    let (mut back, spec) = (HandBack::new(notebook), notebook.pod_spec());
    let set = snapshot.workload(notebook).map(|(set, _)| set);
    match set {
        Some(set) => hand_back_workload(client, notebook, set, snapshot, add_fs_group, &mut back).await?,
        None if snapshot.statefulset(notebook).is_none() => {
            back.foresee(Effect::Create, "Kubeflow makes its children")
        }
        None => back
            .foresee(Effect::Restart, "Kubeflow overwrites the StatefulSet of this name, which is another's"),
    }
    let service = snapshot.services.as_ref().and_then(|all| all.get(notebook.namespace(), notebook.name()));
    if service.is_some_and(|service| !is_owned_by(&service.metadata, &notebook.metadata)) {
        back.foresee(Effect::Risk, "Kubeflow overwrites the Service of this name, which is another's");
    }

    let (mut patch, mut details) = (json!({}), Vec::new());
    // Without `last-activity`, Kubeflow's culler starts counting afresh. It would stop at once a Notebook that it
    // cannot probe and that dogwatch has left running. Once it has had a turn, its annotations are left alone.
    let is_ours = notebook.annotation(RECORD).is_some() || set.is_some_and(|set| Mark::of(set).is_some());
    for key in [LAST_ACTIVITY, CHECKED, RECORD]
        .into_iter()
        .filter(|key| is_ours && notebook.annotation(key).is_some())
    {
        patch["metadata"]["annotations"][key] = Value::Null;
        details = vec!["its idle time starts again"];
    }
    if spec["containers"][0]["ports"] == json!([]) {
        let mut containers = spec["containers"].clone();
        json_patch::merge(&mut containers[0], &json!({"ports": null}));
        patch["spec"]["template"]["spec"]["containers"] = containers;
        details.push("its empty list of ports, on which Kubeflow's controller crashes, is removed");
    }
    back.patch_session(notebook, patch, &details.join("; "));
    if let Some(set) = set {
        back.forget::<StatefulSet>(&set.metadata, mark::ANNOTATION);
    }

    let Record { unknown, cpu_watched_since, .. } = Record::of(notebook);
    let by_cpu = cpu_watched_since.map(|_| "only its CPU shows its activity".into());
    if let Some(why) = unknown.or(by_cpu).filter(|_| !notebook.is_stopped()) {
        back.foresee(Effect::Risk, format!("Kubeflow's culler stops it even in use, since {why}"));
    }
    if notebook.annotations().contains_key(IDLE_TIME) {
        back.foresee(Effect::Risk, format!("Kubeflow's culler ignores its annotation {IDLE_TIME}"));
    }
    Ok(back)
}

async fn hand_back_workload(
    client: &Client,
    notebook: &Notebook,
    set: &StatefulSet,
    snapshot: &Snapshot,
    add_fs_group: bool,
    back: &mut HandBack,
) -> anyhow::Result<()> {
    let (spec, live) = (notebook.pod_spec(), set.spec.unpack()["template"]["spec"].take());
    let workload = Workload { notebook, spec: &spec, add_fs_group, defers: false, now: clock::now() };
    let has_fs_group = Mark::of(set).map_or_else(|| template::has_fs_group(&live), |mark| mark.fs_group);
    let is_running = !notebook.is_stopped() && set.replicas() > 0;
    let rendered = template::pod_spec(notebook, spec.clone(), has_fs_group);
    let patch = json!({"spec": {"template": {"spec": merge_patch(&live, &rendered)}}});
    // A template that dogwatch has not rendered may still hold what was removed from the Notebook. dogwatch leaves
    // that alone, and Kubeflow does not.
    let may_hold_more =
        Mark::of(set).is_none_or(|mark| mark.adopted) && workload.is_in_use(set, snapshot.pod(set));
    let is_behind = workload.may_defer(&Ownership::Ours(set), snapshot.pod(set))
        || (may_hold_more && would_change(client, &set.metadata, &patch).await?);

    if is_behind && template::server_port(&spec) != template::server_port(&live) {
        // Kubeflow points the Service at the new port at once, where the pod that runs does not listen.
        back.foresee(Effect::Restart, "Kubeflow applies the edit of its port");
    } else if is_behind || is_unfinished(&set.metadata) {
        back.defer(&set.metadata, patch, &pending::fields(notebook, &spec, set).join(", "));
    }
    if is_running && spec["securityContext"].is_null() && has_fs_group != add_fs_group {
        back.foresee(Effect::Restart, format!("its pod was not made with ADD_FSGROUP={add_fs_group}"));
    }
    match (notebook.is_stopped(), set.replicas() > 0) {
        (true, true) => back.foresee(Effect::Stop, "Kubeflow stops it, as its annotation asks"),
        (false, false) => back.foresee(Effect::Start, "Kubeflow starts it, since it has no stop annotation"),
        _ => {}
    }
    Ok(())
}
