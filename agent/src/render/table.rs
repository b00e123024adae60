//! Aligned columns, and numbers for people.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::DIM;
use crate::names::printable;

/// A title that starts with `<` is that of a column of text, which is aligned to the left.
pub fn write(
    out: &mut dyn Write,
    titles: &[String],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let heading = titles.iter().map(|title| title.trim_start_matches('<').into()).collect();
    // One string for all: `--top all` can have millions of cells.
    let (mut text, mut widths) = (String::new(), vec![0; titles.len()]);
    for row in [heading].into_iter().chain(rows) {
        for (cell, width) in row.iter().map(|cell| printable(cell)).zip(&mut widths) {
            *width = cell.width().max(*width);
            text.extend([&cell, "\t"]);
        }
        text.push('\n');
    }
    let mut line = String::new();
    for (number, row) in text.lines().enumerate() {
        line.clear();
        for ((cell, width), title) in row.split('\t').zip(&widths).zip(titles) {
            let blanks = " ".repeat(width - cell.width());
            line.extend(if title.starts_with('<') {
                ["  ", cell, &blanks]
            } else {
                ["  ", &blanks, cell]
            });
        }
        let style = if number == 0 { DIM } else { anstyle::Style::new() };
        writeln!(out, "{style}{}{style:#}", line.trim_end())?;
    }
    Ok(())
}

pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn time(nanoseconds: u64) -> String {
    match nanoseconds {
        0..1_000_000_000 => format!("{:.2} ms", nanoseconds as f64 / 1e6),
        _ => format!("{:.3} s", nanoseconds as f64 / 1e9),
    }
}

/// Cuts the middle out of a long name.
pub fn shorten(name: &str, most: usize) -> String {
    let characters: Vec<_> = name.chars().collect();
    if characters.len() <= most {
        return name.into();
    }
    let (start, end) = (&characters[..most / 2], &characters[characters.len() - (most - 1) / 2..]);
    start.iter().chain(&['…']).chain(end).collect()
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn more(out: &mut dyn Write, all: usize, shown: usize) -> io::Result<()> {
    match all.saturating_sub(shown) {
        0 => Ok(()),
        hidden => writeln!(
            out,
            "  {DIM}and {} more: see --top or --format json{DIM:#}",
            count(hidden as u64)
        ),
    }
}
