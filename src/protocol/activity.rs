//! What a member publishes of its wrapped operator's requests.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Activity {
    /// The watches for which [`Operator::watches`](super::Operator::watches) has no room, compressed.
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
