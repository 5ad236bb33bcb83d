//! The process's own clock, tasks and threads, and how those tasks hear of the ring.

mod clock;
pub(crate) mod ring_link;
pub(crate) mod signals;
pub(crate) mod supervisor;
pub(crate) mod threads;
pub(crate) mod witness;
