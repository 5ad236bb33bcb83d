//! The ways in which a pass ends early. Only refusals and failed requests are errors of the ring.

use crate::operator::text::redact;
use crate::operator::write::children;
use crate::operator::write::events::Notice;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something that only the Notebook's owner can put right. An Event tells them.
    #[error("{}", .0.message)]
    Mistake(Notice),
    /// A refusal by the cluster: quota, admission or RBAC. An Event tells the Notebook's owner.
    #[error("{}", redact::REFUSED)]
    Refused(Notice),
    #[error("cannot {attempt}: {}", redact::for_log(.cause))]
    Request { attempt: String, cause: kube::Error },
    #[error("a child is still being deleted")]
    Leaving,
    #[error("the Notebook changed meanwhile")]
    Stale,
}

impl Error {
    pub fn trying(attempt: &str) -> impl Fn(kube::Error) -> Self {
        move |cause| {
            if children::is_stale(&cause) {
                Self::Stale
            } else {
                Self::Request { attempt: attempt.into(), cause }
            }
        }
    }
}
