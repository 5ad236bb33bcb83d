//! What the integration tests share.

// Each test binary uses a different part.
#![allow(dead_code, unused_imports, clippy::unwrap_used, clippy::expect_used)]

#[cfg(feature = "cli")]
mod age;
mod cases;
mod manifests;
mod namespace;
mod plane;
#[cfg(feature = "cli")]
mod prometheus;
#[cfg(feature = "cli")]
mod replica;
mod wait;
#[cfg(feature = "cli")]
mod way_back;

use std::path::{Path, PathBuf};

#[cfg(feature = "cli")]
pub use self::prometheus::*;
#[cfg(feature = "cli")]
pub use age::*;
pub use cases::*;
pub use manifests::*;
pub use namespace::*;
pub use plane::*;
#[cfg(feature = "cli")]
pub use replica::*;
pub use wait::*;
#[cfg(feature = "cli")]
pub use way_back::*;

/// A file under `../shared/data`. Only a test marked `#[ignore = "needs ../shared"]` may ask.
pub fn shared_data(relative: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data").join(relative);
    assert!(path.exists(), "this test needs {}", path.display());
    path
}

/// The text of a file under `../shared/data`.
pub fn read_shared(relative: &str) -> String {
    std::fs::read_to_string(shared_data(relative)).unwrap()
}
