//! The testbed against the real API server. Other tests are only as good as these faults are real.

#![cfg(feature = "testbed")]
#![allow(clippy::unwrap_used, clippy::expect_used)]

#[cfg(target_os = "linux")]
mod cleanup;
#[path = "../common/mod.rs"]
mod common;
mod connections;
mod damage;
mod delays;
#[allow(dead_code)]
#[path = "../../examples/fault_proxy.rs"]
mod example;
mod faults;
mod fixture;
mod plane;
#[cfg(target_os = "linux")]
mod process;
mod proxy;
mod reading;
