//! What a scenario measured, and its medians and spreads.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result};

/// By what was measured, and then of whom or at what size.
#[derive(Default)]
pub struct Samples(BTreeMap<String, BTreeMap<String, Vec<f64>>>);

#[derive(Clone, Copy)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(values: &[f64]) -> Option<Self> {
        let at = |fraction| quantile(values, fraction);
        Some(Self { least: at(0.0)?, median: at(0.5)?, most: at(1.0)? })
    }
}

impl Samples {
    pub fn add(&mut self, what: &str, of: impl Display, value: f64) {
        eprintln!("{of}: {what} = {value:.3}");
        self.0.entry(what.into()).or_default().entry(of.to_string()).or_default().push(value);
    }

    pub fn values(&self, what: &str, of: impl Display) -> &[f64] {
        self.0.get(what).and_then(|columns| columns.get(&of.to_string())).map_or(&[], Vec::as_slice)
    }

    pub fn spread(&self, what: &str, of: impl Display) -> Result<Spread> {
        Spread::of(self.values(what, &of)).with_context(|| format!("no sample of {what} for {of}"))
    }

    pub fn median(&self, what: &str, of: impl Display) -> Result<f64> {
        Ok(self.spread(what, of)?.median)
    }

    /// A table's cell, which is empty if that was not measured.
    pub fn cell(&self, what: &str, of: impl Display, decimals: usize) -> String {
        let Ok(spread) = self.spread(what, of) else { return String::new() };
        let [least, median, most] = [spread.least, spread.median, spread.most].map(|it| figure(it, decimals));
        if least == most { median } else { format!("{median} ({least}–{most})") }
    }

    /// The sizes at which something was measured, smallest first.
    pub fn sizes(&self, what: &str) -> Vec<usize> {
        let columns = self.0.get(what).into_iter().flat_map(BTreeMap::keys);
        let mut sizes: Vec<usize> = columns.filter_map(|size| size.parse().ok()).collect();
        sizes.sort_unstable();
        sizes
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        std::fs::write(path, serde_json::to_vec_pretty(&self.0)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self(serde_json::from_slice(&text)?))
    }
}

/// Interpolated, so that the median of an even count lies between the middle two.
pub fn quantile(values: &[f64], fraction: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = fraction * sorted.len().checked_sub(1)? as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    Some(below + (above - below) * rank.fract())
}

/// With commas between thousands.
pub fn figure(value: f64, decimals: usize) -> String {
    let mut text = format!("{value:.decimals$}");
    let mut position = text.find('.').unwrap_or(text.len());
    while position > 3 + usize::from(value < 0.0) {
        position -= 3;
        text.insert(position, ',');
    }
    text
}
