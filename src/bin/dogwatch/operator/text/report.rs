//! What the operator tells the command line: data to print as a table or as JSON.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use crate::operator::read::requests::Requests;

/// What is said of a stop that [erases the user's files](Explanation::loses_files).
pub const LOSES_FILES: &str = "its files are on no lasting volume, and go with the pod";

/// What taking over would do.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// Every session found, also those with nothing to do.
    pub sessions: Vec<SessionPlan>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionPlan {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub changes: Vec<Change>,
    /// Why dogwatch could not tell that this session is idle, if it could not.
    pub cannot_cull: Option<String>,
    /// When and why a limit ends the session, if that is not at the takeover but soon after.
    pub ends_soon: Option<String>,
}

impl SessionPlan {
    /// A session with nothing to do.
    pub fn new(kind: &'static str, namespace: &str, name: &str) -> Self {
        Self {
            kind,
            namespace: namespace.into(),
            name: name.into(),
            changes: Vec::new(),
            cannot_cull: None,
            ends_soon: None,
        }
    }

    /// Whether a running pod would be restarted, stopped or deleted.
    pub fn disrupts(&self) -> bool {
        self.changes
            .iter()
            .any(|change| matches!(change.effect, Effect::Restart | Effect::Stop | Effect::Delete))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub effect: Effect,
    /// The object written, as `Kind/name`.
    pub object: String,
    pub detail: String,
}

impl Change {
    pub fn new(effect: Effect, kind: &str, name: &str, detail: impl Into<String>) -> Self {
        Self { effect, object: format!("{kind}/{name}"), detail: detail.into() }
    }
}

/// What a change means for the session's user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Effect {
    /// Bookkeeping on an object's own metadata.
    Adopt,
    Create,
    /// An edit that leaves the pod alone.
    Change,
    Start,
    Stop,
    Restart,
    Delete,
    /// An edit that is not in effect, and restarts nothing now.
    Pending,
    /// Nothing is written, and a Warning Event says why.
    Blocked,
    /// Its URL is, or lies under, that of an older session in another namespace.
    Clash,
    /// Nothing happens now, but the predecessor's rules may later cost its user something.
    Risk,
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Why a session is in the state it is in, and what will happen to it.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    /// One word: `running`, `starting`, `failed`, `stopping`, `stopped`, `hibernated` or `deleting`.
    pub state: String,
    /// Why it is in that state.
    pub reason: Option<String>,
    pub created: Option<Timestamp>,
    /// What it takes while it runs.
    pub requests: Requests,
    pub last_activity: Option<Timestamp>,
    /// When it will be stopped if nothing happens in it.
    pub stops_at: Option<Timestamp>,
    /// A stop erases the user's files, because no volume that outlasts the pod holds them.
    pub loses_files: bool,
    /// The server's endpoints that refuse the culler, so that work which shows only there is not seen.
    pub unread_signals: Vec<String>,
    /// One sentence on what culling will or cannot do.
    pub culling: String,
    /// The fields that were edited and are not in effect.
    pub pending_edits: Vec<String>,
    /// What is wrong with it. Empty for a healthy session, also a stopped one.
    pub problems: Vec<String>,
}

/// One RBAC rule, needed in every namespace served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Right {
    /// The API group; empty for the core group.
    pub group: &'static str,
    /// The resource, or `resource/subresource`.
    pub resource: &'static str,
    pub verbs: &'static [&'static str],
    /// What it is needed for, to follow the word "to".
    pub purpose: &'static str,
    /// Sessions are served without it too.
    pub is_optional: bool,
}

impl Right {
    pub fn new(
        group: &'static str,
        resource: &'static str,
        verbs: &'static [&'static str],
        purpose: &'static str,
    ) -> Self {
        Self { group, resource, verbs, purpose, is_optional: false }
    }

    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}

/// A session that asks for requests which a session in another namespace was getting first.
#[derive(Clone, Debug)]
pub struct Clash {
    pub namespace: String,
    pub name: String,
    /// Follows the session's name in a sentence.
    pub detail: String,
}

/// A controller that dogwatch replaces and that is still running.
#[derive(Clone, Debug)]
pub struct RunningPredecessor {
    /// How it shows, as a sentence.
    pub evidence: String,
    pub fix: String,
}
