//! One child, as it is to be created.

use serde_json::Value;

/// Deliberately not `Debug`: manifests hold credentials.
pub struct Manifest {
    pub key: String,
    pub body: Value,
    /// Whether the manifest came with a name. If not, its name is derived from the session's uid, and a child
    /// that Amalthea made or a backup restored has another.
    pub is_named: bool,
}

impl Manifest {
    pub fn api_version(&self) -> &str {
        self.body["apiVersion"].as_str().unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.body["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.body["metadata"]["name"].as_str().unwrap_or_default()
    }
}
