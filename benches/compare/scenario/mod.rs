//! What is measured. Each scenario takes samples, and turns samples into its part of the page.

mod damage;
mod flood;
mod race;
mod rest;
mod scale;
mod sessions;
mod standby;
mod start;
mod takeover;
pub mod throughput;
mod wrap;

use anyhow::Result;
use clap::ValueEnum;

use crate::page::Section;
use crate::samples::Samples;

/// dogwatch's default, and what the peers are given.
const LEASE_SECONDS: f64 = 15.0;
const SHARDS: u16 = 12;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Scenario {
    Takeover,
    Race,
    Damage,
    Start,
    Scale,
    Sessions,
    Throughput,
    Flood,
    Rest,
    Wrap,
    Standby,
}

#[derive(Clone, Copy)]
pub enum Effort {
    Full,
    Quick,
}

impl Effort {
    fn pick<T>(self, full: T, quick: T) -> T {
        match self {
            Self::Full => full,
            Self::Quick => quick,
        }
    }

    fn runs(self) -> usize {
        self.pick(3, 1)
    }
}

impl Scenario {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub async fn measure(self, effort: Effort) -> Result<Samples> {
        match self {
            Self::Takeover => takeover::measure(effort).await,
            Self::Race => race::measure(effort).await,
            Self::Damage => damage::measure(effort).await,
            Self::Start => start::measure(effort).await,
            Self::Scale => scale::measure(effort).await,
            Self::Sessions => sessions::measure(effort).await,
            Self::Throughput => throughput::measure(effort).await,
            Self::Flood => flood::measure(effort).await,
            Self::Rest => rest::measure(effort).await,
            Self::Wrap => wrap::measure(effort).await,
            Self::Standby => standby::measure(effort).await,
        }
    }

    pub fn describe(self, samples: &Samples) -> Result<Section> {
        match self {
            Self::Takeover => takeover::describe(samples),
            Self::Race => race::describe(samples),
            Self::Damage => damage::describe(samples),
            Self::Start => start::describe(samples),
            Self::Scale => scale::describe(samples),
            Self::Sessions => sessions::describe(samples),
            Self::Throughput => throughput::describe(samples),
            Self::Flood => flood::describe(samples),
            Self::Rest => rest::describe(samples),
            Self::Wrap => wrap::describe(samples),
            Self::Standby => standby::describe(samples),
        }
    }
}
