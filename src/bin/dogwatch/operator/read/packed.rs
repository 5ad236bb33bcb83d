//! JSON that is kept as text. A parsed tree of small maps takes a hundred times the memory.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

/// The most values that a user's JSON may have and still be made into a tree.
pub const MOST_VALUES: usize = 20_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Packed(Option<Box<RawValue>>);

impl Packed {
    pub fn of(value: &impl Serialize) -> Self {
        Self(serde_json::value::to_raw_value(value).ok())
    }

    pub fn text(&self) -> &str {
        self.0.as_ref().map_or("null", |raw| raw.get())
    }

    pub fn unpack(&self) -> Value {
        self.read()
    }

    /// The fields that `T` asks for, without building the others.
    pub fn read<'a, T: Deserialize<'a> + Default>(&'a self) -> T {
        serde_json::from_str(self.text()).unwrap_or_default()
    }

    pub fn is_too_large(&self) -> bool {
        self.text().len() > MOST_VALUES && count_values(self.text()) > MOST_VALUES
    }

    /// What to tell the owner of `field`, if it is too large.
    pub fn size_problem(&self, field: &str) -> Option<String> {
        self.is_too_large().then(|| {
            format!("{field} holds {} JSON values; the limit is {MOST_VALUES}", count_values(self.text()))
        })
    }
}

/// The maps, lists and scalars in compact JSON.
pub fn count_values(json: &str) -> usize {
    let (mut count, mut in_string, mut bytes) = (1, false, json.bytes().peekable());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(bytes.next()),
            b',' if !in_string => count += 1,
            b'[' | b'{' if !in_string && !matches!(bytes.peek(), Some(b']' | b'}')) => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_counted_outside_strings() {
        for (json, count) in
            [("1", 1), ("[]", 1), (r#"[{"a":1},{}]"#, 4), (r#"{"a,\"[":"\\","b":[",{"]}"#, 4)]
        {
            assert_eq!(count_values(json), count, "{json}");
        }
    }
}
