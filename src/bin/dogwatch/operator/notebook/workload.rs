//! When a Notebook's StatefulSet is written, and with what.
//!
//! Any change to the pod template restarts the pod. So the template is rendered only when the
//! Notebook starts, when its spec changes, or when someone else has changed the template's pod spec.
//! A change of its spec may be deferred until it starts.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::mark::Mark;
use super::resource::{NAME_LABEL, Notebook, STOPPED, StatefulSet};
use super::step::{Step, child_metadata};
use super::{orphan, template};
use crate::operator::read::pods;
use crate::operator::text::report::Effect;
use crate::operator::write::children::{Ownership, fingerprint, merge_patch, name_problem};
use crate::operator::write::events::Notice;

/// A Notebook, and what rendering it depends on.
pub struct Workload<'a> {
    pub notebook: &'a Notebook,
    /// The Notebook's pod spec.
    pub spec: &'a Value,
    pub add_fs_group: bool,
    /// An edit is to wait for the next start. Only where it [may](Self::may_defer).
    pub defers: bool,
    pub now: Timestamp,
}

/// How much of the template is rendered again.
#[derive(Clone, Copy, PartialEq)]
enum Render {
    /// Only the pod spec, with the settings that it was last rendered with. If the live one was right,
    /// nothing changes and no pod restarts.
    Spec,
    /// Labels, annotations and today's settings too, since the pod is replaced anyway.
    Everything,
}

impl Workload<'_> {
    pub fn next(&self, ownership: &Ownership<StatefulSet>) -> Step {
        let too_large = self.notebook.spec.size_problem("spec");
        match (ownership, too_large) {
            (Ownership::Leaving, _) => Step::Wait,
            (Ownership::Foreign, _) => Step::foreign("StatefulSet", self.notebook.name()),
            (Ownership::Ours(live), _) if live.replicas() > 0 && live.replicas() != self.replicas() => {
                self.scale_down(live, Mark::of(live))
            }
            (_, Some(problem)) => Step::Blocked(Notice::warning("InvalidSpec", problem)),
            (Ownership::Missing, None) => self.create(),
            (Ownership::Orphan(live), None) => self.adopt(live),
            (Ownership::Ours(live), None) if self.defers => self.defer(live),
            (Ownership::Ours(live), None) => self.update(live),
        }
    }

    /// Whether the template is behind the Notebook's spec, and catching up could end someone's work.
    pub fn may_defer(&self, ownership: &Ownership<StatefulSet>, pod: Option<&Pod>) -> bool {
        let Ownership::Ours(live) = ownership else { return false };
        let is_behind = || {
            let old = || live.spec.unpack()["template"]["spec"].take();
            match Mark::of(live) {
                None => !template::honours(&old(), self.spec),
                // If someone else has edited the template since the mark was written, that edit is replacing
                // the pod anyway, and there is no work left to protect by deferring.
                Some(mark) => {
                    self.was_edited_since(&mark)
                        && (mark.generation == live.metadata.generation
                            || mark.live.is_none_or(|known| known == fingerprint(&old())))
                }
            }
        };
        self.is_in_use(live, pod) && is_behind()
    }

    /// Whether a new template could end someone's work.
    pub fn is_in_use(&self, live: &StatefulSet, pod: Option<&Pod>) -> bool {
        // A pod that lacks the label `notebook-name` is not watched. The StatefulSet's count of ready pods
        // then shows whether it is in use.
        !self.notebook.is_stopped()
            && !self.spec.is_null()
            && live.replicas() > 0
            && pod.map_or_else(|| live.progress().ready_replicas > 0, pods::may_hold_work)
    }

    /// Whether the present spec has been deferred already.
    pub fn is_deferred(&self, live: &StatefulSet) -> bool {
        Mark::of(live).and_then(|mark| mark.deferred).is_some_and(|spec| spec == fingerprint(self.spec))
    }

    fn defer(&self, live: &StatefulSet) -> Step {
        if self.is_deferred(live) {
            return Step::Keep;
        }
        let old = live.spec.unpack()["template"]["spec"].take();
        let mut mark = Mark::of(live).unwrap_or_else(|| Mark {
            spec: fingerprint(&old),
            notebook_generation: None,
            ..self.adoption(live, &old)
        });
        (mark.live, mark.deferred) = (Some(fingerprint(&old)), Some(fingerprint(self.spec)));
        let patch = json!({"metadata": {"annotations": mark.annotation()}});
        Step::Patch { patch, effect: Effect::Adopt, why: "an edit waits for the next start" }
    }

    /// Adopts an orphan. Its mark holds the generations of a Notebook and a StatefulSet that may be gone, and
    /// a restored object counts from 1 again. So the mark gets the present generations, where the content
    /// still matches.
    fn adopt(&self, live: &StatefulSet) -> Step {
        let mut patch = orphan::adoption(self.notebook);
        if let Some(mut mark) = Mark::of(live) {
            let old = live.spec.unpack()["template"]["spec"].take();
            let is_same_spec = mark.spec == fingerprint(self.spec);
            let is_intact = !is_same_spec || template::honours(&old, self.spec);
            mark.notebook_generation = self.notebook.metadata.generation.filter(|_| is_same_spec);
            mark.generation = live.metadata.generation.filter(|_| is_intact);
            mark.live = is_intact.then(|| fingerprint(&old));
            patch["metadata"]["annotations"] = mark.annotation();
        }
        Step::Adopt(patch)
    }

    fn replicas(&self) -> i64 {
        i64::from(!self.notebook.is_stopped())
    }

    fn create(&self) -> Step {
        let name = self.notebook.name();
        if let Some(problem) = name_problem(name) {
            return Step::bad_name(&problem);
        }
        let selector = template::default_selector(self.notebook);
        let mut mark = Mark { generation: Some(1), ..Mark::default() };
        let template = self.render(Render::Everything, &json!({}), &selector, &mut mark);
        let mut metadata = child_metadata(self.notebook, name);
        metadata["annotations"] = mark.annotation();
        Step::Create(json!({
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "metadata": metadata,
            "spec": {"replicas": self.replicas(), "selector": {"matchLabels": selector}, "template": template},
        }))
    }

    fn update(&self, live: &StatefulSet) -> Step {
        let (found, replicas) = (Mark::of(live), live.replicas());
        let untouched = found.as_ref().is_some_and(|mark| mark.generation == live.metadata.generation);
        let edited = found.as_ref().is_some_and(|mark| self.was_edited_since(mark));
        let starting = replicas != self.replicas();
        if untouched && !edited && !starting {
            return Step::Keep;
        }

        let old = live.spec.unpack()["template"].clone();
        let mut mark = found.clone().unwrap_or_else(|| self.adoption(live, &old["spec"]));
        let is_findable = old["metadata"]["labels"][NAME_LABEL].is_string();
        let honoured = || template::honours(&old["spec"], self.spec);
        let (render, why) = match &found {
            _ if starting => (Render::Everything, "the Notebook is not stopped"),
            None if is_findable && honoured() => {
                let patch = json!({"metadata": {"annotations": mark.annotation()}});
                return Step::Patch { patch, effect: Effect::Adopt, why: "its pod template stays as it is" };
            }
            None => (Render::Spec, "its pod template lacks something that the Notebook asks for"),
            Some(_) if edited && honoured() => (Render::Spec, "the Notebook's spec was edited"),
            Some(_) if edited => (Render::Everything, "the Notebook's spec was edited"),
            Some(mark) if is_findable && mark.live == Some(fingerprint(&old["spec"])) => return Step::Keep,
            Some(_) => (Render::Spec, "someone else edited it"),
        };

        let new = self.render(render, &old, &live.selector(), &mut mark);
        mark.generation = live.metadata.generation.map(|generation| generation + 1);
        mark.started = if starting { Some(self.now) } else { mark.started };
        let patch = json!({
            "metadata": {"annotations": mark.annotation()},
            "spec": {"replicas": self.replicas(), "template": merge_patch(&old, &new)},
        });
        let effect = match replicas {
            _ if starting => Effect::Start,
            0 => Effect::Change,
            _ => Effect::Restart,
        };
        Step::Patch { patch, effect, why }
    }

    /// Scales the StatefulSet down, and changes nothing else in the same write. If a new template went with
    /// it and the API server refused that, the Notebook could not be stopped.
    fn scale_down(&self, live: &StatefulSet, mark: Option<Mark>) -> Step {
        let mut patch = json!({"spec": {"replicas": self.replicas()}});
        if let Some(mut mark) = mark.filter(|mark| mark.generation == live.metadata.generation) {
            mark.generation = mark.generation.map(|generation| generation + 1);
            patch["metadata"]["annotations"] = mark.annotation();
        }
        if self.notebook.is_stopped() {
            Step::Patch { patch, effect: Effect::Stop, why: "the Notebook has the stop annotation" }
        } else {
            Step::Patch { patch, effect: Effect::Change, why: "it has more than one replica" }
        }
    }

    /// Whether the user has edited the Notebook's pod spec. A new default in the CRD changes the spec's
    /// fingerprint with no edit, and must restart nothing. So the generation must have changed too.
    fn was_edited_since(&self, mark: &Mark) -> bool {
        mark.notebook_generation != self.notebook.metadata.generation && mark.spec != fingerprint(self.spec)
    }

    /// The mark that accepts `live` as it is.
    fn adoption(&self, live: &StatefulSet, live_spec: &Value) -> Mark {
        Mark {
            spec: fingerprint(self.spec),
            notebook_generation: self.notebook.metadata.generation,
            generation: live.metadata.generation,
            live: Some(fingerprint(live_spec)),
            adopted: true,
            fs_group: template::has_fs_group(live_spec),
            labels: template::inherited_labels(self.notebook).into_keys().collect(),
            annotations: template::inherited_annotations(self.notebook).into_keys().collect(),
            deferred: None,
            started: None,
            found: Some(self.now),
        }
    }

    /// The template that replaces `old`. Brings `mark` up to date with it.
    fn render(&self, render: Render, old: &Value, selector: &Value, mark: &mut Mark) -> Value {
        let mut metadata = json!({});
        json_patch::merge(
            &mut metadata,
            &json!({"labels": old["metadata"]["labels"], "annotations": old["metadata"]["annotations"]}),
        );
        if render == Render::Everything {
            let labels = template::inherited_labels(self.notebook);
            let annotations = template::inherited_annotations(self.notebook);
            // Kubeflow's controller copies the stop annotation into the template of a Notebook that is
            // created stopped. It is listed as inherited, so that it is removed below.
            mark.annotations.push(STOPPED.into());
            for (field, ours, inherited) in
                [("labels", &mut mark.labels, labels), ("annotations", &mut mark.annotations, annotations)]
            {
                let mut change: Value = ours.drain(..).map(|key| (key, Value::Null)).collect();
                for (key, value) in inherited {
                    change[&key] = value.into();
                    ours.push(key);
                }
                json_patch::merge(&mut metadata[field], &change);
            }
            mark.fs_group = self.add_fs_group;
        }
        if render == Render::Everything || metadata["labels"][NAME_LABEL].is_null() {
            json_patch::merge(&mut metadata["labels"], &template::fixed_labels(self.notebook, selector));
        }
        mark.spec = fingerprint(self.spec);
        mark.notebook_generation = self.notebook.metadata.generation;
        (mark.live, mark.deferred, mark.adopted) = (None, None, false);
        json!({"metadata": metadata, "spec": template::pod_spec(self.notebook, self.spec.clone(), mark.fs_group)})
    }
}

/// A mark is written together with the template, so it predicts the generation that the write will make. If
/// the API server finds the template unchanged, the generation stays, and the mark would look like someone
/// else's edit. This is the patch that then corrects the mark.
pub fn correction(sent: &Value, reply: &StatefulSet) -> Option<Value> {
    sent.pointer("/spec/template")?;
    let mut mark = Mark::of(reply).filter(|mark| mark.generation != reply.metadata.generation)?;
    mark.generation = reply.metadata.generation;
    mark.live = Some(fingerprint(&reply.spec.unpack()["template"]["spec"]));
    Some(json!({"metadata": {"annotations": mark.annotation()}}))
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{NOW, notebook, statefulset};
    use super::*;

    /// As release 0.1 wrote it for the fixture's Notebook. Every later release must read it.
    const MARK: &str = r#"{"fsGroup":true,"generation":1,"notebookGeneration":1,"spec":"57b5f76dc06164da"}"#;

    /// What becomes of a marked StatefulSet whose template no release would render today.
    fn effect(notebook_patch: Value) -> Option<Effect> {
        let live = statefulset(json!({"metadata": {"annotations": {"dogwatch.dev/template": MARK}}}));
        let notebook = notebook(notebook_patch);
        let workload = Workload {
            notebook: &notebook,
            spec: &notebook.pod_spec(),
            add_fs_group: false,
            defers: false,
            now: NOW,
        };
        match workload.next(&Ownership::Ours(&live)) {
            Step::Patch { effect, .. } => Some(effect),
            _ => None,
        }
    }

    #[test]
    fn only_an_edit_of_the_spec_restarts_a_pod_that_another_release_rendered() {
        let spec = json!({"template": {"spec": {"priority": 1}}});
        assert_eq!(effect(json!({})), None);
        assert_eq!(effect(json!({"metadata": {"labels": {"new": "label"}}})), None);
        assert_eq!(effect(json!({"metadata": {"generation": 3}})), None, "an edit that was undone");
        assert_eq!(effect(json!({"spec": spec})), None, "a new default in the CRD");
        assert_eq!(effect(json!({"metadata": {"generation": 2}, "spec": spec})), Some(Effect::Restart));
    }
}
