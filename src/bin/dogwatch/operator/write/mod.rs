//! Writing the objects around a session: its children and its Events.

pub mod children;
pub mod events;
pub mod template;
