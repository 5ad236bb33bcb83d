//! Which events and spans reach the log, and which the collector.

use std::str::FromStr;

use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;

/// kube logs whole response bodies under this target, and a body can hold a Secret. No setting admits it.
const RESPONSE_BODIES: &str = "kube_client::client";
/// kube logs an error for each failed request under this target. dogwatch reports each fault once itself, so it
/// is off by default.
const FAILED_REQUESTS: &str = "kube_client::client::builder";

/// A parsed `--log-level`. The bare level is dogwatch's own; its dependencies stay at `warn` unless named.
#[derive(Clone, Debug)]
pub struct LogFilter(Targets);

impl FromStr for LogFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut own = LevelFilter::INFO;
        let mut modules = Vec::new();
        for directive in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            match directive.split_once('=') {
                Some((module, name)) => modules.push((module.trim(), level(name.trim())?)),
                None => own = level(directive)?,
            }
        }
        let defaults = Targets::new()
            .with_default(own.min(LevelFilter::WARN))
            .with_target("dogwatch", own)
            .with_target(FAILED_REQUESTS, LevelFilter::OFF);
        Ok(Self(defaults.with_targets(modules)))
    }
}

fn level(name: &str) -> Result<LevelFilter, String> {
    let level = name.parse().ok().filter(|_| !name.is_empty());
    level.ok_or_else(|| format!("`{name}` is not one of error, warn, info, debug, trace and off"))
}

impl LogFilter {
    pub fn admits(&self, metadata: &Metadata<'_>) -> bool {
        // Even at `warn`, a line should say which object it is about, and that is in its span.
        (metadata.is_span() && is_traced(metadata))
            || (!is_failed_export(metadata) && self.admits_target(metadata.target(), *metadata.level()))
    }

    /// The most verbose level that can be admitted. Told this, `tracing` skips more verbose call sites without
    /// asking the filter.
    pub fn most_verbose(&self) -> LevelFilter {
        self.0.iter().map(|(_, level)| level).fold(LevelFilter::INFO, LevelFilter::max)
    }

    fn admits_target(&self, target: &str, level: Level) -> bool {
        target != RESPONSE_BODIES && self.0.would_enable(target, &level)
    }
}

/// While the collector is down, OpenTelemetry logs an error for each batch. Those are dropped, and
/// `traces::Reporting` logs one line for the outage.
fn is_failed_export(metadata: &Metadata<'_>) -> bool {
    metadata.name().starts_with("Export.") || metadata.name().starts_with("BatchSpanProcessor.ExportError")
}

/// Only our own spans are exported, so `--log-level` changes no trace and the exporter cannot trace itself.
pub fn is_traced(metadata: &Metadata<'_>) -> bool {
    metadata.target().starts_with("dogwatch") && *metadata.level() <= Level::INFO
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(filter: &str, target: &str, level: Level) -> bool {
        filter.parse::<LogFilter>().unwrap().admits_target(target, level)
    }

    #[test]
    fn a_bare_level_makes_only_dogwatch_verbose() {
        assert!(admits("debug", "dogwatch::ring", Level::DEBUG));
        assert!(!admits("debug", "hyper_util::client", Level::INFO));
        assert!(admits("debug", "hyper_util::client", Level::WARN));
        assert!(!admits("error", "hyper_util::client", Level::WARN));
        assert!(admits("info, hyper_util=DEBUG", "hyper_util::client", Level::DEBUG));
        assert!(admits("dogwatch=debug", "dogwatch::ring", Level::DEBUG));
    }

    #[test]
    fn response_bodies_are_never_logged() {
        for filter in ["info", "trace", "kube_client=trace", "kube_client::client=warn"] {
            assert!(!admits(filter, "kube_client::client", Level::WARN), "{filter}");
        }
        assert!(admits("info", "kube_client::client::tls", Level::WARN));
    }

    #[test]
    fn a_misspelt_level_is_refused_rather_than_taken_for_a_module() {
        for filter in ["verbose", "info,kube=loud", "kube="] {
            assert!(filter.parse::<LogFilter>().is_err(), "{filter}");
        }
    }
}
