//! The session operators, built on the library's public API alone.
//!
//! This file lists the kinds and is the only one that names them. Each has a folder, whose settings
//! implement [`KindOperator`]. Everything else here is shared, and imports no kind.

mod control;
mod idle;
mod jupyter_server;
mod kind;
mod notebook;
pub mod policy;
pub mod read;
pub mod text;
mod write;

use dogwatch::Ring;
use dogwatch::inspect::RingStatus;
use kube::Client;

pub use kind::hand_back::HandBack;
pub use kind::planner::{Planner, SESSIONS_AT_ONCE};
pub use kind::settings::Common;
use kind::shared::Shared;
use kind::{Definition, KindOperator, settings};
use policy::pause::PauseSwitch;
use text::report::{Plan, Right, RunningPredecessor};

/// Generates everything that has one entry for each kind: the enum, the flags, and the matches on the kind.
macro_rules! kinds {
    ($($kind:ident in $module:ident: $help:literal,)*) => {
        /// A kind of session that dogwatch can serve.
        #[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
        #[value(rename_all = "lower")]
        pub enum SessionKind {
            $(#[value(help = $help)] $kind,)*
        }

        /// Every flag of the session operators.
        #[derive(Debug, clap::Args)]
        #[group(skip)]
        #[command(next_help_heading = "Sessions")]
        pub struct Flags {
            /// Kinds to serve [default: each one whose CRD is installed]
            #[arg(long, env = "DOGWATCH_KINDS", value_name = "KIND", value_delimiter = ',', ignore_case = true)]
            pub kinds: Vec<SessionKind>,

            #[command(flatten)]
            pub common: settings::Flags,

            $(#[command(flatten)] $module: $module::Flags,)*
        }

        impl SessionKind {
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            pub fn definition(self) -> Definition {
                match self { $(Self::$kind => $module::Settings::definition(),)* }
            }

            fn operator(self, flags: &Flags) -> anyhow::Result<Box<dyn KindOperator>> {
                Ok(match self { $(Self::$kind => Box::new(flags.$module.parse()?),)* })
            }
        }
    };
}

kinds! {
    Notebook in notebook: "Kubeflow's Notebook",
    JupyterServer in jupyter_server: "Amalthea's JupyterServer",
}

impl SessionKind {
    /// Whether one of the ring's replicas runs this kind's controller. Release 0.1.0 does not name its
    /// controllers, and is taken to.
    pub fn is_served_by(self, ring: &RingStatus) -> bool {
        let own = self.definition().name.to_lowercase();
        let mut members = ring.members.iter().filter(|member| member.operator.is_none());
        members.any(|member| member.controllers.is_empty() || member.controllers.contains(&own))
    }

    /// The controllers that dogwatch replaces for `kinds`, and that run for a namespace in `scope`, or for any
    /// if none is named. It looks for them in the namespaces `places`, or in all if none is named.
    pub async fn predecessors(
        kinds: impl IntoIterator<Item = Self>,
        client: &Client,
        scope: &[String],
        places: &[String],
    ) -> anyhow::Result<Vec<RunningPredecessor>> {
        let mut found = Vec::new();
        for Definition { name, predecessor, .. } in kinds.into_iter().map(Self::definition) {
            found.extend(predecessor.find(client, name, scope, places).await?);
        }
        Ok(found)
    }
}

impl Flags {
    /// The kinds that `--kinds` selects: all of them unless it is given.
    pub fn selected_kinds(&self) -> impl Iterator<Item = SessionKind> {
        SessionKind::ALL.iter().copied().filter(|kind| self.kinds.is_empty() || self.kinds.contains(kind))
    }

    /// The namespaces that a predecessor's variables name, for when no flag sets the scope.
    pub fn inherited_namespaces(&self) -> anyhow::Result<Vec<String>> {
        let each = self.selected_kinds().map(|kind| (kind.definition().predecessor.namespaces)());
        Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// Parses the settings of the selected kinds, or refuses a flag or variable by name.
    pub fn operators(&self) -> anyhow::Result<Operators> {
        let each = self.selected_kinds().map(|kind| Ok((kind, kind.operator(self)?)));
        each.collect::<anyhow::Result<_>>().map(Operators)
    }
}

/// The selected kinds, each with its settings.
pub struct Operators(Vec<(SessionKind, Box<dyn KindOperator>)>);

impl Operators {
    /// Adds the controllers to `ring`. Each sleeps until its CRD is installed.
    pub fn register(self, ring: &Ring, common: Common, pause: PauseSwitch) -> anyhow::Result<()> {
        let shared = Shared::new(ring, common, pause)?;
        // The question passes admission webhooks as a write does, so the first child must not have to wait for
        // it. If it fails now, that child asks again.
        let asker = std::sync::Arc::clone(&shared);
        tokio::spawn(async move { _ = asker.account.user().await });
        self.0.into_iter().try_for_each(|(_, operator)| operator.register(ring, &shared))
    }

    pub fn only(mut self, kinds: &[SessionKind]) -> Self {
        self.0.retain(|(kind, _)| kinds.contains(kind));
        self
    }

    /// What taking over the planner's namespaces would do. Only reads.
    pub async fn plan(&self, planner: &Planner) -> anyhow::Result<Plan> {
        let mut plan = Plan::default();
        for (_, operator) in &self.0 {
            plan.sessions.extend(operator.plan(planner).await?);
        }
        Ok(plan)
    }

    /// What it takes to leave those namespaces to the predecessors. Only reads.
    pub async fn hand_back(&self, planner: &Planner) -> anyhow::Result<Vec<HandBack>> {
        let mut sessions = Vec::new();
        for (_, operator) in &self.0 {
            sessions.extend(operator.hand_back(planner).await?);
        }
        Ok(sessions)
    }

    pub fn kinds(&self) -> impl Iterator<Item = SessionKind> {
        self.0.iter().map(|(kind, _)| *kind)
    }

    /// The rights that the operators of `kinds` need in the namespaces that they serve.
    pub fn rights(&self, kinds: &[SessionKind]) -> Vec<Right> {
        let wanted = self.0.iter().filter(|(kind, _)| kinds.contains(kind));
        let mut rights: Vec<_> = wanted.flat_map(|(_, operator)| operator.rights()).collect();
        if !rights.is_empty() {
            let purpose = "read a namespace's annotations, and see that it is being deleted";
            rights.push(Right::new("", "namespaces", &["get"], purpose).optional());
        }
        rights
    }
}

/// The CustomResourceDefinitions of `kinds`, as one YAML stream.
pub fn crds(kinds: &[SessionKind]) -> String {
    kinds.iter().map(|kind| kind.definition().crd).collect::<Vec<_>>().join("---\n")
}
