//! A real control plane on loopback and a proxy that breaks it, for testing operators.
//!
//! A [`ControlPlane`] runs `etcd` and `kube-apiserver`. Each [`Replica`] under test gets a [`User`] of its
//! own and reaches the API server through a [`Proxy`], where a [`Fault`] can be injected into chosen
//! [`Requests`]. A [`Rig`] tells when their ring has settled, and the [audit log](ControlPlane::audit) who wrote
//! what. [`ControlPlane::fault_table`] does all of that in one call, and a [`Comparison`] runs an operator
//! bare and under `dogwatch wrap`.
//!
//! ```no_run
//! use std::process::Command;
//!
//! use dogwatch::testbed::{ControlPlane, Fault, Requests};
//!
//! # async fn test() -> Result<(), dogwatch::testbed::Error> {
//! let plane = ControlPlane::builder().check_one_writer().start().await?;
//! let replica = plane.replica("a", Command::new("target/debug/my-operator")).await?;
//! plane.rig("default", "my-operator").settle(std::slice::from_ref(&replica)).await?;
//!
//! let stuck = replica.proxy.inject(Requests::watches().resource("pods"), Fault::Silence);
//! // Change a Pod here, and wait for the operator to notice.
//! assert!(stuck.hits() > 0);
//! stuck.lift();
//! # Ok(())
//! # }
//! ```
//!
//! Dropping these values ends their processes and removes their files, and so does the death of the
//! test itself, even by SIGKILL. The testbed needs a Unix, and is tested on Linux.

/// `Debug` with only these fields, for a type whose others hold a token or a client.
macro_rules! debug_fields {
    ($type:ident: $($field:ident),+) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($type))$(.field(stringify!($field), &self.$field))+.finish_non_exhaustive()
            }
        }
    };
}

mod admin;
mod audit;
mod comparison;
mod error;
mod fault_table;
mod guard;
mod install;
mod kubeconfig;
mod listener;
mod objects;
mod plane;
mod port;
mod process;
mod proxy;
mod requests;
mod rig;
mod rights;
mod servers;
mod user;
mod wait;
mod webhook;

pub use audit::AuditEntry;
pub use comparison::{Comparison, Event, EventRow, EventTable, Outcome, Workload};
pub use error::Error;
pub use fault_table::{FaultTable, Job, Row, Trial};
pub use install::Progress;
pub use plane::{ControlPlane, ControlPlaneBuilder, Snapshot};
pub use port::Port;
pub use process::Process;
pub use proxy::{Fault, Proxy, ProxyBuilder, Rule};
pub use requests::Requests;
pub use rig::{Ledger, Replica, Rig, Term, name_in_shard};
pub use rights::{Grant, Rights};
pub use user::User;
pub use webhook::{ConversionWebhook, HangingWebhook};
