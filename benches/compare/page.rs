//! The generated parts of docs/performance.md.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::samples::figure;

/// What stands between a scenario's two markers.
#[derive(Default)]
pub struct Section {
    blocks: Vec<String>,
    targets: Vec<Vec<String>>,
    svg: Option<String>,
}

impl Section {
    pub fn table(&mut self, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        self.blocks.push(table(header, rows));
    }

    pub fn plot(&mut self, name: &str, description: &str, svg: String) {
        self.blocks.push(format!("![{description}](performance/{name}.svg)\n"));
        self.svg = Some(svg);
    }

    pub fn target(&mut self, what: &str, aim: &str, measured: String, is_met: bool) {
        let verdict = if is_met { "met" } else { "**missed**" };
        self.targets.push(vec![what.into(), aim.into(), measured, verdict.into()]);
    }

    pub fn at_most(&mut self, what: &str, limit: f64, measured: f64, unit: &str) {
        let decimals = if measured.fract() == 0.0 { 0 } else { 2 };
        let aim = if limit == 0.0 { "0".into() } else { format!("at most {limit}{unit}") };
        self.target(what, &aim, format!("{}{unit}", figure(measured, decimals)), measured <= limit);
    }

    pub fn text(&self) -> String {
        let targets = (!self.targets.is_empty())
            .then(|| table(&["Target", "Aim", "Measured", ""], self.targets.clone()));
        self.blocks.iter().cloned().chain(targets).collect::<Vec<_>>().join("\n")
    }

    pub fn publish(&self, name: &str) -> Result<()> {
        let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
        let page = fs::read_to_string(docs.join("performance.md"))?;
        let (begin, end) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->\n"));
        let around = page.split_once(&begin).zip(page.split_once(&end));
        let ((before, _), (_, after)) =
            around.with_context(|| format!("docs/performance.md has no pair of markers for {name}"))?;
        fs::write(docs.join("performance.md"), format!("{before}{begin}\n{}\n{end}{after}", self.text()))?;
        if let Some(svg) = &self.svg {
            fs::create_dir_all(docs.join("performance"))?;
            fs::write(docs.join(format!("performance/{name}.svg")), svg)?;
        }
        Ok(())
    }
}

/// A row: its label, then its cells.
pub fn row(label: &str, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    [label.to_owned()].into_iter().chain(cells).collect()
}

fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let lines = rows.into_iter().map(|row| format!("| {} |\n", row.join(" | ")));
    format!("| {} |\n|{}\n{}", header.join(" | "), "---|".repeat(header.len()), lines.collect::<String>())
}
