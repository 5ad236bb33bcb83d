//! The two ways a step goes wrong: a problem for the session's owner, or an error to retry.

use crate::operator::read::namespaces;
use crate::operator::text::redact::{self, Redactor};
use crate::operator::write::children;

/// Goes into `status.error` and a Warning Event, so its message must hold no secret.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: &'static str,
    pub message: String,
    pub class: Class,
    /// The cluster refused something that is valid: by quota, admission or RBAC. That counts as a failed
    /// reconcile, which a user's own mistake does not.
    pub is_refusal: bool,
}

/// Whether trying again can help.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// The session cannot be made as it is specified.
    Permanent,
    /// It may clear by itself.
    Transient,
    /// The operator lacks a right, and must notice at once when it has it again.
    Forbidden,
}

impl Problem {
    pub fn new(reason: &'static str, class: Class, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), class, is_refusal: false }
    }

    pub fn invalid(why: String) -> Self {
        Self::new("InvalidSpec", Class::Permanent, why)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", if .0.is_refusal { redact::REFUSED } else { .0.message.as_str() })]
    Problem(Problem),
    #[error("the object changed meanwhile")]
    Stale,
    #[error("{}", namespaces::TERMINATING)]
    Terminating,
    #[error("no random bytes for a token: {0}")]
    Random(#[from] getrandom::Error),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// As `from`, but a refusal is passed on to the session's owner, less its secrets.
    pub fn of_write(error: kube::Error, attempt: &str, redactor: &Redactor) -> Self {
        match &error {
            kube::Error::Api(status) if children::refusal(&error).is_some() || status.code == 404 => {
                let class = match status.code {
                    _ if redact::is_rbac(status) => Class::Forbidden,
                    404 | 500 => Class::Transient,
                    _ => Class::Permanent,
                };
                let message = format!("cannot {attempt}: {}", redactor.refusal(status));
                let is_refusal = !children::is_invalid(&error);
                Problem { is_refusal, ..Problem::new("ChildRefused", class, message) }.into()
            }
            _ => error.into(),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match &error {
            _ if children::is_stale(&error) => Self::Stale,
            _ if namespaces::is_terminating(&error) => Self::Terminating,
            _ => Self::Failed(redact::for_log(&error)),
        }
    }
}

/// Keeps a step's problem in `first`, unless an earlier step's is there, so that the later steps still run.
/// Returns `None` if the step had a problem.
pub fn set_aside<T>(outcome: Result<T, Error>, first: &mut Option<Problem>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::Problem(problem)) => {
            first.get_or_insert(problem);
            Ok(None)
        }
        other => other.map(Some),
    }
}
