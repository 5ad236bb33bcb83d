//! Kubernetes names typed on the command line. They end up in URLs, so they are checked first.

use dogwatch::objects::names::{is_label, is_subdomain};

pub fn label(text: &str) -> Result<String, String> {
    let text = text.trim();
    match is_label(text) {
        true => Ok(text.to_owned()),
        false => Err(format!("`{text}` is not a namespace's name: use up to 63 of a-z, 0-9 and `-`")),
    }
}

pub fn subdomain(text: &str) -> Result<String, String> {
    let text = text.trim();
    match is_subdomain(text, 253) {
        true => Ok(text.to_owned()),
        false => Err(format!("`{text}` is not an object's name: use up to 253 of a-z, 0-9, `-` and `.`")),
    }
}

/// `NAME`, or `NAMESPACE/NAME` or `KIND/NAME`. The tools print a kind with capitals.
pub fn one_or_two(text: &str) -> Result<(String, Option<String>), String> {
    match text.split_once('/') {
        Some((first, name)) => Ok((label(&first.to_lowercase())?, Some(subdomain(name)?))),
        None => Ok((subdomain(text)?, None)),
    }
}

/// `NAMESPACE/NAME`.
pub fn object(text: &str) -> Result<(String, String), String> {
    let (namespace, name) = text.split_once('/').ok_or("expected NAMESPACE/NAME")?;
    Ok((label(namespace)?, subdomain(name)?))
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
