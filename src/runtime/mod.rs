//! The process's own clock and tasks.

mod clock;
pub(crate) mod signals;
pub(crate) mod supervisor;
