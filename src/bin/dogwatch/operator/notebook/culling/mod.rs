//! The Notebook's side of the culler.

mod judge;
mod limits;
mod run;
mod signals;

pub use limits::IDLE_TIME;
pub use run::NotebookRun;
