//! The operator's process: what it is given, how it is started and ended, and when.

mod access;
mod deafness;
mod guard;
mod health;
mod inquiry;
mod ports;
mod process;
mod supervisor;
mod vetting;

pub use self::access::ACCOUNT_DIR;
pub(super) use self::access::Access;
pub use self::guard::{GUARD_COMMAND, guard};
pub(super) use self::inquiry::{Finding, inquire};
pub(super) use self::supervisor::Supervisor;
