//! Leases: how they are stored, and the requests that read and write them.

pub(crate) mod api;
#[cfg(test)]
mod fixtures;
pub(crate) mod format;
pub(crate) mod listing;
pub(crate) mod predecessor;
pub(crate) mod ring;
pub(crate) mod watch_list;
