//! Aligned columns, and numbers for people.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};

use super::DIM;
use crate::names::printable;

/// A title that starts with `<` is that of a column of text, which is aligned to the left.
pub fn write(
    out: &mut dyn Write,
    titles: &[String],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(titles.iter().map(|title| printable(title.trim_start_matches('<'))));
    table.add_rows(
        rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()),
    );
    for (column, title) in table.column_iter_mut().zip(titles) {
        column.set_padding((2, 0));
        column.set_cell_alignment(if title.starts_with('<') {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    for (number, line) in table.lines().enumerate() {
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
