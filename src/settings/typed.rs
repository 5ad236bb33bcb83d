//! Values as people type them.

use std::net::SocketAddr;
use std::time::Duration;

/// No setting needs more, and date arithmetic stays far from overflow.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Parses `text` without the spaces and quotes around it. Empty text is no value.
pub fn read<T>(text: Option<&str>, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    let text = text.unwrap_or_default().trim();
    let unquoted = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    match unquoted.unwrap_or(text).trim() {
        "" => Ok(None),
        text => parse(text).map(Some),
    }
}

/// A duration with its unit, such as `90s` or `1h30m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    // humantime panics on a sum of exactly 2^64 seconds, which no short text of short numbers reaches.
    let unspaced: String = text.split_whitespace().collect();
    let is_short =
        text.len() <= 100 && unspaced.split(|c: char| !c.is_ascii_digit()).all(|it| it.len() <= 10);
    // Lower case, because humantime reads `5M` as five months.
    let parsed = is_short.then(|| humantime::parse_duration(&text.to_lowercase()).ok()).flatten();
    let parsed = parsed.ok_or_else(|| format!("{text:?} is not a duration such as 30s, 45m or 6h"))?;
    within_reason(text, parsed)
}

/// Refuses a duration that is absurdly long.
pub fn within_reason(text: &str, duration: Duration) -> Result<Duration, String> {
    if duration > LONGEST { Err(format!("{text:?} is over 100 years")) } else { Ok(duration) }
}

/// Also takes Go's `:8080`, which people bring from other operators.
pub fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
    format!("{host}{text}")
        .parse()
        .map_err(|_| "expected an address such as 0.0.0.0:8080 or [::]:8080".into())
}
