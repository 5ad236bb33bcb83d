//! Which namespaces a selector leaves to be served.

use std::sync::{Arc, OnceLock};

use crate::feed::WatchedKind;

/// The Namespaces that match the ring's selector, if it has one.
#[derive(Default)]
pub(super) struct Selection(pub(super) OnceLock<Arc<WatchedKind>>);

impl Selection {
    pub(super) fn includes(&self, namespace: &str) -> bool {
        namespace.is_empty() || self.0.get().is_none_or(|kind| kind.get("", namespace).is_some())
    }
}
