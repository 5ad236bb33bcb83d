//! The marks by which a child without an owner is known to have been made for a Notebook.

use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::mark;
use super::resource::{KIND, NAME_LABEL, Notebook, StatefulSet};
use crate::operator::write::children::{Ownership, owner_reference};

/// The name of the Notebook that dogwatch made or adopted `statefulset` for.
pub fn made_for(statefulset: &StatefulSet) -> Option<String> {
    #[derive(Default, Deserialize)]
    struct Spec {
        template: Template,
    }
    #[derive(Default, Deserialize)]
    struct Template {
        metadata: Value,
    }
    statefulset.annotations().get(mark::ANNOTATION)?;
    statefulset.spec.read::<Spec>().template.metadata["labels"][NAME_LABEL].as_str().map(str::to_owned)
}

pub fn ownership<'a>(notebook: &Notebook, live: Option<&'a StatefulSet>) -> Ownership<'a, StatefulSet> {
    Ownership::of(KIND, &notebook.metadata, live, |live| made_for(live).as_deref() == Some(notebook.name()))
}

/// Whether the StatefulSet is the Notebook's, or will be.
pub fn is_own(notebook: &Notebook, statefulset: &StatefulSet) -> bool {
    !matches!(ownership(notebook, Some(statefulset)), Ownership::Foreign)
}

/// The merge patch that makes an orphan the Notebook's.
pub fn adoption(notebook: &Notebook) -> Value {
    json!({"metadata": {"ownerReferences": [owner_reference(notebook)]}})
}
