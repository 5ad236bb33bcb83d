//! What a session may have, and when it may be disturbed: by an edit, or by a stop that is due.

pub mod account;
mod budget;
pub mod edits;
pub mod pause;
pub mod stops;
