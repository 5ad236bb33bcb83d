//! The process's own clock, tasks and threads.

mod clock;
pub(crate) mod signals;
pub(crate) mod supervisor;
pub(crate) mod threads;
