//! Reads settings as people type them, or refuses them by name.

use std::ffi::OsStr;
use std::time::Duration;

use clap::builder::{StringValueParser, TypedValueParser, ValueParserFactory};
use clap::{Arg, Command};
use dogwatch::settings::typed::within_reason;
pub use dogwatch::settings::typed::{duration, read};
use jiff::Timestamp;
use reqwest::Url;

#[derive(Debug, thiserror::Error)]
#[error("{name}: {problem}")]
pub struct Error {
    pub name: String,
    pub problem: String,
}

/// A flag's value as it was typed. clap does not parse it, for two reasons: an empty value, as a chart
/// renders for an unset one, must count as absent; and a bad value must not matter if its kind is not served.
#[derive(Clone, Debug)]
pub struct Text {
    flag: String,
    text: String,
}

#[derive(Clone)]
pub struct TextParser;

impl ValueParserFactory for Text {
    type Parser = TextParser;

    fn value_parser() -> TextParser {
        TextParser
    }
}

impl TypedValueParser for TextParser {
    type Value = Text;

    fn parse_ref(&self, command: &Command, flag: Option<&Arg>, text: &OsStr) -> Result<Text, clap::Error> {
        let text = StringValueParser::new().parse_ref(command, flag, text)?;
        Ok(Text { flag: flag.and_then(Arg::get_long).unwrap_or_default().into(), text })
    }
}

/// One setting: a flag, else the predecessor's variables in the order asked, else a default.
#[derive(Debug)]
pub struct Setting<T>(Option<T>);

impl<T> Setting<T> {
    /// Starts from a flag, which clap has already filled from its `DOGWATCH_*` variable.
    pub fn flag(given: &Option<Text>, parse: impl Fn(&str) -> Result<T, String>) -> Result<Self, Error> {
        let Some(Text { flag, text }) = given else { return Ok(Self(None)) };
        let name = format!("--{flag} (DOGWATCH_{})", flag.to_uppercase().replace('-', "_"));
        read(Some(text), parse).map(Self).map_err(|problem| Error { name, problem })
    }

    /// Falls back on an environment variable.
    pub fn or_variable(self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Self, Error> {
        if self.0.is_some() { Ok(self) } else { variable(name, parse).map(Self) }
    }

    pub fn or(self, default: T) -> T {
        self.0.unwrap_or(default)
    }

    pub fn optional(self) -> Option<T> {
        self.0
    }
}

pub fn variable<T>(name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, Error> {
    let text = std::env::var_os(name).map(|text| text.to_string_lossy().into_owned());
    read(text.as_deref(), parse).map_err(|problem| Error { name: name.into(), problem })
}

pub fn boolean(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

pub fn positive_count(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|count| *count > 0)
        .ok_or_else(|| format!("{text:?} is not a whole number above 0"))
}

/// A duration that cannot be zero.
pub fn period(text: &str) -> Result<Duration, String> {
    duration(text).and_then(above_zero)
}

/// A duration, or no limit at all: `0`, `off` or `never`.
pub fn limit(text: &str) -> Result<Option<Duration>, String> {
    match text.to_lowercase().as_str() {
        "off" | "never" => Ok(None),
        _ => duration(text).map(zero_is_off),
    }
}

/// A bare number of minutes, as the Kubeflow controller's variables hold.
pub fn minutes(text: &str) -> Result<Duration, String> {
    whole(text, 60, "minutes")
}

/// A bare number of seconds, as Amalthea's variables hold.
pub fn seconds(text: &str) -> Result<Duration, String> {
    whole(text, 1, "seconds")
}

pub fn above_zero(duration: Duration) -> Result<Duration, String> {
    zero_is_off(duration).ok_or_else(|| "must be above 0".into())
}

pub fn zero_is_off(duration: Duration) -> Option<Duration> {
    (!duration.is_zero()).then_some(duration)
}

fn whole(text: &str, unit_seconds: u64, unit: &str) -> Result<Duration, String> {
    let count: u64 = text.parse().map_err(|_| format!("{text:?} is not a whole number of {unit}"))?;
    within_reason(text, Duration::from_secs(count.saturating_mul(unit_seconds)))
}

pub fn dns_name(text: &str) -> Result<String, String> {
    let name = text.trim_matches('.').to_lowercase();
    let is_label =
        |label: &str| !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    if name.split('.').all(is_label) { Ok(name) } else { Err(format!("{text:?} is not a DNS name")) }
}

/// An `http` or `https` URL that paths can be appended to. The error does not repeat it, since it
/// may hold a password.
pub fn base_url(text: &str) -> Result<Url, String> {
    Url::parse(text)
        .ok()
        .filter(|url| {
            matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.fragment().is_none()
        })
        .ok_or_else(|| "must be a base URL such as http://127.0.0.1:8888, with no query".into())
}

/// A duration as the flags take it, in whole seconds from one second up.
pub fn show(duration: Duration) -> String {
    let rounded = if duration.as_secs() > 0 { Duration::from_secs(duration.as_secs()) } else { duration };
    humantime::format_duration(rounded).to_string()
}

/// A limit as the flags take it.
pub fn show_limit(limit: Option<Duration>) -> String {
    limit.map_or_else(|| "off".into(), show)
}

/// A time as annotations hold it: RFC 3339, to the second.
pub fn stamp(time: Timestamp) -> String {
    format!("{time:.0}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_work_as_people_type_them() {
        for text in ["True", " true ", "\"TRUE\"", "'yes'", "1"] {
            assert_eq!(read(Some(text), boolean), Ok(Some(true)), "{text}");
        }
        for text in ["360", " 360\n", "\"360\"", "' 360 '"] {
            assert_eq!(read(Some(text), minutes), Ok(Some(Duration::from_secs(6 * 3600))), "{text}");
        }
        for text in ["", "  ", "\"\""] {
            assert_eq!(read(Some(text), minutes), Ok(None));
        }
        assert_eq!(duration("5M"), Ok(Duration::from_secs(300)));
        for text in ["0", "0s", "Off", "never"] {
            assert_eq!(limit(text), Ok(None), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused_by_name() {
        for text in ["6h", "1.5", "-1", "99999999999999999"] {
            assert!(minutes(text).is_err(), "{text}");
        }
        assert!(period("0s").is_err());
        for text in ["18446744073709551615s 1000ms", "1844674407 3709551615s 1000ms"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert!(base_url("localhost:8888").is_err());
        assert!(dns_name("cluster.local/path").is_err());
        let given = Text { flag: "cull-idle-time".into(), text: "360".into() };
        let error = Setting::flag(&Some(given), limit).unwrap_err();
        assert_eq!(
            error.to_string(),
            "--cull-idle-time (DOGWATCH_CULL_IDLE_TIME): \"360\" is not a duration such as 30s, 45m or 6h"
        );
    }
}
