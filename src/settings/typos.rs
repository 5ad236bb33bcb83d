//! Misspelt `DOGWATCH_*` variables. One must not pass for its default.

const PREFIX: &str = "DOGWATCH_";

/// The `DOGWATCH_*` names among `variables` that are not known. One that is close to a known name is
/// an error, with that name.
pub fn unknown<'a>(
    variables: impl IntoIterator<Item = (String, String)>,
    known: &[&'a str],
) -> Result<Vec<String>, (String, &'a str)> {
    let mut unknown = Vec::new();
    for (name, value) in variables {
        let spelt = name.trim().to_uppercase().replace('-', "_");
        let is_unread = spelt.starts_with(PREFIX) && !known.contains(&name.as_str());
        if !is_unread || value.trim().is_empty() || is_service_link(&name, &value) {
            continue;
        }
        match known.iter().filter_map(|&known| Some((distance(&spelt, known)?, known))).min() {
            Some((_, meant)) => return Err((name, meant)),
            None => unknown.push(name),
        }
    }
    Ok(unknown)
}

/// What the kubelet sets for a Service whose name starts with `dogwatch`.
fn is_service_link(name: &str, value: &str) -> bool {
    let after_port = name.rsplit_once("_PORT_").map(|(_, rest)| rest);
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || (name.ends_with("_PORT") && value.contains("://"))
        || after_port.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

/// How far `given` is from `known`, if it is close: a few letters are wrong, or words are left out or moved.
fn distance(given: &str, known: &str) -> Option<usize> {
    let [given, known] =
        [given, known].map(|name| name.trim_start_matches(PREFIX).split('_').collect::<Vec<_>>());
    let (letters, edits) =
        (known.concat().len(), strsim::damerau_levenshtein(&given.concat(), &known.concat()));
    let has_its_words = given.len() > 1 && given.iter().all(|word| known.contains(word));
    let is_inside = given.concat().len() > 5 && known.concat().ends_with(&given.concat());
    (edits <= (letters / 3).min(3) || has_its_words || is_inside).then_some(edits)
}
