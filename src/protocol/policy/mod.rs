//! Who should hold and cache what. None of this can make a second writer: a wrong decision costs a move.
//!
//! [`peers`] tells who is alive, and [`troubles`] what fails here. From those and the map, [`ring`] works out which
//! shards need a successor and who is first in line. That replica takes them in [`candidacy`], by writing the map.
//! [`holdings`] then follows the map, and [`standby`] keeps the caches for the next time.

pub(super) mod candidacy;
mod coverage;
pub(super) mod holdings;
pub(super) mod peers;
mod placement;
pub(super) mod probation;
pub(super) mod ring;
pub(super) mod standby;
pub(super) mod troubles;
