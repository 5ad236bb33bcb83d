//! A real control plane on loopback and a proxy that breaks it, for testing operators.
//!
//! A [`ControlPlane`] runs `etcd` and `kube-apiserver`. Each replica under test gets a [`User`] of its
//! own and reaches the API server through a [`Proxy`], where a [`Fault`] can be injected into chosen
//! [`Requests`]. The [audit log](ControlPlane::audit) then tells who wrote what. [`ControlPlane::fault_table`] does
//! all of that in one call.
//!
//! ```no_run
//! use std::process::Command;
//!
//! use dogwatch::testbed::{ControlPlane, Fault, Process, Requests, Rights};
//!
//! # async fn test() -> Result<(), dogwatch::testbed::Error> {
//! let plane = ControlPlane::start().await?;
//! let user = plane.user("replica-a").await?;
//! user.grant(Rights::all()).await?;
//! let proxy = user.proxy()?;
//!
//! let mut operator = Command::new("target/debug/my-operator");
//! operator.env("KUBECONFIG", proxy.kubeconfig());
//! let replica = Process::spawn(operator, plane.dir().join("replica-a.log"))?;
//!
//! let stuck = proxy.inject(Requests::watches().resource("pods"), Fault::Silence);
//! // Change a Pod here, and wait for the operator to notice.
//! assert!(stuck.hits() > 0);
//! stuck.lift();
//! # Ok(())
//! # }
//! ```
//!
//! Dropping these values ends their processes and removes their files, and so does the death of the
//! test itself, even by SIGKILL. The testbed needs a Unix, and is tested on Linux.

mod audit;
mod error;
mod fault_table;
mod guard;
mod install;
mod kubeconfig;
mod ledger;
mod listener;
mod objects;
mod plane;
mod port;
mod process;
mod proxy;
mod requests;
mod rights;
mod servers;
mod user;
mod wait;
mod webhook;

pub use audit::AuditEntry;
pub use error::Error;
pub use fault_table::{FaultTable, Job, Row, Trial};
pub use install::Progress;
pub use ledger::{Ledger, Term};
pub use plane::{ControlPlane, ControlPlaneBuilder, Snapshot};
pub use port::Port;
pub use process::Process;
pub use proxy::{Fault, Proxy, ProxyBuilder, Rule};
pub use requests::Requests;
pub use rights::{Grant, Rights};
pub use user::User;
pub use webhook::{ConversionWebhook, HangingWebhook};
