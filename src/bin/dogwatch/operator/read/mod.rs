//! Reading sessions and the objects around them, and keeping what was read small.

pub mod access;
pub mod clock;
pub mod feed;
pub mod listing;
pub mod namespaces;
pub mod packed;
pub mod pods;
pub mod requests;
pub mod resource;
pub mod storage;
pub mod stuck;

use std::collections::HashMap;

/// Before a full map grows, drops the entries that are no longer needed. It leaves as much room as
/// it keeps, so that an insertion costs constant time on average.
pub fn make_room<V>(map: &mut HashMap<String, V>, is_needed: impl Fn(&V) -> bool) {
    if map.len() == map.capacity() {
        map.retain(|_, value| is_needed(value));
        map.reserve(map.len());
    }
}
