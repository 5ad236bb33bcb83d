//! Faults on real `dogwatch run` and `dogwatch wrap` processes and a real API server, with a lease period of 15 s.
//!
//! Times come from the API server's audit log. `--show-output` prints each on a line that starts
//! with `measured:`. `TEST_BINARY=$(.ci/released)` runs the tests on the released build.

#![cfg(feature = "cli")]
#![allow(clippy::unwrap_used, clippy::expect_used)]

/// Makes a test of a scenario in each scope. One marked `full` is left to the full suite.
macro_rules! scopes {
    ($scenario:ident: cluster, listed) => {
        scopes!(@ $scenario: [] cluster Cluster, [] listed Listed);
    };
    ($scenario:ident: cluster, full listed) => {
        scopes!(@ $scenario: [] cluster Cluster, [#[ignore = "slow"]] full_listed Listed);
    };
    ($scenario:ident: listed, full cluster) => {
        scopes!(@ $scenario: [] listed Listed, [#[ignore = "slow"]] full_cluster Cluster);
    };
    ($scenario:ident: full cluster, full listed) => {
        scopes!(@ $scenario: [#[ignore = "slow"]] full_cluster Cluster, [#[ignore = "slow"]] full_listed Listed);
    };
    (@ $scenario:ident: $([$(#[$attribute:meta])?] $test:ident $scope:ident),+) => {
        mod $scenario {$(
            #[tokio::test]
            $(#[$attribute])?
            async fn $test() {
                super::$scenario(crate::rig::Scope::$scope).await;
            }
        )+}
    };
}

#[path = "../common/mod.rs"]
mod common;
mod rig;

mod alerts;
mod alone;
mod at_rest;
mod crash_loop;
mod damaged;
mod events;
mod false_alarms;
mod lagging;
mod leases;
mod load;
mod mistakes;
mod neighbours;
mod network;
mod replicas;
mod resources;
mod rights;
mod second_writer;
mod shared;
mod slow;
mod standbys;
mod start_up;
mod table;
mod upgrade;
mod watches;
mod wrap;
mod writes;
