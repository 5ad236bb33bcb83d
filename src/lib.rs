//! Sharded Kubernetes controllers that move work away from any replica whose watches stop working.
//!
//! Replicas of an operator form a [`Ring`] and share out the namespaces. When one replica's watch is
//! forbidden or goes silent, or the replica dies, another serves its namespaces within the lease
//! period. Reconcilers and error policies are those of [`kube::runtime::Controller`]. An operator whose
//! objects relate across namespaces uses [`Watch::everywhere`] or [`ControllerBuilder::unsharded`].
//!
//! ```no_run
//! use std::sync::Arc;
//! use std::time::Duration;
//!
//! use dogwatch::{Action, Ring, Settings};
//! use k8s_openapi::api::apps::v1::Deployment;
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use kube::runtime::watcher;
//!
//! async fn reconcile(site: Arc<ConfigMap>, client: Arc<kube::Client>) -> kube::Result<Action> {
//!     // Writes through `client` are sent only while this replica holds the namespace of `site`.
//!     Ok(Action::await_change())
//! }
//!
//! fn error_policy(_: Arc<ConfigMap>, _: &kube::Error, _: Arc<kube::Client>) -> Action {
//!     Action::requeue(Duration::from_secs(5))
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let ring = Ring::new(Settings::new("my-operator"), kube::Config::infer().await?)?;
//!     ring.controller::<ConfigMap>(watcher::Config::default().labels("example.com/site"))
//!         .owns::<Deployment>(watcher::Config::default())
//!         .reconcile(reconcile, error_policy, Arc::new(ring.client()));
//!     Ok(ring.run().await?)
//! }
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cli` (default) | The `dogwatch` binary. An operator of your own wants `default-features = false`. |
//! | `aws-lc-rs` | TLS by aws-lc-rs in place of ring, unless the process has [installed](install_crypto) a provider. |
//! | `opentelemetry` | Trace context on API calls, and on Leases so that a takeover is one trace. Set `TraceContextPropagator` as the global propagator. |
//! | `testbed` | A local control plane and a fault proxy, to test an operator against faults. |
//!
//! As with kube, the final binary chooses a Kubernetes version through a feature of `k8s-openapi`.

mod client;
mod controller;
mod error;
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "some of it is for `wrap` alone"))]
mod feed;
mod gate;
pub mod inspect;
mod lease;
mod membership;
pub mod objects;
mod observe;
mod protocol;
mod ring;
mod runtime;
pub mod settings;
#[cfg(feature = "testbed")]
pub mod testbed;
#[cfg(feature = "cli")]
pub mod wrap;

#[doc(no_inline)]
pub use kube::runtime::controller::Action;

pub use self::client::crypto::install_crypto;
#[cfg(feature = "cli")]
pub use self::client::tool::tool_client;
pub use self::controller::{Cache, ControllerBuilder, Rules, Watch, Watchable, apply, covers};
pub use self::error::Error;
pub use self::feed::list_pages;
pub use self::gate::{NotOwner, Tenure};
pub use self::membership::{Handle, Ring};
pub use self::protocol::shard_of;
pub use self::settings::Settings;
