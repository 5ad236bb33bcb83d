//! When a running session may be disturbed: by an edit, or by a stop that is due.

pub mod edits;
pub mod pause;
pub mod stops;
