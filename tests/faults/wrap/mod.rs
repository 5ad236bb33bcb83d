//! `dogwatch wrap` around operators that know nothing of it.

mod chain;
pub mod crew;
mod deafness;
mod elections;
mod finishing;
mod identity;
mod locks;
mod metadata;
mod outage;
mod parent;
pub mod proxy;
mod sharding;
mod table;
