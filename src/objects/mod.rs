//! Kubernetes' own formats, as operators need them: Events, metadata, names and quantities.

pub mod event;
pub mod metadata;
pub mod names;
pub mod quantity;
pub(crate) mod selector;
