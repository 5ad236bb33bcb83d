//! The flags that several commands take, and what each leads to.

mod cluster;
pub mod names;
mod namespaces;
mod replica;
pub mod slips;
mod tool;
pub mod variables;

pub use cluster::ClusterFlags;
pub use namespaces::NamespaceScope;
pub use replica::ReplicaFlags;
pub use tool::{RingFlags, ToolFlags, status_of};
