//! A function's instructions and source lines, which are stored once, and a profile's figures for them.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde::Serialize;

use crate::analysis::annotate::{self, Histogram, Instruction, Outline, PercentType};
use crate::analysis::functions::Weight;
use crate::names::printable;
use crate::render::annotation::{self, SourceLine};
use crate::render::table::count;
use crate::snapshot::Snapshot;

#[derive(Serialize)]
struct Row {
    offset: String,
    text: String,
    /// The row that it jumps to.
    target: Option<usize>,
    is_target: bool,
    /// One of the code's `lines`.
    line: Option<u32>,
    heading: Option<SourceLine>,
}

#[derive(Serialize)]
struct Line {
    file: String,
    number: u32,
    text: String,
}

#[derive(Serialize)]
pub struct Code {
    name: String,
    object: String,
    why_no_code: String,
    rows: Vec<Row>,
    /// By file, in the order in which the instructions come to them, and then by number.
    lines: Vec<Line>,
}

/// What is kept of a [`Code`] once it has been written, to annotate it for each profile.
pub struct Layout {
    outline: Vec<Outline>,
    /// The `line` of each row.
    lines: Vec<Option<u32>>,
}

#[derive(Serialize)]
struct Figures {
    hits: String,
    /// In the order of [`PercentType::ALL`], or none without samples.
    shares: Vec<String>,
    branch: Option<String>,
}

#[derive(Serialize)]
pub struct Annotation {
    summaries: [String; 4],
    rows: BTreeMap<usize, Figures>,
    lines: BTreeMap<u32, Figures>,
}

impl Code {
    pub fn new(snapshot: &Snapshot, function: u32, sampled: BTreeSet<u64>) -> (Self, Layout) {
        let listing = annotate::listing(snapshot, function, sampled);
        let mut order = HashMap::default();
        let mut line_of = |instruction: &Instruction| {
            let position = &snapshot.positions[instruction.position? as usize];
            let files = order.len();
            let rank = *order.entry(position.source).or_insert(files);
            (position.line != 0).then_some((rank, position.source, position.line))
        };
        let keys: Vec<_> = listing.iter().map(&mut line_of).collect();
        let lines = Vec::from_iter(BTreeSet::from_iter(keys.iter().flatten().copied()));
        let mut shown = None;
        let row = |(instruction, key): (&Instruction, Option<_>)| Row {
            offset: format!("{:#x}", instruction.offset),
            text: printable(instruction.text.as_deref().unwrap_or_default()),
            target: instruction
                .target
                .and_then(|to| listing.binary_search_by_key(&to, |it| it.offset).ok()),
            is_target: instruction.is_jump_target,
            line: key.and_then(|key| Some(lines.binary_search(&key).ok()? as u32)),
            heading: SourceLine::unless_shown(snapshot, instruction, &mut shown),
        };
        let line = |&(_, source, number): &(usize, u32, u32)| {
            let source = &snapshot.sources[source as usize];
            let text = source.lines.get(&number).map_or("", String::as_str).replace('\t', "    ");
            Line { file: printable(&source.path), number, text: printable(&text) }
        };
        let function = &snapshot.functions[function as usize];
        let code = Self {
            name: printable(&function.name),
            object: printable(&snapshot.objects[function.object as usize].path),
            why_no_code: printable(&function.why_no_code),
            rows: listing.iter().zip(keys).map(row).collect(),
            lines: lines.iter().map(line).collect(),
        };
        let lines = code.rows.iter().map(|row| row.line).collect();
        (code, Layout { outline: annotate::outline(&listing), lines })
    }
}

impl Layout {
    pub fn annotate(&self, snapshot: &Snapshot, histogram: &Histogram) -> Annotation {
        let figures = |weight: Weight, branch| {
            let kinds = PercentType::ALL.into_iter().filter(|_| weight.hits > 0);
            let shares = kinds.map(|kind| format!("{:.2}", histogram.percent(weight, kind)));
            Figures { hits: count(weight.hits), shares: shares.collect(), branch }
        };
        let (mut rows, mut lines) = (BTreeMap::new(), BTreeMap::<u32, Weight>::new());
        for (index, mark) in histogram.marks(snapshot, &self.outline) {
            rows.insert(index, figures(mark.weight, annotation::branch_note(&mark)));
            if let Some(line) = self.lines[index] {
                *lines.entry(line).or_default() += mark.weight;
            }
        }
        Annotation {
            summaries: PercentType::ALL.map(|kind| annotation::summary(snapshot, histogram, kind)),
            rows,
            lines: lines.into_iter().map(|(line, weight)| (line, figures(weight, None))).collect(),
        }
    }
}
