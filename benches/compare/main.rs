//! Runs dogwatch and its peers on a real API server, and writes the figures of docs/performance.md.
//! `benches/run` builds the peers and starts this.

mod contender;
mod page;
mod plot;
mod samples;
mod scenario;
mod stage;
mod usage;

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use self::samples::Samples;
use self::scenario::{Effort, Scenario};

#[derive(Parser)]
#[command(
    name = "benches/run",
    about = "Measures dogwatch beside its peers, and updates docs/performance.md"
)]
struct Args {
    /// What to measure [default: everything]
    scenarios: Vec<Scenario>,

    /// One small run of each, to see that the benchmark works; changes no file
    #[arg(long)]
    quick: bool,

    /// Measure nothing: write the page again from the samples of the last run
    #[arg(long, conflicts_with = "quick")]
    render: bool,

    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,

    /// Be one replica of the throughput scenario
    #[arg(long, hide = true, value_name = "IDENTITY")]
    waiting_operator: Option<String>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(identity) = &args.waiting_operator {
        return scenario::throughput::operate(identity).await;
    }
    let effort = if args.quick { Effort::Quick } else { Effort::Full };
    for &scenario in if args.scenarios.is_empty() { Scenario::value_variants() } else { &args.scenarios } {
        let (name, started) = (scenario.name(), Instant::now());
        let saved = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.json"));
        let samples = if args.render {
            Samples::load(&saved)?
        } else {
            scenario.measure(effort).await.with_context(|| format!("cannot measure {name}"))?
        };
        if !args.quick {
            samples.save(&saved)?;
        }
        let section = scenario.describe(&samples)?;
        println!("## {name} ({} s)\n\n{}", started.elapsed().as_secs(), section.text());
        if !args.quick {
            section.publish(&name)?;
        }
    }
    Ok(())
}
