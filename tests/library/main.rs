//! The library as other operators use it: rings inside the test's process, on a real API server.

#![cfg(feature = "testbed")]
#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../common/mod.rs"]
mod common;

mod adoption;
mod bulk;
mod echoes;
mod isolation;
mod overlap;
mod ownership;
mod predecessor;
mod relations;
mod standbys;
mod support;
mod write_loops;
