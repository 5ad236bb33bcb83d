//! Applies `spec.patches`. An error names the operation and its path, never a value: values are
//! often credentials.

use json_patch::PatchOperation;
use serde::Deserialize;
use serde_json::Value;

use crate::operator::jupyter_server::spec::Patch;
use crate::operator::read::packed::{MOST_VALUES, count_values};

const JSON_PATCH: &str = "application/json-patch+json";
const MERGE_PATCH: &str = "application/merge-patch+json";

/// How much all patches together may add, copy or move. Forty `copy` operations could otherwise
/// double a document past any memory.
const MAX_BYTES: usize = 1 << 20;
/// Cloning and serialising JSON recurse, so a document that patches nest too deeply would overflow the stack.
const MAX_DEPTH: usize = 64;

pub fn apply(children: &mut Value, patches: &[Patch]) -> Result<(), String> {
    let mut budget = Budget { bytes: MAX_BYTES, values: MOST_VALUES };
    for (index, Patch { media_type, patch }) in patches.iter().enumerate() {
        let at = format!("spec.patches[{index}]");
        match (media_type.as_str(), patch) {
            (JSON_PATCH, Value::Array(operations)) => {
                for (index, operation) in operations.iter().enumerate() {
                    operate(children, operation, &mut budget)
                        .map_err(|why| format!("{at}.patch[{index}] {why}"))?;
                }
            }
            (MERGE_PATCH, Value::Object(_)) => {
                budget.spend(patch, 0).map_err(|why| format!("{at} failed: {why}"))?;
                json_patch::merge(children, patch);
            }
            (JSON_PATCH, other) => {
                return Err(format!("{at}.patch must be a list of operations, {}", but(other)));
            }
            (MERGE_PATCH, other) => return Err(format!("{at}.patch must be an object, {}", but(other))),
            _ => return Err(format!("{at}.type must be {JSON_PATCH} or {MERGE_PATCH}")),
        }
    }
    Ok(())
}

fn but(found: &Value) -> &'static str {
    match found {
        Value::String(_) => "but is a string (in YAML, remove the quotes or the | after patch:)",
        Value::Array(_) => "but is a list",
        Value::Object(_) => "but is an object",
        Value::Null => "but is missing",
        Value::Bool(_) | Value::Number(_) => "but is a scalar",
    }
}

fn operate(children: &mut Value, operation: &Value, budget: &mut Budget) -> Result<(), String> {
    let parsed = PatchOperation::deserialize(operation).map_err(|_| {
        "is not a JSON Patch operation: it needs a known op, a path that starts with /, and that op's value or from"
    })?;
    let placed = match &parsed {
        PatchOperation::Add(add) => Some(&add.value),
        PatchOperation::Replace(replace) => Some(&replace.value),
        PatchOperation::Copy(copy) => children.pointer(copy.from.as_str()),
        PatchOperation::Move(moved) => children.pointer(moved.from.as_str()),
        PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
    };
    let failed =
        |why: &str| format!("({} {}) failed: {why}", operation["op"].as_str().unwrap_or("?"), parsed.path());
    if let Some(value) = placed {
        budget.spend(value, parsed.path().count()).map_err(|why| failed(&why))?;
    }
    json_patch::patch(children, std::slice::from_ref(&parsed))
        .map_err(|error| failed(&error.kind.to_string()))
}

struct Budget {
    bytes: usize,
    values: usize,
}

impl Budget {
    /// Counts `value`, which is to be placed at `depth`, against the limits.
    fn spend(&mut self, value: &Value, depth: usize) -> Result<(), String> {
        if depth + nesting(value) > MAX_DEPTH {
            return Err(format!("the result would be nested more than {MAX_DEPTH} levels deep"));
        }
        let text = value.to_string();
        let (bytes, values) =
            (self.bytes.checked_sub(text.len()), self.values.checked_sub(count_values(&text)));
        self.bytes = bytes.ok_or_else(|| format!("the patches add more than {} MiB", MAX_BYTES >> 20))?;
        self.values = values.ok_or_else(|| format!("the patches add more than {MOST_VALUES} JSON values"))?;
        Ok(())
    }
}

fn nesting(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nesting).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(nesting).max().unwrap_or(0),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn patched(patches: &[(&str, Value)]) -> Result<Value, String> {
        let patches: Vec<_> = patches
            .iter()
            .map(|(kind, patch)| Patch { media_type: (*kind).into(), patch: patch.clone() })
            .collect();
        let mut children = json!({"a": {"list": [1], "token": "hush"}, "b": {}});
        apply(&mut children, &patches).map(|()| children)
    }

    #[test]
    fn both_kinds_apply_in_list_order() {
        let result = patched(&[
            (MERGE_PATCH, json!({"a": {"list": [2]}, "b": null})),
            (JSON_PATCH, json!([{"op": "test", "path": "/a/list/0", "value": 2}])),
            (JSON_PATCH, json!([{"op": "add", "path": "/a/list/-", "value": 3}])),
        ]);
        assert_eq!(result, Ok(json!({"a": {"list": [2, 3], "token": "hush"}})));
    }

    #[test]
    fn a_failure_names_its_operation_and_no_value() {
        let fine = json!({"op": "remove", "path": "/b"});
        for (kind, patch, expected) in [
            (
                JSON_PATCH,
                json!([fine, {"op": "test", "path": "/a/token", "value": "hush-hush"}]),
                "spec.patches[1].patch[1] (test /a/token) failed: value did not match",
            ),
            (
                JSON_PATCH,
                json!([{"op": "add", "path": "/c/d", "value": "hush"}]),
                "spec.patches[1].patch[0] (add /c/d) failed: path is invalid",
            ),
            (
                JSON_PATCH,
                json!([{"op": "hush", "path": "/a"}]),
                "spec.patches[1].patch[0] is not a JSON Patch",
            ),
            (JSON_PATCH, json!(["hush"]), "spec.patches[1].patch[0] is not a JSON Patch"),
            (
                JSON_PATCH,
                json!("- value: hush"),
                "spec.patches[1].patch must be a list of operations, but is a string",
            ),
            (MERGE_PATCH, json!("hush"), "spec.patches[1].patch must be an object"),
            ("", json!({}), "spec.patches[1].type must be"),
        ] {
            let error = patched(&[(MERGE_PATCH, json!({})), (kind, patch)]).unwrap_err();
            assert!(error.starts_with(expected) && !error.contains("hush"), "{error}");
        }
    }

    #[test]
    fn copies_cannot_outgrow_memory_or_the_stack() {
        let wide: Value =
            (0..40).map(|n| json!({"op": "copy", "from": "/a", "path": format!("/a/{n}")})).collect();
        assert!(patched(&[(JSON_PATCH, wide.clone())]).unwrap_err().ends_with("more than 20000 JSON values"));
        let long = (MERGE_PATCH, json!({"a": {"text": "x".repeat(10_000)}}));
        assert!(patched(&[long, (JSON_PATCH, wide)]).unwrap_err().ends_with("add more than 1 MiB"));

        let deep =
            (0..8).map(|n| json!({"op": "copy", "from": "/b", "path": "/b".repeat((1 << n) + 1)})).collect();
        assert!(patched(&[(JSON_PATCH, deep)]).unwrap_err().ends_with("64 levels deep"));
    }
}
