//! The Notebook controller, as real `dogwatch` processes against a real API server.

#![cfg(feature = "cli")]
#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../common/mod.rs"]
mod common;

mod admin_port;
mod adoption;
mod apply;
mod culling;
mod edits;
mod failures;
mod files;
mod jupyter;
mod lifecycle;
mod limits;
mod mesh;
mod nodes;
mod ownership;
mod pause;
mod predecessor;
mod restore;
mod servers;
mod settings;
mod team;
mod upstream;
mod way_back;
