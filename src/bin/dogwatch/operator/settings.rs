//! The operator's flags. Those of one kind live in that kind's folder.

use std::time::Duration;

use reqwest::Url;
use serde::Serialize;

use super::{
    edits::Apply,
    idle::Prober,
    jupyter_server, notebook,
    setting::{self, Setting},
};

/// A kind of session that dogwatch can serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Kind {
    /// Kubeflow's Notebook
    Notebook,
    /// Amalthea's JupyterServer
    JupyterServer,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Notebook, Self::JupyterServer];

    /// The kind as the API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Notebook => "Notebook",
            Self::JupyterServer => "JupyterServer",
        }
    }

    /// The name of its CustomResourceDefinition.
    pub fn crd_name(self) -> &'static str {
        match self {
            Self::Notebook => "notebooks.kubeflow.org",
            Self::JupyterServer => "jupyterservers.amalthea.dev",
        }
    }
}

/// Every flag of the session operators.
///
/// Values stay text until they are resolved, because a flag that is not given falls back on the
/// variable of the controller that dogwatch replaces.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "operator")]
#[command(next_help_heading = "Sessions")]
pub struct Args {
    /// Kinds to serve [default: each one whose CRD is installed]
    #[arg(long, env = "DOGWATCH_KINDS", value_name = "KIND", value_delimiter = ',', ignore_case = true)]
    pub kinds: Vec<Kind>,

    /// The cluster's DNS domain [default: $CLUSTER_DOMAIN, or cluster.local]
    #[arg(long, env = "DOGWATCH_CLUSTER_DOMAIN", value_name = "DOMAIN")]
    cluster_domain: Option<String>,

    /// When an edit of a running session applies: default, or next-start [default: default]
    #[arg(long, env = "DOGWATCH_APPLY_EDITS", value_name = "WHEN")]
    apply_edits: Option<String>,

    /// Report what would be stopped or deleted, and leave it running
    #[arg(long, env = "DOGWATCH_CULL_DRY_RUN", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    cull_dry_run: Option<String>,

    /// The most sessions that one replica stops in any minute [default: 60]
    #[arg(long, env = "DOGWATCH_CULL_MAX_STOPS_PER_MINUTE", value_name = "COUNT")]
    cull_max_stops_per_minute: Option<String>,

    /// Send idleness probes to this base URL, path unchanged, in place of each session's Service
    #[arg(long, env = "DOGWATCH_PROBE_VIA", value_name = "URL")]
    probe_via: Option<String>,

    /// How long an idleness probe may take [default: 10s]
    #[arg(long, env = "DOGWATCH_PROBE_TIMEOUT", value_name = "DURATION")]
    probe_timeout: Option<String>,

    #[command(flatten)]
    pub(super) notebook: notebook::Args,

    #[command(flatten)]
    pub(super) jupyter_server: jupyter_server::Args,
}

/// The settings that every kind obeys.
#[derive(Clone, Debug)]
pub struct Common {
    pub cluster_domain: String,
    pub apply_edits: Apply,
    pub dry_run: bool,
    pub max_stops_per_minute: usize,
    pub probe_via: Option<Url>,
    pub probe_timeout: Duration,
}

impl Common {
    /// A prober only with `--probe-via`: from outside the cluster, a session's address leads nowhere.
    pub(super) fn prober_from_outside(&self) -> reqwest::Result<Option<Prober>> {
        self.probe_via.clone().map(|via| Prober::new(Some(via), self.probe_timeout)).transpose()
    }
}

impl Args {
    /// The kinds that `--kinds` selects: all of them unless it is given.
    pub fn selected_kinds(&self) -> Vec<Kind> {
        Kind::ALL.into_iter().filter(|kind| self.serves(*kind)).collect()
    }

    pub fn serves(&self, kind: Kind) -> bool {
        self.kinds.is_empty() || self.kinds.contains(&kind)
    }

    /// The namespaces that an incumbent's variables name, for when no flag sets the scope.
    pub fn inherited_namespaces(&self) -> anyhow::Result<Vec<String>> {
        Ok(if self.serves(Kind::JupyterServer) { jupyter_server::namespaces()? } else { Vec::new() })
    }

    /// Refuses a bad flag or variable by name, before anything is started.
    pub fn check(&self) -> anyhow::Result<()> {
        self.common()?;
        if self.serves(Kind::Notebook) {
            self.notebook.resolve()?;
        }
        if self.serves(Kind::JupyterServer) {
            self.jupyter_server.resolve()?;
        }
        Ok(())
    }

    pub(super) fn common(&self) -> Result<Common, setting::Error> {
        Ok(Common {
            cluster_domain: Setting::flag("cluster-domain", &self.cluster_domain, setting::dns_name)?
                .or_variable("CLUSTER_DOMAIN", setting::dns_name)?
                .or("cluster.local".into()),
            apply_edits: Setting::flag("apply-edits", &self.apply_edits, Apply::parse)?.or(Apply::Default),
            dry_run: Setting::flag("cull-dry-run", &self.cull_dry_run, setting::boolean)?.or(false),
            max_stops_per_minute: Setting::flag(
                "cull-max-stops-per-minute",
                &self.cull_max_stops_per_minute,
                setting::positive_count,
            )?
            .or(60),
            probe_via: Setting::flag("probe-via", &self.probe_via, setting::base_url)?.optional(),
            probe_timeout: Setting::flag("probe-timeout", &self.probe_timeout, setting::period)?
                .or(Duration::from_secs(10)),
        })
    }
}
