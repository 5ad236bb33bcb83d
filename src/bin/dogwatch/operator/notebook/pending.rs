//! Names the fields of a Notebook's pod spec that its pod template does not reflect.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::resource::{Notebook, StatefulSet};
use super::template;
use crate::operator::control::restart;
use crate::operator::write::events::Notice;

/// The fields that the API server fills in. A template has them although the Notebook does not, and that is
/// no sign that an edit removed them.
const DEFAULTED: [&str; 9] = [
    "dnsPolicy",
    "imagePullPolicy",
    "restartPolicy",
    "schedulerName",
    "securityContext",
    "serviceAccount",
    "terminationGracePeriodSeconds",
    "terminationMessagePath",
    "terminationMessagePolicy",
];
const SPEC: &str = "spec.template.spec";
const MOST_NAMED: usize = 12;

/// The fields that differ. It is called only for a template that is known to be behind, so if no field can be
/// named, or too many, it names the whole spec.
pub fn fields(notebook: &Notebook, pod_spec: &Value, live: &StatefulSet) -> Vec<String> {
    let wanted = template::pod_spec(notebook, pod_spec.clone(), false);
    let mut fields = Vec::new();
    compare(SPEC, &live.spec.unpack()["template"]["spec"], &wanted, &mut fields);
    if fields.is_empty() || fields.len() > MOST_NAMED { vec![SPEC.into()] } else { fields }
}

pub fn note(notebook: &Notebook, fields: &[String]) -> Notice {
    let message =
        format!("Edits are not in effect: {}. {}", fields.join(", "), restart::how_to_apply_edits());
    Notice::normal("EditPending", message).caused_by(json!(notebook.metadata.generation))
}

fn compare(path: &str, live: &Value, wanted: &Value, fields: &mut Vec<String>) {
    let keys: BTreeSet<_> =
        [live, wanted].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys()).collect();
    for key in keys {
        let (has, asks) = (&live[key], &wanted[key]);
        let [has_items, asks_items] = [has, asks].map(|list| list.as_array().map(Vec::len));
        if path == SPEC && key == "containers" && has_items == asks_items {
            for index in 0..has_items.unwrap_or(0) {
                compare(&format!("{SPEC}.containers[{index}]"), &has[index], &asks[index], fields);
            }
            continue;
        }
        let is_removed = asks.is_null() && *has != json!({}) && !DEFAULTED.contains(&key.as_str());
        let is_shorter = has_items.zip(asks_items).is_some_and(|(has, asks)| asks < has);
        if is_removed || is_shorter || !dogwatch::covers(&json!({key: has}), &json!({key: asks})) {
            fields.push(format!("{path}.{key}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_additions_and_removals_are_named_and_defaults_are_not() {
        let live = json!({
            "containers": [{"image": "a", "imagePullPolicy": "Always", "env": [{"name": "A"}, {"name": "B"}], "resources": {}}],
            "dnsPolicy": "ClusterFirst",
            "nodeSelector": {"pool": "a"},
        });
        let wanted = json!({"containers": [{"image": "b", "env": [{"name": "B"}]}], "priority": 1});
        let mut fields = Vec::new();
        compare(SPEC, &live, &wanted, &mut fields);
        let expected = ["containers[0].env", "containers[0].image", "nodeSelector", "priority"];
        assert_eq!(fields, expected.map(|field| format!("{SPEC}.{field}")));
    }
}
