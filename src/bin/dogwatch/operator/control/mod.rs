//! The steps that every kind's controller takes: writing for a session, restarting it, checking it on a
//! schedule, ending it at a limit, and retrying.

pub mod culler;
pub mod ending;
pub mod restart;
pub mod retry;
pub mod schedule;
pub mod writer;
