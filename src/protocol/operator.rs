//! What a member publishes of the program that it wraps. The protocol only passes this on.

use core::net::SocketAddr;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::protocol::Shard;

/// The program that a member wraps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Operator {
    pub(crate) state: String,
    /// How often it has failed under this member.
    pub(crate) faults: u32,
    /// Why it failed last, if that was lately.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fault: Option<String>,
    #[serde(skip_serializing_if = "Activity::is_empty")]
    pub(crate) activity: Activity,
    /// What it watches while it is at work, as paths with selectors. `activity` may have more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) watches: Vec<String>,
    /// What this member has learnt by running it.
    #[serde(skip_serializing_if = "Experience::is_empty")]
    pub(crate) experience: Experience,
}

/// What one member tells the others about the program that they wrap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Experience {
    /// Empty if the member was not told. It then takes no part in trials.
    pub(crate) revision: String,
    pub(crate) trial: Trial,
    pub(crate) holds_any: bool,
    /// Its pod is being ended, and its operator finishes its last step.
    pub(crate) is_ending: bool,
    /// How long the operator has needed to become ready.
    pub(crate) start_seconds: u64,
    pub(crate) warmth: Warmth,
    /// Where the operator takes calls now.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) listens_on: Vec<SocketAddr>,
    /// It is at work, and all its watches are proven.
    pub(crate) is_current: bool,
    /// The shards of which one may hold an object that crashes it.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) crashed_with: BTreeSet<Shard>,
}

impl Experience {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Whether a revision of the operator is known to start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Trial {
    /// This member wants a shard, since it cannot run the operator without one.
    Asking,
    Passed,
    Failed,
    #[default]
    #[serde(other)]
    Pending,
}

/// Whether standbys run the operator. A later variant rests on more evidence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", rename_all = "lowercase")]
pub(crate) enum Warmth {
    /// It has not been seen to hold an election, so it must run only once.
    #[default]
    Unknown,
    /// It asks for the Lease of its election before it writes anything.
    Elects,
    /// It has become ready on a standby.
    Warm,
    /// It cannot wait on a standby: it writes there, or is ready only as the leader.
    Cold,
}

/// serde's own stand-in for the names of later releases would have to be the last variant.
impl From<String> for Warmth {
    fn from(name: String) -> Self {
        match &*name {
            "elects" => Self::Elects,
            "warm" => Self::Warm,
            "cold" => Self::Cold,
            _ => Self::Unknown,
        }
    }
}

/// What a member publishes of its operator's requests.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Activity {
    /// The watches for which [`Operator::watches`] has no room, compressed.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub(crate) more_watches: Arc<str>,
    /// Tells one version of the operator from another, since a new one may watch less.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) version: String,
    /// For each kind that this version has watched steadily, one such watch, and whether its absence alone is a
    /// problem.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) usual_watches: BTreeMap<String, bool>,
    /// What keeps the operator from its work, and no takeover would mend: a sentence for each reason.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) problems: BTreeMap<String, String>,
}

impl Activity {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Only the problems' reasons. Everything else can name namespaces and objects.
    pub(crate) fn without_names(&self) -> Self {
        let problems = self.problems.keys().map(|reason| (reason.clone(), "see `dogwatch status`".into()));
        Self { problems: problems.collect(), ..Self::default() }
    }
}
