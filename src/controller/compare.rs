//! Whether a stored object says everything that a desired one says.

use serde_json::Value;

use crate::objects::quantity::thousandths;

/// Fields that hold a quantity, or a map of them.
const QUANTITIES: [&str; 11] = [
    "capacity",
    "default",
    "defaultRequest",
    "divisor",
    "hard",
    "limits",
    "max",
    "min",
    "overhead",
    "requests",
    "sizeLimit",
];
/// Fields of built-in kinds that the server leaves out when they are `false` or `0`. Elsewhere the
/// two differ from absence: think of `runAsUser: 0`.
const OMITTED_WHEN_ZERO: [&str; 12] = [
    "hostIPC",
    "hostNetwork",
    "hostPID",
    "hostPort",
    "initialDelaySeconds",
    "minReadySeconds",
    "paused",
    "publishNotReadyAddresses",
    "readOnly",
    "stdin",
    "stdinOnce",
    "tty",
];
/// Maps of users' own keys and text, where no key has a special meaning.
const FREE_FORM: [&str; 6] = ["annotations", "binaryData", "data", "labels", "matchLabels", "nodeSelector"];

/// Whether `live`, as the API server stores it, has everything that `desired` sets.
///
/// - Fields that `desired` does not set, or sets to `null`, may hold anything: server defaults and
///   other managers' fields are no difference.
/// - Quantities compare by amount, so `0.5` is covered by `500m`.
/// - Empty values that the server drops, such as `env: []` or `readOnly: false`, are covered by absence.
/// - A list of objects may have gained items, such as an injected sidecar, but must keep its order.
///   Any other list must be equal.
///
/// ```
/// use serde_json::json;
///
/// let live = json!({"imagePullPolicy": "Always", "resources": {"limits": {"cpu": "500m"}}});
/// assert!(dogwatch::covers(&live, &json!({"env": [], "resources": {"limits": {"cpu": 0.5}}})));
/// assert!(!dogwatch::covers(&live, &json!({"resources": {"limits": {"cpu": 1}}})));
/// ```
pub fn covers(live: &Value, desired: &Value) -> bool {
    field_covers("", "", live, desired)
}

fn field_covers(parent: &str, key: &str, live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Null) => true,
        _ if FREE_FORM.contains(&parent) && desired.is_string() => live == desired,
        (Value::Null, _) => is_dropped(key, desired),
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(name, desired)| field_covers(key, name, &live[name], desired))
        }
        (Value::Array(stored), Value::Array(items)) if items.iter().all(Value::is_object) => {
            let mut stored = stored.iter();
            items.iter().all(|item| stored.any(|candidate| field_covers(parent, key, candidate, item)))
        }
        _ if live == desired => true,
        (Value::Number(stored), Value::Number(number)) if stored.is_f64() || number.is_f64() => {
            stored.as_f64() == number.as_f64()
        }
        _ => {
            (QUANTITIES.contains(&key) || QUANTITIES.contains(&parent))
                && thousandths(live).is_some_and(|amount| Some(amount) == thousandths(desired))
        }
    }
}

/// Whether the server may store nothing for this value.
fn is_dropped(key: &str, desired: &Value) -> bool {
    match desired {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        // An empty volume source chooses a kind of volume, and an empty selector selects everything.
        Value::Object(_)
            if matches!(key, "emptyDir" | "labelSelector" | "namespaceSelector" | "podSelector") =>
        {
            false
        }
        Value::Object(fields) if FREE_FORM.contains(&key) => fields.is_empty(),
        Value::Object(fields) => fields.iter().all(|(key, value)| is_dropped(key, value)),
        zero => OMITTED_WHEN_ZERO.contains(&key) && (*zero == false || *zero == 0),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_spellings_and_additions_are_no_difference() {
        let desired = json!({
            "tolerations": [], "hostNetwork": false, "affinity": null, "nodeSelector": {},
            "containers": [{"name": "a", "env": [{"name": "E", "value": ""}], "resources": {"limits": {"cpu": 8}}}],
            "volumes": [{"emptyDir": {"sizeLimit": "1024Mi"}}],
        });
        let live = json!({
            "dnsPolicy": "ClusterFirst",
            "containers": [
                {"name": "sidecar"},
                {"name": "a", "env": [{"name": "E"}], "resources": {"limits": {"cpu": "8"}}},
            ],
            "volumes": [{"emptyDir": {"sizeLimit": "1Gi"}}],
        });
        assert!(covers(&live, &desired));
    }

    #[test]
    fn what_changes_the_meaning_is_a_difference() {
        let differing = [
            (json!({"value": "500m"}), json!({"value": "0.5"})),
            (json!({"data": {"max": "1000"}}), json!({"data": {"max": "1k"}})),
            (json!({}), json!({"labels": {"flag": ""}})),
            (json!({"labels": {}}), json!({"labels": {"flag": ""}})),
            (json!({}), json!({"runAsUser": 0})),
            (json!({}), json!({"automountServiceAccountToken": false})),
            (json!({"hostPath": {}}), json!({"emptyDir": {}})),
            (json!({"args": ["a", "b"]}), json!({"args": ["a"]})),
            (json!({"env": [{"name": "B"}, {"name": "A"}]}), json!({"env": [{"name": "A"}, {"name": "B"}]})),
            (json!({"limits": {"cpu": "x"}}), json!({"limits": {"cpu": "y"}})),
            (json!({"a": 1}), json!({"a": {"b": 1}})),
        ];
        for (live, desired) in differing {
            assert!(!covers(&live, &desired), "{live} must not cover {desired}");
        }
    }
}
