//! Annotated assembly as text.

use std::fmt::Write as _;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use super::table::{self, count, file_name, shorten};
use super::{DIM, HEADING};
use crate::analysis::annotate::{Histogram, Instruction, Mark, PercentType};
use crate::analysis::branches::Figures;
use crate::analysis::percent;
use crate::names::printable;
use crate::snapshot::{Place, Position, Snapshot};

const SOURCE: Style = AnsiColor::Blue.on_default();
const BRANCH: Style = AnsiColor::Magenta.on_default();
/// Instructions shown on each side of the hottest one.
const AROUND_HOT_SPOT: usize = 10;
/// perf's thresholds for colours, in percent.
pub const HOT: f64 = 5.0;
pub const WARM: f64 = 0.5;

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
    let hottest = (0..rows.len()).max_by_key(|index| rows[*index].1.weight.period).unwrap_or(0);
    let near =
        hottest.saturating_sub(AROUND_HOT_SPOT)..rows.len().min(hottest + AROUND_HOT_SPOT + 1);
    write_rows(out, snapshot, "Hot spot in ", histogram, &rows[near], PercentType::default())
}

fn heat(percent: f64) -> Style {
    match percent {
        HOT.. => AnsiColor::Red.on_default(),
        WARM.. => AnsiColor::Green.on_default(),
        _ => Style::new(),
    }
}

fn write_rows(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    title: &str,
    histogram: &Histogram,
    rows: &[(Instruction, Mark)],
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
    writeln!(out, "  {DIM}{}; percentages are {kind}{DIM:#}", summary(snapshot, histogram, kind))?;
    if !function.why_no_code.is_empty() {
        writeln!(out, "  {DIM}no code: {}{DIM:#}", printable(&function.why_no_code))?;
    }
    let (mut shown, mut line) = (None, String::new());
    for (row, mark) in rows {
        if let Some(line) = SourceLine::unless_shown(snapshot, row, &mut shown) {
            let source = format!("{}  {}", line.place, line.text);
            write!(out, "{:19}{SOURCE}{}{SOURCE:#}", "", source.trim_end())?;
            line.inlining.iter().try_for_each(|note| write!(out, "  {DIM}({note}){DIM:#}"))?;
            writeln!(out)?;
        }
        let percent = histogram.percent(mark.weight, kind);
        let (style, arrow) = (heat(percent), if row.is_jump_target { '>' } else { ' ' });
        let text = printable(row.text.as_deref().unwrap_or_default());
        line.clear();
        let _ = match mark.weight.hits {
            0 => write!(line, "         {:>#7x} {arrow}   {text}", row.offset),
            _ => write!(line, "{percent:8.2} {:>#7x} {arrow}   {text}", row.offset),
        };
        match branch_note(mark) {
            Some(note) => writeln!(out, "{style}{line:56}{style:#} {BRANCH}{note}{BRANCH:#}")?,
            None => writeln!(out, "{style}{}{style:#}", line.trim_end())?,
        }
    }
    Ok(())
}

/// The function at a place, or why there is none.
pub fn name(snapshot: &Snapshot, Place { object, function, .. }: Place) -> String {
    printable(&match function {
        Some(function) => snapshot.functions[function as usize].name.clone(),
        None => format!("[unnamed: {}]", snapshot.objects[object as usize].why_unnamed),
    })
}

pub fn summary(snapshot: &Snapshot, histogram: &Histogram, kind: PercentType) -> String {
    format!(
        "{} samples, {:.2}% of {}",
        count(histogram.weight.hits),
        histogram.percent(histogram.weight, PercentType { global: true, ..kind }),
        printable(&snapshot.events[histogram.event as usize]),
    )
}

pub fn branch_note(mark: &Mark) -> Option<String> {
    let Figures { executed, outcomes, cycles, .. } = mark.branch?;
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
        mark.ipc.map(|ipc| format!("IPC {ipc:.2}")),
    ];
    Some(
        [Some(taken), predicted].into_iter().chain(timing).flatten().collect::<Vec<_>>().join(", "),
    )
}

/// The printable parts of the line that stands above the instructions that came from it.
#[derive(Serialize)]
pub struct SourceLine {
    /// The file's name and the line's number.
    pub place: String,
    pub text: String,
    pub inlining: Option<String>,
}

impl SourceLine {
    /// `shown` is the position of the line before, and becomes that of this one.
    pub fn unless_shown(
        snapshot: &Snapshot,
        instruction: &Instruction,
        shown: &mut Option<u32>,
    ) -> Option<Self> {
        let index = instruction.position.filter(|position| *shown != Some(*position))?;
        // Line 0 is the compiler's way to say that the code belongs to no one line.
        let position = Some(&snapshot.positions[index as usize]).filter(|it| it.line != 0)?;
        *shown = Some(index);
        let source = |position: &Position| &snapshot.sources[position.source as usize];
        let place = |position| {
            format!("{}:{}", printable(file_name(&source(position).path)), position.line)
        };
        let text = source(position).lines.get(&position.line).map_or("", |text| text.trim_start());
        let inlining = snapshot.inlining(position).last().map(|(_, call)| {
            format!("{}, inlined at {}", printable(&shorten(&position.inlined, 60)), place(call))
        });
        Some(Self { place: place(position), text: printable(&text.replace('\t', " ")), inlining })
    }
}
