//! The syntax of label selectors, so that a typing error is refused at start-up and not retried
//! for ever.

pub(crate) fn is_valid(selector: &str) -> bool {
    let mut in_set = false;
    let is_separator = |c: char| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    };
    selector.split(is_separator).map(str::trim).all(is_requirement)
}

fn is_requirement(text: &str) -> bool {
    if let Some(key) = text.strip_prefix('!') {
        return is_key(key.trim());
    }
    let (key, rest) = text.split_at(text.find(|c| !is_word_char(c) && c != '/').unwrap_or(text.len()));
    let rest = rest.trim();
    let after =
        |operators: &[&str]| operators.iter().find_map(|operator| rest.strip_prefix(operator)).map(str::trim);
    let set = after(&["notin", "in"]).and_then(|set| set.strip_prefix('(')?.strip_suffix(')'));
    is_key(key)
        && (rest.is_empty()
            || after(&["!=", "==", "=", "<", ">"]).is_some_and(is_value)
            || set.is_some_and(|values| values.split(',').map(str::trim).all(is_value)))
}

fn is_key(text: &str) -> bool {
    !text.is_empty() && text.splitn(2, '/').all(|part| !part.is_empty() && is_value(part))
}

fn is_value(text: &str) -> bool {
    text.chars().all(is_word_char) && text.trim_matches(['-', '_', '.']) == text
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

#[cfg(test)]
mod tests {
    use super::is_valid;

    #[test]
    fn selectors_as_people_type_them() {
        for good in
            ["a", "!a", "a=b", "a = b , c!=d", "a==", "app.io/part-of=x", "a in (b, c),d notin (e)", "n>1"]
        {
            assert!(is_valid(good), "{good}");
        }
        for bad in
            ["", " ", "a b", "a=b,", "a: b", "a in b", "a in (b", "=b", "a=b&watch=1", "a=\"b\"", "a/b/c"]
        {
            assert!(!is_valid(bad), "{bad}");
        }
    }
}
