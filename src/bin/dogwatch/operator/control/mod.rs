//! The steps that every kind's controller takes: writing for a session, restarting it, checking it on a
//! schedule, and retrying.

pub mod restart;
pub mod retry;
pub mod schedule;
pub mod writer;
