//! Whether an edit of a running session waits for its next start.

use std::time::Duration;

use kube::api::ObjectMeta;

use crate::operator::read::namespaces::Namespaces;
use crate::operator::text::values;
use crate::operator::write::events::Notice;

/// The annotation that chooses, on a session or a Namespace.
pub const APPLY_EDITS: &str = "dogwatch.dev/apply-edits";
/// The annotation that asks for a restart, which applies the edits that wait.
pub const RESTART: &str = "dogwatch.dev/restart";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Apply {
    /// As the kind's own controller does.
    Default,
    NextStart,
}

impl Apply {
    pub fn parse(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "default" => Ok(Self::Default),
            "next-start" => Ok(Self::NextStart),
            _ => Err(format!("{text:?} is neither default nor next-start")),
        }
    }

    /// When the session's edits apply: by its own annotation, else by its namespace's, else by `self`, the
    /// flag. An annotation that cannot be read counts as `next-start`, which loses no work, and comes with a
    /// notice for the session's owner.
    pub async fn of(
        self,
        session: &ObjectMeta,
        namespaces: &Namespaces,
        max_age: Duration,
    ) -> kube::Result<(Self, Option<Notice>)> {
        let own = session.annotations.as_ref().and_then(|annotations| annotations.get(APPLY_EDITS));
        let (whose, asked) = match values::read(own.map(String::as_str), Self::parse) {
            Ok(None) => {
                let namespace = session.namespace.as_deref().unwrap_or_default();
                let text = namespaces.annotation(namespace, APPLY_EDITS, max_age).await?;
                ("namespace", values::read(text.as_deref(), Self::parse))
            }
            own => ("session", own),
        };
        Ok(match asked {
            Ok(asked) => (asked.unwrap_or(self), None),
            Err(problem) => {
                let message = format!("The {whose}'s annotation {APPLY_EDITS}: {problem}. Using next-start");
                (Self::NextStart, Some(Notice::warning("InvalidAnnotation", message)))
            }
        })
    }
}
