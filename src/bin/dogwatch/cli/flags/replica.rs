//! The flags of `dogwatch run`, which `doctor` reads too.

use std::time::Duration;

use dogwatch::Settings;

use super::cluster::ClusterFlags;
use super::member::MemberFlags;
use super::namespaces::NamespaceScope;
use crate::{operator, telemetry};

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Ring")]
pub struct ReplicaFlags {
    #[command(flatten)]
    pub member: MemberFlags,

    /// How often each cache is compared with a consistent list
    #[arg(long, env = "DOGWATCH_AUDIT_PERIOD", value_name = "DURATION", default_value = "5m")]
    #[arg(value_parser = operator::text::values::duration)]
    audit_period: Duration,

    #[command(flatten)]
    pub scope: NamespaceScope,

    #[command(flatten)]
    pub operator: operator::Flags,

    #[command(flatten)]
    pub telemetry: telemetry::Flags,

    #[command(flatten)]
    pub cluster: ClusterFlags,
}

impl ReplicaFlags {
    pub fn ring_settings(&self) -> Settings {
        let mut settings = self.member.settings().permit_on_demand().audit_period(self.audit_period);
        if !self.scope.namespaces.is_empty() {
            settings = settings.namespaces(self.scope.namespaces.clone());
        }
        if let Some(selector) = &self.scope.namespace_selector {
            settings = settings.namespace_selector(selector);
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, Command, FromArgMatches};

    use super::*;

    #[test]
    fn a_capital_m_means_minutes_and_not_months() {
        let given = ["run", "--audit-period=5M", "--lease-duration=1M"];
        let args = ReplicaFlags::from_arg_matches(
            &ReplicaFlags::augment_args(Command::new("run")).get_matches_from(given),
        )
        .unwrap();
        assert_eq!((args.audit_period.as_secs(), args.member.lease_duration.as_secs()), (300, 60));
    }
}
