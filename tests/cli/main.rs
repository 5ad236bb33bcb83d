//! The `dogwatch` command as its users run it: flags, tools, the demo, traces and metrics.

#![cfg(feature = "cli")]
#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../common/mod.rs"]
mod common;

mod bundle;
mod collector;
mod connecting;
mod demo;
mod doctor;
mod habits;
mod inject;
mod limits;
mod manual;
mod metrics;
mod mistakes;
mod nodes;
mod plan;
mod rotation;
mod sessions;
mod startup;
mod support;
mod tools;
mod traces;
mod tunnels;
