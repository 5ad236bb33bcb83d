//! What one probe of a session found.

use crate::operator::read::clock;
use k8s_openapi::jiff::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub struct Observation {
    /// When the first answer came, or failed to.
    pub at: Timestamp,
    pub activity: Activity,
    /// When the server says it started.
    pub server_started: Option<Timestamp>,
    /// The latest times of activity that the server named. `None` if it is at work, or if a probe failed.
    pub reported: Option<Vec<Timestamp>>,
    /// The endpoints that refused the probe, where others were enough to judge by.
    pub unread: Vec<String>,
    /// The server is not Jupyter, and CPU use is all there is to go by. CPU use tells nothing of the past.
    pub by_cpu_alone: bool,
    /// Who bears it out, if nothing answered.
    pub witness: Witness,
    /// The host and port at which nothing answered.
    pub silent_address: Option<String>,
}

impl Observation {
    /// No sign of activity, past or present.
    pub fn quiet(at: Timestamp) -> Self {
        let (server_started, reported, unread, by_cpu_alone, witness, silent_address) = Default::default();
        Self {
            at,
            activity: Activity::Quiet { last: None },
            server_started,
            reported,
            unread,
            by_cpu_alone,
            witness,
            silent_address,
        }
    }

    /// What is known of a server that was not probed.
    pub fn unknown(why: Unknown) -> Self {
        Self { activity: Activity::Unknown(why), ..Self::quiet(clock::now()) }
    }
}

/// What shows that a silence is the session's own, and no fault on the way from this replica.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Witness {
    #[default]
    Nobody,
    /// When a session on the same node last answered this replica.
    Neighbour(Timestamp),
    /// The kubelet or a gateway cannot reach the session either.
    ThirdParty,
}

impl Witness {
    /// Whether the way to the session has worked since it fell silent. An answer from before shows nothing:
    /// the two may have been cut off together.
    pub fn confirms(self, silent_since: Timestamp) -> bool {
        self == Self::ThirdParty || matches!(self, Self::Neighbour(at) if at > silent_since)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Activity {
    /// Something is at work right now.
    Busy,
    /// Nothing is at work, and `last` is the latest activity that the server remembers.
    Quiet {
        last: Option<Timestamp>,
    },
    Unknown(Unknown),
}

impl Activity {
    /// What two signals say together: work on either is work, and only two quiet signals are quiet.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Busy, _) | (_, Self::Busy) => Self::Busy,
            (Self::Unknown(why), _) | (_, Self::Unknown(why)) => Self::Unknown(why),
            (Self::Quiet { last: one }, Self::Quiet { last: other }) => Self::Quiet { last: one.max(other) },
        }
    }

    /// Whether the server has answered. Missing CPU metrics leave its idleness unknown, but not its age.
    pub fn is_answer(&self) -> bool {
        !matches!(self, Self::Unknown(why) if !matches!(why, Unknown::NoMetrics(_)))
    }

    /// The `result` label of `dogwatch_idle_probes_total`.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Busy => "active",
            Self::Quiet { .. } => "idle",
            Self::Unknown(_) => "unknown",
        }
    }
}

/// Why a probe told nothing. The text goes into Events and logs, so it never quotes the server's answer,
/// which the session's user controls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unknown {
    #[error("the probe timed out")]
    Timeout,
    #[error("the probe could not connect, or lost its connection")]
    NoConnection,
    #[error("the probe was redirected (HTTP {0})")]
    Redirect(u16),
    #[error("the probe got HTTP {0}")]
    Status(u16),
    #[error("the answer is over 1 MiB")]
    TooLarge,
    #[error("the answer is not the JSON that Jupyter sends")]
    BadJson,
    #[error("the answer holds a missing or unreadable timestamp")]
    BadTimestamp,
    #[error("the answer holds a timestamp in the future")]
    FutureTimestamp,
    #[error("a kernel is in a state that says nothing of its use")]
    KernelState,
    #[error("the session's address or token cannot be put in a request")]
    BadTarget,
    #[error("the session does not own the Service that has its name")]
    NoService,
    #[error("it is not Jupyter: its image must serve /api/kernels, or set --cull-cpu-threshold")]
    NotJupyter,
    /// With the flag that has the CPU threshold.
    #[error("the metrics API has no CPU usage for the pod (without a metrics API, set {0} off)")]
    NoMetrics(&'static str),
    #[error("there is no fresh observation of this run")]
    Stale,
}

impl Unknown {
    /// Whether nothing answered. A server that refuses the probe is up, and may well be in use.
    pub fn is_unreachable(self) -> bool {
        matches!(self, Self::Timeout | Self::NoConnection | Self::Status(502..=504))
    }

    /// Whether the answer means that this URL is not offered to us, and never will be.
    pub fn is_refusal(self) -> bool {
        matches!(
            self,
            Self::Redirect(_) | Self::Status(400..=407 | 410 | 501) | Self::BadJson | Self::NotJupyter
        )
    }
}
