//! Drives the protocol against the real clock and API server. It knows what a shard is for only
//! through [`Work`].

mod crashes;
mod driver;
mod events;
mod replica;
mod run;
mod work;

pub(crate) use self::replica::Replica;
pub(crate) use self::run::{NamedTask, run};
pub(crate) use self::work::Work;
