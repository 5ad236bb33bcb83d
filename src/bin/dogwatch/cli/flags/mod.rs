//! The flags that several commands take, and what each leads to.

mod cluster;
pub mod names;
mod namespaces;
mod replica;
mod tool;
pub mod variables;

pub use cluster::ClusterFlags;
pub use namespaces::NamespaceScope;
pub use replica::ReplicaFlags;
pub use tool::{ToolFlags, status_of};
