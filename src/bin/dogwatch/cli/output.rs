//! What the tools print: styled text and JSON. Colour is dropped unless stdout is a terminal.

use std::fmt;
use std::io::Write;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use textwrap::core::display_width;
use textwrap::{Options, WordSplitter};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[value(alias = "table")]
    Text,
    Json,
}

#[derive(Debug, clap::Args)]
pub struct Output {
    /// Output format
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "text")]
    pub format: Format,
}

impl Output {
    /// Prints one gathered value in the chosen format.
    pub fn show<T: serde::Serialize>(
        &self,
        value: &T,
        text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        match self.format {
            Format::Text => print(&text(value)),
            Format::Json => print(&(serde_json::to_string_pretty(value)? + "\n")),
        }
    }
}

/// Unlike `print!`, this returns an error when the reader has gone, as `head` does.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = anstream::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}

/// One line's worth of text in one style. Whatever a cluster says is printed through this, which
/// escapes control characters: an Event's message must not be able to drive the terminal.
#[derive(Clone, Debug)]
pub struct Text {
    text: String,
    style: Style,
}

pub fn styled(style: Style, text: impl fmt::Display) -> Text {
    let mut safe = String::new();
    for character in text.to_string().chars() {
        match character.is_control() {
            true => safe.extend(character.escape_default()),
            false => safe.push(character),
        }
    }
    Text { text: safe, style }
}

pub fn plain(text: impl fmt::Display) -> Text {
    styled(PLAIN, text)
}

/// A table's cell for something that may be absent.
pub fn or_dash(text: Option<impl fmt::Display>) -> Text {
    text.map_or_else(|| plain("-"), plain)
}

impl Text {
    /// In columns of a terminal.
    pub fn width(&self) -> usize {
        display_width(&self.text)
    }

    pub fn widest_word(&self) -> usize {
        self.text.split(' ').map(display_width).max().unwrap_or(0)
    }

    /// As lines of at most `width`, broken at spaces where that is enough.
    pub fn wrapped(&self, width: usize) -> Vec<Self> {
        let options = Options::new(width).word_splitter(WordSplitter::NoHyphenation);
        let lines = textwrap::wrap(&self.text, options).into_iter();
        lines.map(|line| Self { text: line.into_owned(), style: self.style }).collect()
    }
}

impl fmt::Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}{:#}", self.style, self.text, self.style)
    }
}

/// The section that closes a report, if anything is wrong.
pub fn problem_list(problems: &[String]) -> Option<String> {
    let lines: String = problems.iter().map(|problem| format!("  {}\n", styled(BAD, problem))).collect();
    (!problems.is_empty()).then(|| format!("{}\n{lines}", styled(BOLD, "Problems")))
}

/// A duration in its two largest units: `45s`, `3m20s`, `2d4h`.
pub fn short(duration: Duration) -> String {
    let seconds = duration.as_secs();
    for (size, unit, part_size, part_unit) in
        [(86_400, 'd', 3_600, 'h'), (3_600, 'h', 60, 'm'), (60, 'm', 1, 's')]
    {
        match (seconds / size, seconds % size / part_size) {
            (0, _) => {}
            (whole, 0) => return format!("{whole}{unit}"),
            (whole, part) => return format!("{whole}{unit}{part}{part_unit}"),
        }
    }
    format!("{seconds}s")
}

/// `3m20s ago`. A time in the future, which clock skew can give, reads as now.
pub fn ago(time: Timestamp, now: Timestamp) -> String {
    format!("{} ago", short(now.duration_since(time).try_into().unwrap_or_default()))
}

/// `1 shard`, `2 shards`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_cluster_cannot_drive_the_terminal() {
        assert_eq!(plain("a\x1b]0;title\x07\nb").to_string(), r"a\u{1b}]0;title\u{7}\nb");
    }

    #[test]
    fn durations_keep_two_units() {
        let texts = [0, 59, 60, 200, 3_661, 90_000].map(|seconds| short(Duration::from_secs(seconds)));
        assert_eq!(texts, ["0s", "59s", "1m", "3m20s", "1h1m", "1d1h"]);
    }
}
