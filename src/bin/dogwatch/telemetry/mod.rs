//! Where a replica's logs and traces go. The library and the operators only speak `tracing`.

mod filter;
mod logs;
mod queue;
mod traces;

use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;

use filter::LogFilter;
use logs::{Format, LogLayer};
use queue::LogQueue;

/// A replica that shuts down has up to 5 s to hand over, and should be gone within 6 s. So it waits only this
/// long for a collector to take its last spans.
const FLUSH_DEADLINE: Duration = Duration::from_millis(800);

/// How long the last log lines may keep the process from exiting, if nobody reads them.
const LOG_DEADLINE: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Logs")]
pub struct Flags {
    /// How log lines are written to standard error
    #[arg(
        long,
        env = "DOGWATCH_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: Format,

    /// error, warn, info, debug or trace, optionally followed by `,MODULE=LEVEL` pairs
    #[arg(long, env = "DOGWATCH_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LogFilter,
}

/// The installed subscriber. Dropping it sends the spans and log lines that are still queued.
pub struct Telemetry(Option<SdkTracerProvider>, LogQueue);

impl Telemetry {
    /// Installs the process's subscriber. Call it inside the runtime, which the gRPC exporter uses.
    pub fn install(flags: &Flags, identity: &str) -> anyhow::Result<Self> {
        let queue = LogQueue::start(std::io::stderr())?;
        let logs = || {
            let filter = flags.log_level.clone();
            let filter =
                filter_fn(move |it| filter.admits(it)).with_max_level_hint(flags.log_level.most_verbose());
            let layer = LogLayer::new(flags.log_format, queue.clone()).with_filter(filter);
            tracing_subscriber::registry().with(layer)
        };
        // Building the exporter can log warnings, but the final subscriber needs the exporter first. So a
        // temporary subscriber takes those lines.
        let provider = tracing::subscriber::with_default(logs(), || traces::provider(identity));
        let traces = provider.as_ref().map(|provider| {
            tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("dogwatch"))
                .with_location(false)
                .with_threads(false)
                .with_tracked_inactivity(false)
                .with_filter(filter_fn(filter::is_traced).with_max_level_hint(tracing::Level::INFO))
        });
        tracing::subscriber::set_global_default(logs().with(traces))?;

        // The default hook prints a panic as plain text, which would break a log of JSON lines. So it is logged
        // as an error.
        std::panic::set_hook(Box::new(|panic| {
            let location = panic.location().map(ToString::to_string);
            tracing::error!(cause = panic.payload_as_str(), location, "panicked");
        }));
        Ok(Self(provider, queue))
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.as_ref().map(|it| it.shutdown_with_timeout(FLUSH_DEADLINE)) {
            tracing::warn!(%error, "the last spans were not exported");
        }
        self.1.flush(LOG_DEADLINE);
    }
}
