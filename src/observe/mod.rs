//! What a replica shows of itself: admin routes, metrics, log lines, the text of Events, and traces.
//! It is told what has happened, and decides nothing.

pub(crate) mod admin;
pub(crate) mod admin_port;
mod handover_trace;
mod metrics;
mod reporter;
mod slowness;
mod status;
mod trace_context;

pub(crate) use self::handover_trace::Traces;
pub(crate) use self::metrics::Metrics;
pub(crate) use self::reporter::Reporter;
pub use self::slowness::Slowness;
pub(crate) use self::status::{LastStep, Probes, ReplicaState, Status, WorkStatus};
pub(crate) use self::trace_context::{adopt, traceparent};
