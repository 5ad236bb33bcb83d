//! What `doctor` found, and how it is printed.

use serde::Serialize;

use crate::cli::outcome::describe;
use crate::cli::output::{BAD, DIM, GOOD, WARN, count, plain, styled};
use crate::cli::table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
struct Finding {
    topic: &'static str,
    severity: Severity,
    message: String,
    fix: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Findings {
    findings: Vec<Finding>,
}

impl Findings {
    pub fn ok(&mut self, topic: &'static str, message: impl Into<String>) {
        self.findings.push(Finding { topic, severity: Severity::Ok, message: message.into(), fix: None });
    }

    pub fn warning(&mut self, topic: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        let (message, fix) = (message.into(), Some(fix.into()));
        self.findings.push(Finding { topic, severity: Severity::Warning, message, fix });
    }

    pub fn problem(&mut self, topic: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        let (message, fix) = (message.into(), Some(fix.into()));
        self.findings.push(Finding { topic, severity: Severity::Problem, message, fix });
    }

    /// Records a check that could not be made. It counts as a problem, so that doctor does not exit 0 without
    /// having looked.
    pub fn unchecked(&mut self, topic: &'static str, error: impl Into<anyhow::Error>) {
        let message = format!("not checked: {}", describe(&error.into()));
        self.problem(topic, message, "run doctor again, as a user who may look");
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    pub fn render(&self) -> String {
        let mut table = Table::default();
        for finding in &self.findings {
            let mark = match finding.severity {
                Severity::Ok => styled(GOOD, "ok"),
                Severity::Warning => styled(WARN, "warning"),
                Severity::Problem => styled(BAD, "problem"),
            };
            table.row([mark, plain(finding.topic), plain(&finding.message)]);
            if let Some(fix) = &finding.fix {
                table.row([plain(""), styled(DIM, "  fix:"), plain(fix)]);
            }
        }
        let problems = self.count(Severity::Problem);
        let totals =
            format!("{}, {}", count(problems, "problem"), count(self.count(Severity::Warning), "warning"));
        format!("{table}\n{}\n", styled(if problems == 0 { GOOD } else { BAD }, totals))
    }
}
