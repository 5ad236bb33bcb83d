//! Kubernetes names typed on the command line. They end up in URLs, so they are checked first.

/// A namespace: an RFC 1123 label.
pub fn label(text: &str) -> Result<String, String> {
    let text = text.trim();
    match is_label(text) && text.len() <= 63 {
        true => Ok(text.to_owned()),
        false => Err(format!("`{text}` is not a namespace's name: use up to 63 of a-z, 0-9 and `-`")),
    }
}

/// An object's name: an RFC 1123 subdomain.
pub fn subdomain(text: &str) -> Result<String, String> {
    let text = text.trim();
    match text.split('.').all(is_label) && text.len() <= 253 {
        true => Ok(text.to_owned()),
        false => Err(format!("`{text}` is not an object's name: use up to 253 of a-z, 0-9, `-` and `.`")),
    }
}

/// `NAMESPACE` or `NAMESPACE/NAME`.
pub fn namespace_or_object(text: &str) -> Result<(String, Option<String>), String> {
    match text.split_once('/') {
        Some((namespace, name)) => Ok((label(namespace)?, Some(subdomain(name)?))),
        None => Ok((label(text)?, None)),
    }
}

/// `NAMESPACE/NAME`.
pub fn object(text: &str) -> Result<(String, String), String> {
    let (namespace, name) = namespace_or_object(text)?;
    Ok((namespace, name.ok_or("expected NAMESPACE/NAME")?))
}

fn is_label(text: &str) -> bool {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    !text.is_empty() && text.bytes().all(is_allowed) && !text.starts_with('-') && !text.ends_with('-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_could_change_a_url_is_a_name() {
        assert_eq!(object("team-a/my.nb"), Ok(("team-a".into(), "my.nb".into())));
        for text in ["", "a", "a/", "/b", "a/..", "a/b/c", "a/b?watch=1", "a.b/c", "A/b", "a/-b"] {
            assert!(object(text).is_err(), "{text}");
        }
    }
}
