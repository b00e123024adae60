//! Annotated assembly as text.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use super::table::{self, count, file_name, shorten};
use super::{DIM, HEADING};
use crate::analysis::annotate::{Histogram, PercentType, Row};
use crate::analysis::branches::Figures;
use crate::analysis::percent;
use crate::names::printable;
use crate::snapshot::Snapshot;

const BRANCH: Style = AnsiColor::Magenta.on_default();
/// Instructions shown on each side of the hottest one.
const AROUND_HOT_SPOT: usize = 10;

pub fn write(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    all: &[Histogram],
    kind: PercentType,
    top: usize,
) -> io::Result<()> {
    for (index, histogram) in all.iter().take(top).enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        write_rows(out, snapshot, "", histogram, &histogram.rows(snapshot), kind)?;
    }
    table::more(out, all.len(), top)
}

pub fn write_hot_spot(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    histogram: &Histogram,
) -> io::Result<()> {
    let rows = histogram.rows(snapshot);
    let hottest = (0..rows.len()).max_by_key(|index| rows[*index].weight.period).unwrap_or(0);
    let near =
        hottest.saturating_sub(AROUND_HOT_SPOT)..rows.len().min(hottest + AROUND_HOT_SPOT + 1);
    write_rows(out, snapshot, "Hot spot in ", histogram, &rows[near], PercentType::default())
}

/// perf's thresholds.
fn heat(percent: f64) -> Style {
    match percent {
        5.0.. => AnsiColor::Red.on_default(),
        0.5.. => AnsiColor::Green.on_default(),
        _ => Style::new(),
    }
}

fn write_rows(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    title: &str,
    histogram: &Histogram,
    rows: &[Row],
    kind: PercentType,
) -> io::Result<()> {
    let function = &snapshot.functions[histogram.function as usize];
    let object = &snapshot.objects[function.object as usize];
    writeln!(
        out,
        "{HEADING}{title}{}{HEADING:#}  {}",
        printable(&function.name),
        printable(&object.path)
    )?;
    writeln!(
        out,
        "  {DIM}{} samples, {:.2}% of {}; percentages are {} {}{DIM:#}",
        count(histogram.weight.hits),
        histogram.percent(histogram.weight, PercentType { global: true, ..kind }),
        printable(&snapshot.events[histogram.event as usize]),
        if kind.global { "global" } else { "local" },
        if kind.hits { "hits" } else { "period" },
    )?;
    if !function.why_no_code.is_empty() {
        writeln!(out, "  {DIM}no code: {}{DIM:#}", printable(&function.why_no_code))?;
    }
    let mut shown = None;
    for row in rows {
        // Line 0 is the compiler's way to say that the code belongs to no one line.
        let position =
            row.position.filter(|position| snapshot.positions[*position as usize].line != 0);
        if let Some(position) = position.filter(|position| shown != Some(*position)) {
            shown = Some(position);
            writeln!(out, "{:19}{}", "", source_line(snapshot, position))?;
        }
        let percent = histogram.percent(row.weight, kind);
        let share = if row.weight.hits == 0 { String::new() } else { format!("{percent:.2}") };
        let (style, arrow) = (heat(percent), if row.is_jump_target { '>' } else { ' ' });
        let text = printable(row.text.as_deref().unwrap_or_default());
        let line = format!("{share:>8} {:>#7x} {arrow}   {text}", row.offset);
        match branch_note(row) {
            Some(note) => writeln!(out, "{style}{line:56}{style:#} {BRANCH}{note}{BRANCH:#}")?,
            None => writeln!(out, "{style}{}{style:#}", line.trim_end())?,
        }
    }
    Ok(())
}

fn branch_note(row: &Row) -> Option<String> {
    let Figures { executed, outcomes, cycles, .. } = row.branch?;
    let taken = match executed {
        Some(hits) if outcomes.probed > 0 => {
            format!("taken {:.2}% of {} probed", percent(outcomes.taken, hits), count(hits))
        }
        Some(runs) => format!("taken {:.2}% of {}", percent(outcomes.taken, runs), count(runs)),
        None => format!("taken {} times", count(outcomes.taken)),
    };
    let predicted = outcomes
        .known_mispredicted()
        .map(|_| format!("predicted {:.2}%", percent(outcomes.predicted, outcomes.taken)));
    let timing = [
        cycles.map(|cycles| format!("{cycles:.1} cycles")),
        row.ipc.map(|ipc| format!("IPC {ipc:.2}")),
    ];
    Some(
        [Some(taken), predicted].into_iter().chain(timing).flatten().collect::<Vec<_>>().join(", "),
    )
}

fn source_line(snapshot: &Snapshot, position: u32) -> String {
    const SOURCE: Style = AnsiColor::Blue.on_default();
    let position = &snapshot.positions[position as usize];
    let source = &snapshot.sources[position.source as usize];
    let mut line = format!("{SOURCE}{}:{}", printable(file_name(&source.path)), position.line);
    if let Some(text) = source.lines.get(&position.line) {
        line += &format!("  {}", printable(&text.trim_start().replace('\t', " ")));
    }
    line += &format!("{SOURCE:#}");
    if let Some((_, call)) = snapshot.inlining(position).last() {
        let (name, file) = (
            shorten(&position.inlined, 60),
            file_name(&snapshot.sources[call.source as usize].path),
        );
        line += &format!(
            "  {DIM}({}, inlined at {}:{}){DIM:#}",
            printable(&name),
            printable(file),
            call.line
        );
    }
    line
}
