//! Makes other people's error text safe to publish. The API server and admission webhooks quote
//! the objects they refuse, and a session's children hold credentials.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kube::core::Status;
use serde_json::Value;

/// Shorter variables are flags and ports; hiding every `1` would only garble the message.
const SHORTEST_SECRET_VARIABLE: usize = 8;
const MAX_CHARS: usize = 900;

/// What is logged in place of an admission policy's own words.
pub const REFUSED: &str = "the cluster refused a write; the session's Events say why";

#[derive(Default)]
pub struct Redactor {
    secrets: Vec<String>,
}

impl Redactor {
    /// Learns the Secret data, variables, arguments and probe headers in these objects.
    pub fn of<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut redactor = Self::default();
        for object in objects {
            if object["kind"] == "Secret" {
                let data = ["data", "stringData"].into_iter().filter_map(|field| object[field].as_object());
                for text in data.flat_map(|data| data.values()).filter_map(Value::as_str) {
                    redactor.learn(text);
                    redactor
                        .learn(&String::from_utf8_lossy(&BASE64_STANDARD.decode(text).unwrap_or_default()));
                }
            }
            redactor.learn_variables(object);
        }
        // Longest first, so that a secret which contains another is not left half hidden.
        redactor.secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        redactor
    }

    fn learn_variables(&mut self, value: &Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.learn_variables(item)),
            Value::Object(fields) => {
                let words = ["args", "command"].into_iter().filter_map(|field| value[field].as_array());
                let texts = words.flatten().chain([&value["value"]]).filter_map(Value::as_str);
                for text in texts.filter(|text| text.len() >= SHORTEST_SECRET_VARIABLE) {
                    self.learn(text.strip_prefix("token ").unwrap_or(text));
                }
                fields.values().for_each(|field| self.learn_variables(field));
            }
            _ => {}
        }
    }

    fn learn(&mut self, secret: &str) {
        if !secret.is_empty() {
            let quoted = Value::from(secret).to_string();
            self.secrets.extend([secret.to_owned(), quoted[1..quoted.len() - 1].to_owned()]);
        }
    }

    pub fn text(&self, text: &str) -> String {
        // A short secret could match inside the word `[redacted]` that replaced an earlier one. So each
        // becomes a NUL first, and the word is put in at the end.
        let marked = self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "\0"));
        marked.chars().take(MAX_CHARS).collect::<String>().replace('\0', "[redacted]")
    }

    /// Why the API server refused a request. Validation errors lose the values that they quote.
    pub fn refusal(&self, status: &Status) -> String {
        let causes =
            status.details.iter().flat_map(|details| &details.causes).filter(|cause| !cause.field.is_empty());
        let causes: Vec<_> =
            causes.map(|cause| format!("{}: {}", cause.field, without_value(&cause.message))).collect();
        self.text(&if causes.is_empty() { status.message.clone() } else { causes.join("; ") })
    }
}

/// What may be logged of a failed request. Logs leave the cluster, and no list of secrets is complete,
/// so whatever might quote an object is left out.
pub fn for_log(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) if is_rbac(status) => status.message.clone(),
        kube::Error::Api(status) => format!("the API server answered {} {}", status.code, status.reason),
        kube::Error::SerdeError(_) => "the API server's answer cannot be decoded".into(),
        _ => error.to_string(),
    }
}

pub fn is_rbac(status: &Status) -> bool {
    status.code == 403 && status.message.contains("is forbidden: User ")
}

/// `Invalid value: "x": must be…` becomes `Invalid value: must be…`.
fn without_value(message: &str) -> String {
    let Some((problem, rest)) = message.split_once(": ") else { return message.to_owned() };
    if matches!(problem, "Required value" | "Forbidden" | "Too long") {
        return message.to_owned();
    }
    let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
    match values.next() {
        Some(Ok(_)) => format!("{problem}{}", rest.get(values.byte_offset()..).unwrap_or_default()),
        // The value is in Go's syntax and not JSON, so its end cannot be found. All the rest is dropped.
        _ => problem.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_are_hidden_plain_encoded_and_quoted() {
        let secret = json!({"kind": "Secret", "data": {"a": "aHUic2g="}, "stringData": {"b": "red"}});
        let pod = json!({"env": [{"name": "A", "value": "glpat-12345"}, {"name": "B", "value": "1"}]});
        let text = Redactor::of([&secret, &pod]).text(r#"1 hu"sh hu\"sh aHUic2g= red glpat-12345"#);
        assert_eq!(text, format!("1{}", " [redacted]".repeat(5)));
    }

    #[test]
    fn validation_errors_keep_the_field_and_the_rule() {
        let status = json!({"message": "hush", "details": {"causes": [
            {"field": "a", "message": r#"Invalid value: "hu\": sh": must be a number"#},
            {"field": "b", "message": r#"Invalid value: core.Probe{Token:"hush"}: bad"#},
            {"field": "c", "message": "Required value: name a port"},
        ]}});
        assert_eq!(
            Redactor::default().refusal(&serde_json::from_value(status).unwrap()),
            "a: Invalid value: must be a number; b: Invalid value; c: Required value: name a port"
        );
    }
}
