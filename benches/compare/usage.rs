//! What a process has used, from Linux's `/proc`.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};

/// `USER_HZ`, which is part of Linux's interface.
const TICKS_A_SECOND: f64 = 100.0;

#[derive(Clone, Copy)]
pub struct Usage(pub u32);

impl Usage {
    /// User and system time, of ended threads too.
    pub fn cpu_seconds(self) -> Result<f64> {
        let stat = self.read("stat")?;
        let after_name = stat.rsplit_once(')').context("no name in /proc/PID/stat")?.1;
        let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / TICKS_A_SECOND)
    }

    pub fn resident_mib(self) -> Result<f64> {
        self.mib("VmRSS:")
    }

    pub fn peak_mib(self) -> Result<f64> {
        self.mib("VmHWM:")
    }

    pub fn reset_peak(self) -> Result<()> {
        Ok(fs::write(format!("/proc/{}/clear_refs", self.0), "5")?)
    }

    /// Waits for two seconds in which the process uses under 3% of a core.
    pub async fn quiet(self) -> Result<()> {
        for _ in 0..300 {
            let before = self.cpu_seconds()?;
            tokio::time::sleep(Duration::from_secs(2)).await;
            if self.cpu_seconds()? - before < 0.055 {
                return Ok(());
            }
        }
        bail!("process {} is still busy after ten minutes", self.0)
    }

    /// The resident memory once it has grown by under 1% in five seconds.
    pub async fn level_mib(self) -> Result<f64> {
        for _ in 0..120 {
            let before = self.resident_mib()?;
            tokio::time::sleep(Duration::from_secs(5)).await;
            let after = self.resident_mib()?;
            if after < before * 1.01 {
                return Ok(after);
            }
        }
        bail!("process {} is still growing after ten minutes", self.0)
    }

    fn mib(self, key: &str) -> Result<f64> {
        let status = self.read("status")?;
        let line = status.lines().find_map(|line| line.strip_prefix(key));
        let kib = line.with_context(|| format!("process {} has ended", self.0))?;
        Ok(kib.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }

    fn read(self, file: &str) -> Result<String> {
        fs::read_to_string(format!("/proc/{}/{file}", self.0))
            .with_context(|| format!("process {} has ended", self.0))
    }
}
