//! Left-aligned columns, as kubectl prints them. On a terminal, long cells are wrapped to fit it.

use std::fmt::{self, Write};

use super::output::{BOLD, Text, styled};

const GAP: usize = 3;
/// The gap where the terminal is too narrow for the table.
const NARROW_GAP: usize = 2;
/// Prose in a narrower column is unreadable.
const NARROWEST_PROSE: usize = 16;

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

    /// The greatest `measure` in each column.
    fn columns(&self, measure: fn(&Text) -> usize) -> Vec<usize> {
        let widest = |column: usize| self.0.iter().filter_map(|row| row.get(column)).map(measure).max();
        (0..self.0.iter().map(Vec::len).max().unwrap_or(0)).filter_map(widest).collect()
    }

    /// The columns' widths and the gap between them. Prose gives way first, and names are broken last.
    fn layout(&self, room: usize) -> (Vec<usize>, usize) {
        let mut widths = self.columns(Text::width);
        let total =
            |widths: &[usize], gap| widths.iter().map(|it| it + gap).sum::<usize>().saturating_sub(gap);
        if total(&widths, GAP) <= room {
            return (widths, GAP);
        }
        widths.iter_mut().for_each(|width| *width = room.min(*width));
        let words = self.columns(Text::widest_word);
        let prose = words.iter().map(|&word| word.max(NARROWEST_PROSE)).collect();
        for floors in [prose, words, vec![1; widths.len()]] {
            for _ in room..total(&widths, NARROW_GAP) {
                let yielding = widths.iter_mut().zip(&floors).filter(|(width, floor)| **width > **floor);
                let Some((widest, _)) = yielding.max() else { break };
                *widest -= 1;
            }
        }
        (widths, NARROW_GAP)
    }

    fn write(&self, out: &mut impl Write, room: usize) -> fmt::Result {
        let (widths, gap) = self.layout(room);
        for row in &self.0 {
            let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, &width)| cell.wrapped(width)).collect();
            for line in 0..cells.iter().map(Vec::len).max().unwrap_or(0) {
                // Padding is owed until a later cell needs it, so no line ends in spaces.
                let mut owed = 0;
                for (cell, width) in cells.iter().zip(&widths) {
                    let part = cell.get(line).filter(|part| part.width() > 0);
                    if let Some(part) = part {
                        write!(out, "{}{part}", " ".repeat(std::mem::take(&mut owed)))?;
                    }
                    owed += width.saturating_sub(part.map_or(0, Text::width)) + gap;
                }
                writeln!(out)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Into a pipe each row is one line, for grep.
        let terminal = terminal_size::terminal_size_of(std::io::stdout());
        self.write(out, terminal.map_or(usize::MAX, |(width, _)| width.0.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::output::{BAD, GOOD, plain};

    fn within(room: usize, table: &Table) -> String {
        let mut text = String::new();
        table.write(&mut text, room).unwrap();
        anstream::adapter::strip_str(&text).to_string()
    }

    #[test]
    fn columns_align_whatever_their_colour_and_lines_end_without_padding() {
        let mut table = Table::with_header(&["NAME", "STATE", "NOTE"]);
        table.row([plain("a"), styled(GOOD, "ready"), plain("")]);
        table.row([styled(BAD, "longer"), plain(""), plain("why")]);
        assert_eq!(within(80, &table), "NAME     STATE   NOTE\na        ready\nlonger           why\n");
    }

    #[test]
    fn a_narrow_table_wraps_prose_before_names_and_loses_nothing() {
        let mut table = Table::default();
        table.row([plain("Notebook/a-rather-long-name"), plain("the quota 配额 is used up by others")]);
        let expected = "Notebook/a-rather-long-name  the quota 配额 is\n                             used up by others\n";
        assert_eq!(within(46, &table), expected);
        let letters = |text: &str| text.chars().filter(|it| !it.is_whitespace()).count();
        for room in 8..80 {
            let text = within(room, &table);
            assert!(text.lines().all(|line| plain(line).width() <= room), "{room}:\n{text}");
            assert_eq!(letters(&text), letters(expected), "{room}:\n{text}");
        }
    }
}
