//! Reading and editing a manifest, whose fields may be absent or of any type.

use anyhow::Context;
use serde_json::{Map, Value, json};

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Such as `the Service hooks`.
pub fn title(object: &Value) -> String {
    format!("the {} {}", object["kind"].as_str().unwrap_or_default(), name_of(object))
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Adds `entry` to a list, in place of the first with its name.
pub fn put(object: &mut Value, field: &str, entry: Value) -> anyhow::Result<()> {
    let entries = entries(object, field)?;
    match entries.iter_mut().find(|it| it["name"] == entry["name"]) {
        Some(earlier) => *earlier = entry,
        None => entries.push(entry),
    }
    Ok(())
}

/// The list in a field, which is added if it is absent.
pub fn entries<'a>(object: &'a mut Value, field: &str) -> anyhow::Result<&'a mut Vec<Value>> {
    if object[field].is_null() {
        object[field] = json!([]);
    }
    object[field].as_array_mut().with_context(|| format!("its `{field}` is not a list"))
}

/// The map at the end of a path of fields, each of which is added if it is absent.
pub fn map_at<'a>(mut object: &'a mut Value, path: &[&str]) -> anyhow::Result<&'a mut Value> {
    for field in path {
        object = &mut object[field];
        if object.is_null() {
            *object = Map::new().into();
        }
        anyhow::ensure!(object.is_object(), "its `{field}` is not a map");
    }
    Ok(object)
}

pub fn memory(name: &str) -> Value {
    json!({"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}})
}

pub fn add_volume(pod: &mut Value, index: usize, volume: Value, mut mount: Value) -> anyhow::Result<()> {
    mount["name"] = volume["name"].clone();
    put(&mut pod["containers"][index], "volumeMounts", mount)?;
    put(pod, "volumes", volume)
}
