//! `dogwatch wrap` around operators that know nothing of it.

mod crew;
mod deafness;
mod elections;
mod metadata;
mod parent;
mod proxy;
mod sharding;
mod table;
