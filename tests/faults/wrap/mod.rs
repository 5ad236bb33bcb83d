//! `dogwatch wrap` around operators that know nothing of it.

mod beside_bare;
mod chain;
pub mod crew;
mod deafness;
mod elections;
mod finishing;
mod identity;
mod locks;
mod many;
mod metadata;
mod outage;
mod parent;
mod probes;
pub mod problems;
pub mod proxy;
mod puppet;
mod rollout;
mod sharding;
mod table;
mod watching;
