//! Bar charts of medians, with a whisker for each spread.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::samples::{Spread, figure};

/// Okabe and Ito's, which readers with any colour vision tell apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const WIDTH: i32 = 860;
const LEFT: i32 = 290;
const RIGHT: i32 = 70;
const TOP: i32 = 60;
const BAR: i32 = 13;

pub struct Bars<'a, const N: usize> {
    pub title: &'a str,
    pub series: [&'a str; N],
    pub groups: Vec<(String, [Spread; N])>,
    /// Longer bars end at the edge.
    pub longest: f64,
    pub label: &'a dyn Fn(f64) -> String,
    /// A value to draw a line at.
    pub mark: Option<f64>,
}

impl<const N: usize> Bars<'_, N> {
    pub fn to_svg(&self) -> Result<String> {
        let mut svg = String::new();
        let bars = i32::try_from(N)?;
        let bottom = TOP + (bars + 1) * BAR * i32::try_from(self.groups.len())?;
        let area = SVGBackend::with_string(&mut svg, (WIDTH.try_into()?, (bottom + 20).try_into()?));
        let area = area.into_drawing_area();
        let x =
            |value: f64| LEFT + (f64::from(WIDTH - LEFT - RIGHT) * (value / self.longest).min(1.0)) as i32;
        let write = |text: &str, size: i32, align, at| {
            let style = TextStyle::from(("sans-serif", size).into_font()).pos(Pos::new(align, VPos::Center));
            area.draw_text(text, &style, at)
        };
        area.fill(&WHITE)?;
        write(self.title, 19, HPos::Left, (10, 18))?;
        for ((name, colour), left) in self.series.iter().zip(COLOURS).zip((LEFT..).step_by(570 / N)) {
            area.draw(&Rectangle::new([(left, 37), (left + 11, 48)], colour.filled()))?;
            write(name, 15, HPos::Left, (left + 16, 43))?;
        }
        if let Some(mark) = self.mark {
            area.draw(&PathElement::new([(x(mark), TOP - 4), (x(mark), bottom)], BLACK.mix(0.3)))?;
            write(&figure(mark, 0), 14, HPos::Center, (x(mark), bottom + 9))?;
        }
        for (group, (name, spreads)) in (0..).zip(&self.groups) {
            let top = TOP + (bars + 1) * BAR * group;
            write(name, 15, HPos::Right, (LEFT - 8, top + bars * BAR / 2))?;
            for ((bar, spread), colour) in (0..).zip(spreads).zip(COLOURS) {
                let (top, middle) = (top + bar * BAR, top + bar * BAR + BAR / 2);
                area.draw(&Rectangle::new(
                    [(LEFT, top), (x(spread.median), top + BAR - 1)],
                    colour.filled(),
                ))?;
                area.draw(&PathElement::new([(x(spread.least), middle), (x(spread.most), middle)], BLACK))?;
                write(&(self.label)(spread.median), 14, HPos::Left, (x(spread.most) + 5, middle))?;
            }
        }
        area.present()?;
        drop(area);
        Ok(svg)
    }
}
