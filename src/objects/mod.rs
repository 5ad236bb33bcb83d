//! Kubernetes' own formats, for the library and the binary alike.

pub mod event;
pub mod metadata;
pub mod names;
pub mod quantity;
pub(crate) mod selector;
