//! The JSON of `annotate`.

use std::io::{self, Write};

use serde::Serialize;

use super::{Each, Pairs, write_line};
use crate::analysis::annotate::{self, Histogram, Mark, PercentType};
use crate::snapshot::{Position, Snapshot};

#[derive(Serialize)]
struct Percent {
    local_hits: f64,
    global_hits: f64,
    local_period: f64,
    global_period: f64,
}

#[derive(Serialize)]
struct Inlined<'a> {
    function: &'a str,
    call_file: Option<&'a str>,
    call_line: Option<u32>,
}

#[derive(Serialize)]
struct Instruction<'a> {
    offset: u64,
    text: Option<String>,
    file: Option<&'a str>,
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<&'a String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    inlined: Vec<Inlined<'a>>,
    hits: u64,
    period: u64,
    percent: Percent,
    #[serde(skip_serializing_if = "Option::is_none")]
    branch: Option<BranchFigures>,
}

#[derive(Serialize)]
struct BranchFigures {
    executed: Option<u64>,
    taken: u64,
    mispredicted: Option<u64>,
    cycles: Option<f64>,
    ipc: Option<f64>,
    probed: bool,
}

fn instruction<'a>(
    snapshot: &'a Snapshot,
    histogram: &Histogram,
    (row, mark): (annotate::Instruction, Mark),
) -> Instruction<'a> {
    let position = row.position.map(|position| &snapshot.positions[position as usize]);
    let source = |position: &Position| &snapshot.sources[position.source as usize];
    let file = |position| Some(source(position).path.as_str()).filter(|path| !path.is_empty());
    let line = |position: &Position| Some(position.line).filter(|line| *line != 0);
    let inlining = position.into_iter().flat_map(|position| snapshot.inlining(position));
    let percent = |global, hits| histogram.percent(mark.weight, PercentType { global, hits });
    Instruction {
        offset: row.offset,
        file: position.and_then(file),
        line: position.and_then(line),
        source: position.and_then(|position| source(position).lines.get(&position.line)),
        inlined: inlining
            .map(|(function, call)| Inlined {
                function,
                call_file: file(call),
                call_line: line(call),
            })
            .collect(),
        hits: mark.weight.hits,
        period: mark.weight.period,
        percent: Percent {
            local_hits: percent(false, true),
            global_hits: percent(true, true),
            local_period: percent(false, false),
            global_period: percent(true, false),
        },
        branch: mark.branch.map(|branch| BranchFigures {
            executed: branch.executed,
            taken: branch.outcomes.taken,
            mispredicted: branch.outcomes.known_mispredicted(),
            cycles: branch.cycles,
            ipc: mark.ipc,
            probed: branch.outcomes.probed > 0,
        }),
        text: row.text,
    }
}

#[derive(Serialize)]
struct Symbol<'a> {
    symbol: &'a str,
    object: &'a str,
    event: &'a str,
    hits: u64,
    period: u64,
    #[serde(skip_serializing_if = "str::is_empty")]
    no_code: &'a str,
    instructions: Vec<Instruction<'a>>,
}

pub fn annotations(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    histograms: &[Histogram],
) -> io::Result<()> {
    let symbols = histograms.iter().map(|histogram| {
        let function = &snapshot.functions[histogram.function as usize];
        Symbol {
            symbol: &function.name,
            object: &snapshot.objects[function.object as usize].path,
            event: &snapshot.events[histogram.event as usize],
            hits: histogram.weight.hits,
            period: histogram.weight.period,
            no_code: &function.why_no_code,
            instructions: histogram
                .rows(snapshot)
                .into_iter()
                .map(|row| instruction(snapshot, histogram, row))
                .collect(),
        }
    });
    write_line(out, &Pairs(vec![("symbols", Each(symbols))]))
}
