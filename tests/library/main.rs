//! The library as other operators use it: rings inside the test's process, on a real API server.

#![cfg(feature = "testbed")]
#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../common/mod.rs"]
mod common;

mod adoption;
// Tests start in the order of their names, and this one waits longest.
mod backing_off;
mod bulk;
mod client;
mod echoes;
mod everywhere;
mod examples;
mod fault_table;
mod isolation;
mod lapse;
mod like_kube;
mod main_function;
mod overlap;
mod ownership;
mod pages;
mod predecessor;
mod relations;
mod routes;
mod sharing;
mod standbys;
mod support;
mod tenures;
mod unsharded;
