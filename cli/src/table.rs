//! Aligned tables that stream.

use std::fmt::Write;

use anstyle::Style;
use anyhow::Result;
use unicode_width::UnicodeWidthStr;

use crate::output::{BOLD, Out, escape};

/// The rows that are held back to measure the columns. Later rows can only widen them.
const MEASURED_ROWS: usize = 1000;

/// A table, which escapes its cells. One without rows prints nothing.
pub struct Table {
    headings: &'static [&'static str],
    widths: Vec<usize>,
    rows: Vec<(Style, Vec<String>)>,
    started: bool,
}

impl Table {
    /// A heading that starts with `>` aligns its column to the right.
    pub fn new(headings: &'static [&'static str]) -> Self {
        let widths = headings.iter().map(|heading| heading.trim_start_matches('>').len()).collect();
        Self { headings, widths, rows: Vec::new(), started: false }
    }

    pub fn row(&mut self, out: &mut Out, cells: impl IntoIterator<Item = String>) -> Result<()> {
        self.styled_row(out, Style::new(), cells)
    }

    pub fn styled_row(
        &mut self,
        out: &mut Out,
        style: Style,
        cells: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        let cells: Vec<_> = cells.into_iter().map(|cell| escape(&cell).into_owned()).collect();
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = cell.width().max(*width);
        }
        self.rows.push((style, cells));
        if self.rows.len() < MEASURED_ROWS { Ok(()) } else { self.finish(out) }
    }

    /// Prints the rows held back. More may follow.
    pub fn finish(&mut self, out: &mut Out) -> Result<()> {
        if !self.started && !self.rows.is_empty() {
            self.started = true;
            let headings = self.headings.iter().map(|heading| heading.trim_start_matches('>'));
            self.print(out, BOLD, headings)?;
        }
        for (style, cells) in std::mem::take(&mut self.rows) {
            self.print(out, style, cells.iter().map(String::as_str))?;
        }
        Ok(())
    }

    fn print<'a>(
        &self,
        out: &mut Out,
        style: Style,
        cells: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let mut line = String::new();
        for ((cell, width), heading) in cells.zip(&self.widths).zip(self.headings) {
            let pad = width.saturating_sub(cell.width());
            let (before, after) = if heading.starts_with('>') { (pad, 0) } else { (0, pad) };
            write!(line, "{:before$}{cell}{:after$}  ", "", "")?;
        }
        let style = out.style(style);
        out.line(format_args!("{style}{}{style:#}", line.trim_end()))
    }
}
