//! What a kind of session provides, and what it is given.

pub mod hand_back;
pub mod planner;
pub mod predecessor;
pub mod settings;
pub mod shared;

use std::sync::Arc;

use dogwatch::Ring;
use futures::future::LocalBoxFuture;
use kube::Client;

use crate::operator::text::report::{Clash, Explanation, Right, SessionPlan};
use hand_back::HandBack;
use planner::Planner;
use predecessor::Predecessor;
use shared::Shared;

/// One entry for each session that was found.
pub type PerSession<'a, T> = LocalBoxFuture<'a, anyhow::Result<Vec<T>>>;

type FindClashes = for<'a> fn(&'a Client, &'a [String]) -> PerSession<'a, Clash>;

/// Implemented by a kind's `Settings`, which its `Flags::parse` returns.
pub trait KindOperator {
    fn definition() -> Definition
    where
        Self: Sized;

    /// The rights that the kind's controller needs in each namespace that it serves.
    fn rights(&self) -> Vec<Right>;

    /// Adds the kind's controllers and background tasks to `ring`.
    fn register(self: Box<Self>, ring: &Ring, shared: &Arc<Shared>) -> anyhow::Result<()>;

    /// What taking over the planner's scope would do. Only reads.
    fn plan<'a>(&'a self, planner: &'a Planner) -> PerSession<'a, SessionPlan>;

    /// What it takes to leave the planner's scope to the predecessor. Only reads.
    fn hand_back<'a>(&'a self, planner: &'a Planner) -> PerSession<'a, HandBack>;
}

/// What holds for a kind whatever its settings.
pub struct Definition {
    /// As the API spells it.
    pub name: &'static str,
    pub crd_name: &'static str,
    /// The CustomResourceDefinition, as YAML.
    pub crd: &'static str,
    pub predecessor: Predecessor,
    /// Explains the sessions in these namespaces, or in the cluster if none is named, from what is stored.
    pub explain: for<'a> fn(&'a Client, &'a [String]) -> PerSession<'a, Explanation>,
    /// Finds the sessions in these namespaces, or in the cluster, whose URL is another's. `None` for a kind
    /// whose URLs contain their namespace.
    pub clashes: Option<FindClashes>,
}
