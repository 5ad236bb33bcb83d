//! What passes between people and the operators: settings as they are typed, reports, and error text that is
//! safe to publish.

pub mod redact;
pub mod report;
pub mod values;
