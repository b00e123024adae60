//! The text of `diff`.

use std::io::{self, Write};

use super::table::{self, count, file_name, shorten};
use super::{DIM, HEADING};
use crate::analysis::diff::{Column, Diff, Figure, Kind};
use crate::names::printable;

/// A clock's nanoseconds each second are shown as CPUs.
fn number(column: &Column, value: f64) -> String {
    match column.kind {
        _ if column.is_clock => format!("{:.3}", value / 1e9),
        Kind::Ratio => format!("{value:.3}"),
        _ if value < 100.0 => format!("{value:.2}"),
        _ => count(value.round() as u64),
    }
}

fn unit(column: &Column) -> &'static str {
    match column.kind {
        _ if column.is_clock => "CPUs",
        Kind::Ratio => "",
        _ => "per second",
    }
}

/// Before, after, the change, and the change as a share of before.
fn cells(column: &Column, figure: Figure) -> [String; 4] {
    let [before, after] = figure.both().map(|it| it.map_or("-".into(), |it| number(column, it)));
    let change = figure.change().map_or("-".into(), |change| {
        format!("{}{}", if change < 0.0 { '-' } else { '+' }, number(column, change.abs()))
    });
    let share = match figure.change().zip(figure.before) {
        None => String::new(),
        Some((0.0, _)) => "0.0%".into(),
        Some((_, 0.0)) => "new".into(),
        Some((change, before)) => format!("{:+.1}%", 100.0 * change / before),
    };
    [before, after, change, share]
}

fn write_cgroups(out: &mut dyn Write, diff: &Diff, top: usize) -> io::Result<()> {
    // Samples only estimate what a counter has counted.
    let has_counts = diff.columns.iter().any(|column| column.kind == Kind::Count);
    let mut lines = Vec::new();
    for cgroup in diff.cgroups.iter().take(top) {
        let path = shorten(cgroup.path(), 72);
        let mut path = match cgroup.paths.both() {
            [None, _] => format!("{path} (only after)"),
            [_, None] => format!("{path} (only before)"),
            [Some(before), after] if Some(before) != after => {
                format!("{path} (was {})", shorten(before, 40))
            }
            _ => path,
        };
        for (index, (column, figure)) in diff.columns.iter().zip(&cgroup.figures).enumerate() {
            let is_idle = figure.both().iter().flatten().all(|value| *value == 0.0);
            if index == 0 || !(is_idle || has_counts && column.kind == Kind::Samples) {
                let start = [std::mem::take(&mut path), column.name.into()].into_iter();
                lines.push(
                    start.chain(cells(column, *figure)).chain([unit(column).into()]).collect(),
                );
            }
        }
    }
    let titles = ["<cgroup", "<event", "before", "after", "change", "", "<"];
    table::write(out, &titles.map(String::from), lines)?;
    table::more(out, diff.cgroups.len(), top)
}

fn write_functions(out: &mut dyn Write, diff: &Diff, top: usize) -> io::Result<()> {
    for rows in diff.functions.chunk_by(|a, b| a.column == b.column) {
        let column = &diff.columns[rows[0].column];
        let (event, unit) = (printable(column.name), unit(column));
        writeln!(out, "\n{HEADING}Most changed functions by {event}{HEADING:#}, {unit}")?;
        let lines = rows.iter().take(top).map(|row| {
            let names = [
                if row.is_noise() { "~" } else { "" }.into(),
                shorten(file_name(row.object), 32),
                shorten(row.symbol.unwrap_or("[unnamed]"), 120),
            ];
            cells(column, row.rates).into_iter().chain(names).collect()
        });
        let titles = ["before", "after", "change", "", "", "<object", "<function"];
        table::write(out, &titles.map(String::from), lines)?;
        table::more(out, rows.len(), top)?;
        if rows.iter().take(top).any(|row| row.is_noise()) {
            writeln!(out, "  {DIM}~ too few samples to tell the change from chance{DIM:#}")?;
        }
    }
    Ok(())
}

pub fn write(out: &mut dyn Write, diff: &Diff, top: usize) -> io::Result<()> {
    let [before, after] = diff.snapshots.both().map(|snapshot| table::time(snapshot.duration_ns));
    writeln!(
        out,
        "{HEADING}Most changed cgroups{HEADING:#}, over {before} before and {after} after"
    )?;
    write_cgroups(out, diff, top)?;
    write_functions(out, diff, top)?;
    if !diff.notes.is_empty() {
        writeln!(out, "\n{HEADING}Notes{HEADING:#}")?;
    }
    diff.notes.iter().try_for_each(|note| writeln!(out, "  {}", printable(note)))
}
