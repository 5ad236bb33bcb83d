//! The next write that a child needs. The reconciler sends it; `plan` prints it.

use serde_json::{Value, json};

use super::resource::Notebook;
use crate::operator::text::report::Effect;
use crate::operator::write::children::owner_reference;
use crate::operator::write::events::Notice;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Keep,
    /// The child is on its way out, and can be neither repaired nor made again yet.
    Wait,
    Create(Value),
    /// The patch that makes an orphan the Notebook's.
    Adopt(Value),
    Patch {
        patch: Value,
        effect: Effect,
        why: &'static str,
    },
    /// Nothing can be done until someone changes something.
    Blocked(Notice),
}

impl Step {
    pub fn foreign(kind: &str, name: &str) -> Self {
        let message =
            format!("{kind} {name} exists and does not belong to this Notebook, so it is left alone");
        Self::Blocked(Notice::warning("NameTaken", message))
    }

    /// How the Event begins that tells of this step's refusal.
    pub fn refusal_prefix(&self, kind: &str) -> String {
        format!("Cannot {} the {kind}: ", if matches!(self, Self::Create(_)) { "create" } else { "update" })
    }

    pub fn bad_name(problem: &str) -> Self {
        let message = format!("The name cannot work: {problem}. Create the Notebook under another name");
        Self::Blocked(Notice::warning("InvalidName", message))
    }
}

/// The metadata of a new child called `name`.
pub fn child_metadata(notebook: &Notebook, name: &str) -> Value {
    json!({"name": name, "namespace": notebook.namespace(), "ownerReferences": [owner_reference(notebook)]})
}
