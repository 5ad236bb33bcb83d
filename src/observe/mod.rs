//! What a replica shows of itself: admin routes, metrics, log lines, the text of Events, and traces.
//! It is told what has happened, and decides nothing.

pub(crate) mod admin;
pub(crate) mod handover_trace;
pub(crate) mod metrics;
pub(crate) mod reporter;
pub(crate) mod slowness;
pub(crate) mod status;
pub(crate) mod trace_context;
