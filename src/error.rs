//! Why a ring cannot start.

/// Why a [`Ring`](crate::Ring) cannot be built or run. Faults of the cluster are not among them:
/// a running ring retries and reports those.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A value in [`Settings`](crate::Settings) cannot work.
    #[error("invalid {setting}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// Which one, in words: `lease duration`.
        setting: &'static str,
        /// What is wrong with it, and what would do.
        problem: String,
    },
    /// A controller cannot run as it was described.
    #[error("controller {controller}: {problem}")]
    #[non_exhaustive]
    Controller {
        /// Its name.
        controller: String,
        /// The reason.
        problem: String,
    },
    /// The certificates or credentials of the [`kube::Config`] cannot be used.
    #[error("cannot set up the Kubernetes client")]
    Client(#[source] Box<kube::Error>),
    /// The admin port cannot be opened.
    #[error("cannot listen on {addr}: {cause}")]
    #[non_exhaustive]
    Listen {
        /// Its address.
        addr: std::net::SocketAddr,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A `DOGWATCH_*` variable is misspelt, or its value cannot be read.
    #[error("{variable}: {problem}")]
    #[non_exhaustive]
    Variable {
        /// Its name.
        variable: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The process lacks something: a Tokio runtime, signal handlers or randomness.
    #[error("cannot start: {0}")]
    Process(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Client(Box::new(error))
    }
}
