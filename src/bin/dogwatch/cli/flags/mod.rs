//! The flags that several commands take, and what each leads to.

mod cluster;
mod member;
pub mod names;
mod namespaces;
mod replica;
mod tool;
pub mod typos;
pub mod variables;
mod wrap;

pub use cluster::{ClusterFlags, account_in};
pub use namespaces::NamespaceScope;
pub use replica::ReplicaFlags;
pub use tool::{RingFlags, ToolFlags, status_of};
pub use wrap::{WrapFlags, names_kopf};
