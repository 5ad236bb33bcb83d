//! Notices another controller at work on a Notebook.
//!
//! Kubeflow's controller holds no lock, and GitOps can scale it up again after an administrator has scaled it
//! down. Two controllers would then undo each other's writes for ever. The other shows in two ways: it writes
//! the Notebook's status and check time, and it erases dogwatch's mark from the StatefulSet. One such sign
//! may be a person's edit. After a second, dogwatch leaves that Notebook alone for a while.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::mark;
use super::resource::{CHECKED, Notebook, StatefulSet};
use crate::operator::write::children::FIELD_MANAGER;
use crate::operator::write::events::Notice;

/// Two signs within this time are taken for a controller.
const SIGN_WINDOW: Duration = Duration::from_secs(600);
/// How long the Notebook is then left alone. Kubeflow's culler writes once a minute by default, so while it
/// runs, each write prolongs the pause before it ends.
const PAUSE: Duration = Duration::from_secs(120);

#[derive(Debug)]
struct Seen {
    marked: bool,
    foreign_write: Option<Timestamp>,
    last_sign: Option<Instant>,
    paused_until: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct OtherWriters {
    by_notebook: Mutex<HashMap<String, Seen>>,
}

impl OtherWriters {
    /// Looks for new signs. Returns what to say if they begin or prolong a pause.
    pub fn observe(&self, notebook: &Notebook, statefulset: Option<&StatefulSet>) -> Option<Notice> {
        let writers = notebook
            .managed_fields()
            .iter()
            .filter_map(|entry| Some((entry.time.as_ref()?.0, entry.manager.as_ref()?)));
        let writer = writers.filter(|(_, name)| *name != FIELD_MANAGER && !name.starts_with("kubectl")).max();
        let foreign_write = writer.map(|(at, _)| at);
        let marked = statefulset.is_some_and(|child| child.annotations().contains_key(mark::ANNOTATION));

        let mut by_notebook = self.by_notebook.lock();
        // A write from before this replica first saw the Notebook may date from before the takeover, so it is
        // no sign that the predecessor is back.
        let first = Seen { marked, foreign_write, last_sign: None, paused_until: None };
        let seen = by_notebook.entry(notebook.uid()?).or_insert(first);
        let erased = seen.marked && !marked && statefulset.is_some();
        let signs = u8::from(erased) + u8::from(foreign_write > seen.foreign_write);
        (seen.marked, seen.foreign_write) = (marked, foreign_write.max(seen.foreign_write));
        if signs == 0 {
            return None;
        }
        let now = Instant::now();
        let earlier = seen.last_sign.replace(now).is_some_and(|last| now - last < SIGN_WINDOW);
        if signs == 1 && !earlier {
            return None;
        }
        seen.paused_until = Some(now + PAUSE);
        let who = writer.map_or(String::new(), |(_, name)| format!(" (field manager {name:?})"));
        let message = format!(
            "Another controller{who} is managing this Notebook. dogwatch only creates, starts and stops it \
             until that has been quiet for {} minutes. Scale one of the two to zero",
            PAUSE.as_secs() / 60
        );
        Some(Notice::warning("PredecessorActive", message).caused_by(""))
    }

    /// Notes that dogwatch has just written the mark. Another controller can erase it before the cache is
    /// next read, and that erasure would otherwise go unnoticed.
    pub fn wrote(&self, notebook: &Notebook, reply: &StatefulSet) {
        if let Some(seen) = self.by_notebook.lock().get_mut(&notebook.uid().unwrap_or_default()) {
            seen.marked = reply.annotations().contains_key(mark::ANNOTATION);
        }
    }

    /// How much longer the Notebook is left alone.
    pub fn pause(&self, notebook: &Notebook) -> Option<Duration> {
        let until = self.by_notebook.lock().get(notebook.metadata.uid.as_ref()?)?.paused_until?;
        until.checked_duration_since(Instant::now())
    }

    pub fn paused(&self) -> usize {
        let now = Some(Instant::now());
        self.by_notebook.lock().values().filter(|seen| seen.paused_until > now).count()
    }

    pub fn keep_only(&self, uids: &HashSet<String>) {
        self.by_notebook.lock().retain(|uid, _| uids.contains(uid));
    }
}

/// Keeps, of `managedFields`, only the manager and time of the writes that only a controller makes: the
/// status and the check time.
pub fn keep_controller_writes(notebook: &mut Notebook) {
    let checked_at = notebook.annotation(CHECKED).and_then(|text| text.parse::<Timestamp>().ok());
    let Some(entries) = &mut notebook.metadata.managed_fields else { return };
    let checked = format!("f:{CHECKED}");
    entries.retain_mut(|entry| {
        let fields = entry.fields_v1.take().map(|fields| fields.0).unwrap_or_default();
        // A culler sets the check time to the moment of its write. An older value comes from someone applying
        // an exported manifest again, and is no sign of a controller.
        let is_live_check = !fields["f:metadata"]["f:annotations"][&checked].is_null()
            && (checked_at.zip(entry.time.as_ref()))
                .is_some_and(|(at, written)| written.0.duration_since(at).unsigned_abs() < PAUSE);
        is_live_check || entry.subresource.as_deref() == Some("status")
    });
    entries.shrink_to_fit();
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{NOW, notebook};
    use super::*;

    fn written_by(manager: &str, second: u64) -> Notebook {
        let entry = json!({"manager": manager, "time": NOW + Duration::from_secs(second)});
        notebook(json!({"metadata": {"managedFields": [entry]}}))
    }

    #[test]
    fn a_check_time_is_a_sign_only_if_it_was_the_present_when_written() {
        let fields = json!({"f:metadata": {"f:annotations": {format!("f:{CHECKED}"): {}}}});
        for (checked, signs) in [(NOW, 1), (NOW - SIGN_WINDOW, 0)] {
            let entry = json!({"manager": "someone", "time": NOW, "fieldsV1": fields});
            let mut notebook =
                notebook(json!({"metadata": {"annotations": {CHECKED: checked}, "managedFields": [entry]}}));
            keep_controller_writes(&mut notebook);
            assert_eq!(notebook.managed_fields().len(), signs);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_second_new_write_of_a_controller_pauses_a_notebook_for_a_while() {
        let other_writers = OtherWriters::default();
        let harmless =
            [("manager", 0), ("dogwatch", 1), ("dogwatch", 2), ("kubectl-edit", 3), ("manager", 4)];
        for (manager, second) in harmless {
            assert_eq!(
                other_writers.observe(&written_by(manager, second), None),
                None,
                "{manager} at {second}"
            );
        }
        let notebook = written_by("manager", 5);
        assert!(other_writers.observe(&notebook, None).unwrap().message.contains("\"manager\""));
        assert_eq!((other_writers.pause(&notebook), other_writers.paused()), (Some(PAUSE), 1));

        tokio::time::advance(PAUSE + Duration::from_secs(1)).await;
        assert_eq!(
            (other_writers.observe(&notebook, None), other_writers.pause(&notebook), other_writers.paused()),
            (None, None, 0)
        );
    }
}
