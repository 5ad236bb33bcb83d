//! What the culler keeps on a Notebook: Kubeflow's `last-activity`, and a record of its own.
//!
//! The record carries clocks across hand-overs, and lets `explain` answer without asking a replica.
//! It is a stored format: add only optional fields.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::resource::{CHECKED, Notebook, STOPPED};
use crate::operator::idle::Outages;
use crate::operator::text::values::stamp;

pub const LAST_ACTIVITY: &str = "notebooks.kubeflow.org/last-activity";
/// Annotations with `notebook` in their key are never copied to the pod, so writing this one restarts
/// nothing.
pub const RECORD: &str = "notebooks.dogwatch.dev/culling";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// The run that the clocks below belong to.
    pub run_started: Option<Timestamp>,
    pub idle_limit: Option<String>,
    /// When the Notebook is stopped if nothing changes.
    pub stops_at: Option<Timestamp>,
    /// Why idleness cannot be told.
    pub unknown: Option<String>,
    pub unreachable_since: Option<Timestamp>,
    pub failed_since: Option<Timestamp>,
    /// Since when CPU, as the only signal, has been watched without a gap.
    pub cpu_watched_since: Option<Timestamp>,
    /// The times of activity that the server last named, if its clock is behind. After a hand-over, the next
    /// replica compares them to see whether it was used meanwhile.
    pub reported: Vec<Timestamp>,
    /// The endpoints that refuse the probe.
    pub unread: Vec<String>,
    pub outages: Option<Outages>,
    pub dry_run: bool,
    pub stop: Option<Stop>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub at: Timestamp,
    pub why: String,
}

impl Record {
    /// An unreadable record is an empty one, which starts every clock again.
    pub fn of(notebook: &Notebook) -> Self {
        notebook.annotation(RECORD).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// The record of the run that began at `started`. An earlier run's timers do not carry over.
    pub fn of_run(notebook: &Notebook, started: Timestamp) -> Self {
        Some(Self::of(notebook)).filter(|record| record.run_started == Some(started)).unwrap_or_default()
    }

    /// The culler's stop, if that is why the Notebook is stopped now.
    pub fn stop_in_force(notebook: &Notebook) -> Option<Stop> {
        let stopped = notebook.annotation(STOPPED)?;
        Self::of(notebook).stop.filter(|stop| stamp(stop.at) == stopped)
    }

    /// As JSON, without the fields that are empty.
    fn text(&self) -> String {
        let mut fields = json!(self).as_object().cloned().unwrap_or_default();
        fields.retain(|_, value| !value.is_null() && *value != false && *value != json!([]));
        Value::Object(fields).to_string()
    }

    /// The merge patch that stores this record, if the Notebook does not have it already.
    pub fn patch(&self, notebook: &Notebook, activity: LastActivity) -> Option<Value> {
        let mut wanted = vec![(CHECKED, None), (RECORD, (*self != Self::default()).then(|| self.text()))];
        match activity {
            LastActivity::Keep => {}
            LastActivity::Remove => wanted.push((LAST_ACTIVITY, None)),
            LastActivity::Set(at) => wanted.push((LAST_ACTIVITY, Some(stamp(at)))),
        }
        wanted.extend(self.stop.as_ref().map(|stop| (STOPPED, Some(stamp(stop.at)))));
        wanted.retain(|(key, value)| notebook.annotation(key) != value.as_deref());
        let changes: Map<_, _> = wanted.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        (!changes.is_empty()).then(|| json!({"metadata": {"annotations": changes}}))
    }
}

/// What becomes of `last-activity`.
#[derive(Clone, Copy, Debug)]
pub enum LastActivity {
    Keep,
    Set(Timestamp),
    Remove,
}
