//! One module for each subcommand: its own flags, and `run`.

pub mod bundle;
pub mod demo;
pub mod doctor;
pub mod drain;
pub mod explain;
pub mod hand_back;
pub mod inject;
pub mod pause;
pub mod plan;
pub mod run;
pub mod sessions;
pub mod status;
pub mod wrap;
