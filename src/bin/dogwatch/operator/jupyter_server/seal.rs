//! Telling whether another operator has written a session's status since dogwatch did.
//!
//! Amalthea leaves `status.dogwatch` as it finds it. A session can run and fail again under Amalthea, and that
//! record would still date the failure from before. So the record has a digest of the fields that Amalthea
//! writes, and is believed only while they match it.

use serde_json::{Value, json};

use crate::operator::write::children::fingerprint;

const SHARED_FIELDS: [&str; 6] =
    ["state", "startingSince", "failedSince", "containerStates", "children", "mainPod"];

fn digest(status: &Value) -> String {
    fingerprint(&SHARED_FIELDS.iter().map(|field| status[field].clone()).collect())
}

/// Seals a status that dogwatch is about to write.
pub fn apply(status: &mut Value) {
    if status["dogwatch"].is_object() {
        status["dogwatch"]["seal"] = digest(status).into();
    }
}

/// Replaces a record that no longer matches with a note that says so. Earlier releases wrote no seal, and
/// their records are believed.
pub fn check(status: &mut Value) {
    if status["dogwatch"]["seal"].as_str().is_some_and(|seal| seal != digest(status)) {
        status["dogwatch"] = json!({"overwritten": true});
    }
}

/// Whether [`check`] has found another's write.
pub fn is_broken(status: &Value) -> bool {
    status["dogwatch"]["overwritten"] == true
}
