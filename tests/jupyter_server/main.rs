//! JupyterServers, served by real `dogwatch` processes on a real API server.
//!
//! There is no kubelet and no controller manager here, so the tests play both.

#![cfg(feature = "cli")]
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod access;
mod adoption;
mod amalthea;
mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod confinement;
mod culling;
mod edits;
mod expiry;
mod keeping;
mod lifecycle;
mod nodes;
mod outage;
mod pause;
mod real_jupyter;
mod upgrade;
mod way_back;
mod world;
