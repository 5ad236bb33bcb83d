//! What was changed in one Deployment, and what its owner must check.

use std::io::Write;

use crate::cli::output::plain;

#[derive(Default)]
pub struct Report {
    changes: Vec<String>,
    warnings: Vec<String>,
}

impl Report {
    pub fn changed(&mut self, what: impl Into<String>) {
        self.changes.push(what.into());
    }

    pub fn warn(&mut self, what: impl Into<String>) {
        self.warnings.push(what.into());
    }

    pub fn print(&self, deployment: &str) {
        let mut stderr = anstream::stderr().lock();
        for (label, lines) in [("changed", &self.changes), ("warning", &self.warnings)] {
            for line in lines {
                let _ = writeln!(stderr, "{label}: {}", plain(format!("{deployment:.253}: {line}")));
            }
        }
    }
}
