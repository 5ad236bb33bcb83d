//! What follows a fault, each line with the time since.

use std::time::Duration;

use anstyle::Style;
use tokio::time::Instant;

use crate::cli::output::{DIM, print, styled};

pub const POLL_PERIOD: Duration = Duration::from_millis(100);

pub struct Timeline(Instant);

impl Timeline {
    pub fn begin() -> Self {
        Self(Instant::now())
    }

    pub fn elapsed(&self) -> Duration {
        self.0.elapsed()
    }

    /// Prints one line, and returns the time it gave.
    pub fn print(&self, style: Style, event: &str) -> anyhow::Result<Duration> {
        let elapsed = self.elapsed();
        print(&format!("{}  {}\n", styled(DIM, format!("{:>9}", seconds(elapsed))), styled(style, event)))?;
        Ok(elapsed)
    }
}

pub fn seconds(duration: Duration) -> String {
    format!("{:.1} s", duration.as_secs_f64())
}
