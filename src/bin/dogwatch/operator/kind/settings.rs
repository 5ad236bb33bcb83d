//! The flags and settings that every kind obeys. Those of one kind live in its folder.

use std::time::Duration;

use reqwest::Url;

use crate::operator::policy::edits::Apply;
use crate::operator::text::values::{self, Setting, Text};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Flags {
    /// The cluster's DNS domain [default: $CLUSTER_DOMAIN, or cluster.local]
    #[arg(long, env = "DOGWATCH_CLUSTER_DOMAIN", value_name = "DOMAIN")]
    cluster_domain: Option<Text>,

    /// When an edit of a running session applies: default, or next-start [default: default]
    #[arg(long, env = "DOGWATCH_APPLY_EDITS", value_name = "WHEN")]
    apply_edits: Option<Text>,

    /// Report what would be stopped or deleted, and leave it running
    #[arg(long, env = "DOGWATCH_CULL_DRY_RUN", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    cull_dry_run: Option<Text>,

    /// How long before a stop an Event warns of it [default: 15m]
    #[arg(long, env = "DOGWATCH_CULL_WARNING_TIME", value_name = "DURATION")]
    cull_warning_time: Option<Text>,

    /// The most sessions that one replica stops in any minute [default: 60]
    #[arg(long, env = "DOGWATCH_CULL_MAX_STOPS_PER_MINUTE", value_name = "COUNT")]
    cull_max_stops_per_minute: Option<Text>,

    /// Send idleness probes to this base URL, path unchanged, in place of each session's Service
    #[arg(long, env = "DOGWATCH_PROBE_VIA", value_name = "URL")]
    probe_via: Option<Text>,

    /// How long an idleness probe may take [default: 10s]
    #[arg(long, env = "DOGWATCH_PROBE_TIMEOUT", value_name = "DURATION")]
    probe_timeout: Option<Text>,
}

#[derive(Clone, Debug)]
pub struct Common {
    pub cluster_domain: String,
    pub apply_edits: Apply,
    pub dry_run: bool,
    pub warning: Duration,
    pub max_stops_per_minute: usize,
    pub probe_via: Option<Url>,
    pub probe_timeout: Duration,
}

impl Flags {
    pub fn parse(&self) -> Result<Common, values::Error> {
        Ok(Common {
            cluster_domain: Setting::flag(&self.cluster_domain, values::dns_name)?
                .or_variable("CLUSTER_DOMAIN", values::dns_name)?
                .or("cluster.local".into()),
            apply_edits: Setting::flag(&self.apply_edits, Apply::parse)?.or(Apply::Default),
            dry_run: Setting::flag(&self.cull_dry_run, values::boolean)?.or(false),
            warning: Setting::flag(&self.cull_warning_time, values::period)?.or(Duration::from_secs(900)),
            max_stops_per_minute: Setting::flag(&self.cull_max_stops_per_minute, values::positive_count)?
                .or(60),
            probe_via: Setting::flag(&self.probe_via, values::base_url)?.optional(),
            probe_timeout: Setting::flag(&self.probe_timeout, values::period)?.or(Duration::from_secs(10)),
        })
    }
}
