//! What the tools print: styled text, tables and JSON. Colour is dropped unless stdout is a terminal.

use std::{fmt, io::Write, time::Duration};

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;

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
    fn width(&self) -> usize {
        self.text.chars().count()
    }
}

impl fmt::Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}{:#}", self.style, self.text, self.style)
    }
}

/// Left-aligned columns, as kubectl prints them.
#[derive(Default)]
pub struct Table(Vec<Vec<Text>>);

impl Table {
    pub fn with_header(titles: &[&str]) -> Self {
        Self(vec![titles.iter().map(|title| styled(BOLD, title)).collect()])
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Text>) {
        self.0.push(cells.into_iter().collect());
    }

    /// A row of a summary: a name and its value.
    pub fn pair(&mut self, name: &str, value: Text) {
        self.row([styled(BOLD, name), value]);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.0.iter().filter_map(|row| row.get(column)).map(Text::width).max();
        let columns = self.0.iter().map(Vec::len).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns).filter_map(width).collect();
        for row in &self.0 {
            // Padding is owed until a later cell needs it, so no line ends in spaces.
            let mut owed = 0;
            for (cell, width) in row.iter().zip(&widths) {
                if cell.width() > 0 {
                    write!(formatter, "{:owed$}{cell}", "")?;
                    owed = 0;
                }
                owed += width - cell.width() + 3;
            }
            writeln!(formatter)?;
        }
        Ok(())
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

    fn without_colour(text: impl ToString) -> String {
        anstream::adapter::strip_str(&text.to_string()).to_string()
    }

    #[test]
    fn columns_align_whatever_their_colour_and_lines_end_without_padding() {
        let mut table = Table::with_header(&["NAME", "STATE", "NOTE"]);
        table.row([plain("a"), styled(GOOD, "ready"), plain("")]);
        table.row([styled(BAD, "longer"), plain(""), plain("why")]);
        assert_eq!(without_colour(table), "NAME     STATE   NOTE\na        ready\nlonger           why\n");
    }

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
