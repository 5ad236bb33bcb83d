//! Keeps users' text as text in each language that it is written into.

use std::fmt::Write;

use serde_json::Value;

/// A Python string literal. Every escape that `serde_json` writes means the same in Python.
pub fn python(text: &str) -> String {
    Value::from(text).to_string()
}

/// For a container's argument or variable, where the kubelet expands `$(NAME)` and `$$`.
pub fn unexpanded(text: &str) -> String {
    if text.contains("$(") || text.contains("$$") { text.replace('$', "$$") } else { text.to_owned() }
}

/// One CSV field: oauth2-proxy splits its list flags and its users file at commas.
pub fn csv_field(text: &str) -> String {
    if text.contains([',', '"']) || text.starts_with('#') {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text.to_owned()
    }
}

/// A Go pattern that matches only `text`. By code point, because oauth2-proxy splits a route at
/// `=` and `,` before it compiles it.
pub fn pattern(text: &str) -> String {
    text.chars().fold(String::new(), |mut pattern, c| {
        if c.is_alphanumeric() || matches!(c, '/' | '-' | '_') {
            pattern.push(c);
        } else {
            let _ = write!(pattern, "\\x{{{:x}}}", u32::from(c));
        }
        pattern
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_language_gets_its_own_quoting() {
        assert_eq!(python("a\"\\\n😀"), r#""a\"\\\n😀""#);
        assert_eq!(unexpanded("$(SECRET) costs $$5"), "$$(SECRET) costs $$$$5");
        assert_eq!(unexpanded("^/status$"), "^/status$");
        assert_eq!(csv_field(r#"cn="a",ou=b"#), r#""cn=""a"",ou=b""#);
        assert_eq!(pattern("/my-lab/v1.2=x"), r"/my-lab/v1\x{2e}2\x{3d}x");
    }
}
