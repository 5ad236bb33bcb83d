//! The Notebook's side of the culler.

mod judge;
mod limits;
mod run;
mod signals;

pub use run::NotebookRun;
