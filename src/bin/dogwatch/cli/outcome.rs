//! How a command ends, and how its errors are worded.

use std::io::Write;

use super::output::{BAD, plain, styled};

/// What a command that ran to its end found. It has already said why.
pub enum Outcome {
    Fine,
    SomethingWrong,
    /// As a program that it ran did.
    Code(u8),
}

impl Outcome {
    pub fn fine_if(fine: bool) -> Self {
        if fine { Self::Fine } else { Self::SomethingWrong }
    }
}

pub fn complain(message: &str) {
    let _ = writeln!(anstream::stderr(), "{} {}", styled(BAD.bold(), "error:"), plain(message));
}

/// An error and its causes on one line, without the repeats and the struct dumps of kube's messages.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        let text = match cause.downcast_ref::<kube::Error>() {
            Some(kube::Error::Api(status)) => {
                parts.push(format!("{} (HTTP {})", status.message, status.code));
                break;
            }
            Some(kube::Error::Service(_) | kube::Error::HyperError(_)) => {
                parts.push(format!("no answer from the API server: {}", error.root_cause()));
                break;
            }
            _ => cause.to_string(),
        };
        if !parts.iter().any(|earlier| earlier.contains(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}
