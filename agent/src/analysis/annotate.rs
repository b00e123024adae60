//! perf's annotate math: each instruction's share of its function and of its event.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::str::FromStr;

use anyhow::{Result, ensure};

use super::branches::{Figures, Index};
use super::disassemble::{decode, texts};
use super::functions::{self, Weight};
use super::percent;
use crate::names;
use crate::snapshot::{BranchKind, Function, Place, Snapshot};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct PercentType {
    pub global: bool,
    pub hits: bool,
}

impl FromStr for PercentType {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_lowercase();
        let mut words: Vec<_> = text.split(['-', '_', ' ']).collect();
        words.sort_unstable_by_key(|word| matches!(*word, "hits" | "period"));
        match words[..] {
            [scope @ ("local" | "global"), weight @ ("hits" | "period")] => {
                Ok(Self { global: scope == "global", hits: weight == "hits" })
            }
            _ => Err("expected local-period, global-period, local-hits or global-hits"),
        }
    }
}

/// The samples of one event in one function.
pub struct Histogram {
    pub event: u32,
    pub function: u32,
    pub weight: Weight,
    /// Of the whole event, unnamed samples included.
    pub all: Weight,
    by_offset: BTreeMap<u64, Weight>,
    branches: Rc<Index>,
}

pub struct Row {
    pub offset: u64,
    /// `None` where the snapshot has no code.
    pub text: Option<String>,
    pub is_jump_target: bool,
    pub position: Option<u32>,
    pub weight: Weight,
    pub branch: Option<Figures>,
    /// Of the block that the branch ends.
    pub ipc: Option<f64>,
}

/// In the order of the events, and then hottest first.
pub fn histograms(snapshot: &Snapshot) -> Vec<Histogram> {
    let totals = functions::totals(snapshot);
    let (mut histograms, branches) = (HashMap::new(), Rc::new(Index::new(snapshot)));
    let empty = |&(event, function): &(u32, u32)| {
        let (all, branches) = (totals[event as usize], branches.clone());
        Histogram {
            event,
            function,
            weight: Weight::default(),
            all,
            by_offset: BTreeMap::new(),
            branches,
        }
    };
    for sample in &snapshot.samples {
        let Some(function) = sample.function else { continue };
        let histogram = histograms.entry((sample.event, function)).or_insert_with_key(empty);
        histogram.weight += sample;
        *histogram.by_offset.entry(sample.offset).or_default() += sample;
    }
    // A function can have branches and no sample.
    for key in
        snapshot.edges.iter().filter_map(|edge| Some((edge.span.event, edge.span.from.function?)))
    {
        histograms.entry(key).or_insert_with_key(empty);
    }
    let mut histograms: Vec<_> = histograms.into_values().collect();
    histograms.sort_unstable_by_key(|it| (it.event, Reverse(it.weight.period), it.function));
    histograms
}

/// Keeps the functions with this name. Failing that, the name may leave out the path or the
/// parameters, and failing that, have its letters in the other case.
pub fn keep_symbol(
    snapshot: &Snapshot,
    histograms: &mut Vec<Histogram>,
    symbol: &str,
) -> Result<()> {
    let symbol = symbol.trim();
    let name =
        |histogram: &Histogram| snapshot.functions[histogram.function as usize].name.as_str();
    let is_short_for = |name: &str| {
        name.match_indices(symbol).any(|(at, _)| {
            let (before, after) = (&name[..at], &name[at + symbol.len()..]);
            (before.is_empty() || before.ends_with("::"))
                && before.matches(['<', '(']).count() == before.matches(['>', ')']).count()
                && (after.is_empty() || after.starts_with(['(', '<']) || after.starts_with("::<"))
        })
    };
    let rules: [&dyn Fn(&str) -> bool; 3] =
        [&|name| name == symbol, &is_short_for, &|name| name.eq_ignore_ascii_case(symbol)];
    let rule = rules.into_iter().find(|rule| histograms.iter().map(name).any(rule));
    ensure!(
        rule.is_some(),
        "no sampled function is named '{symbol}'{}",
        names::suggestion(symbol, histograms.iter().map(name))
    );
    histograms.retain(|histogram| rule.is_some_and(|rule| rule(name(histogram))));
    Ok(())
}

impl Histogram {
    pub fn percent(&self, part: Weight, kind: PercentType) -> f64 {
        let whole = if kind.global { self.all } else { self.weight };
        if kind.hits { percent(part.hits, whole.hits) } else { percent(part.period, whole.period) }
    }

    /// Every instruction of the function, or every sampled offset if there is no code.
    pub fn rows(&self, snapshot: &Snapshot) -> Vec<Row> {
        let function = &snapshot.functions[self.function as usize];
        let mut rows = instructions(snapshot, self, function);
        if rows.is_empty() {
            rows.extend(self.by_offset.keys().map(|&offset| row(function, offset, None)));
        }
        for (&offset, weight) in &self.by_offset {
            // An instruction owns the offsets up to the next one.
            let owner = rows.partition_point(|row| row.offset <= offset).saturating_sub(1);
            rows[owner].weight.hits += weight.hits;
            rows[owner].weight.period += weight.period;
        }
        rows
    }
}

fn row(function: &Function, offset: u64, text: Option<String>) -> Row {
    let line = function.lines.partition_point(|line| line.offset <= offset).checked_sub(1);
    let position = line.and_then(|line| function.lines[line].position);
    Row {
        offset,
        text,
        is_jump_target: false,
        position,
        weight: Weight::default(),
        branch: None,
        ipc: None,
    }
}

fn instructions(snapshot: &Snapshot, histogram: &Histogram, function: &Function) -> Vec<Row> {
    let architecture = snapshot.objects[function.object as usize].architecture();
    let decoded = decode(architecture, function.address, &function.code);
    let distance = |address: u64| address.wrapping_sub(function.address);
    let name = |address| function.references.get(&(distance(address) as i64));
    let targets: HashSet<_> =
        decoded.iter().filter_map(|instruction| instruction.target).map(distance).collect();
    let texts = texts(architecture, function.address, &function.code);
    let rows = decoded.iter().zip(texts).enumerate().map(|(index, (instruction, mut text))| {
        if let Some(target) = instruction.target.filter(|_| !text.starts_with(".inst")) {
            text.truncate(text.rfind(' ').map_or(0, |space| space + 1));
            text += &match name(target) {
                _ if distance(target) < function.size => format!("{:#x}", distance(target)),
                Some(name) => name.clone(),
                None => format!("@{target:#x}"),
            };
        } else if let Some(name) = instruction.memory.and_then(name) {
            text = format!("{text}  # {name}");
        }
        let branch = instruction.kind.and_then(|kind| {
            let place = Place {
                object: function.object,
                function: Some(histogram.function),
                offset: instruction.offset,
            };
            histogram.branches.figures(
                histogram.event,
                place,
                function.address.wrapping_add(place.offset),
                kind == BranchKind::Cond,
            )
        });
        let ipc = branch.and_then(|branch| branch.block).map(|(start, cycles)| {
            (index + 1).saturating_sub(decoded.partition_point(|earlier| earlier.offset < start))
                as f64
                / cycles
        });
        Row {
            branch,
            ipc,
            is_jump_target: targets.contains(&instruction.offset),
            ..row(function, instruction.offset, Some(text))
        }
    });
    rows.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::{Architecture, Object, Sample};

    fn snapshot() -> Snapshot {
        let function = |name: &str| Function {
            name: name.into(),
            address: 0x1000,
            size: 11,
            // dec %rdi; jne back; call 0x1100; ret
            code: vec![0x48, 0xff, 0xcf, 0x75, 0xfb, 0xe8, 0xf6, 0, 0, 0, 0xc3],
            references: [(0x100, "puts@plt".into())].into(),
            ..Function::default()
        };
        let sample = |(function, offset, hits, period)| Sample {
            function,
            offset,
            hits,
            period,
            ..Sample::default()
        };
        let samples =
            [(Some(0), 3, 1000, 656_092_000), (Some(0), 4, 60, 52), (Some(0), 0, 772, 478_559_456)];
        let others = [(Some(1), 0, 1000, 1_000_000_000), (None, 0, 908, 185_379_789)];
        Snapshot {
            events: vec!["cycles".into()],
            objects: vec![Object {
                architecture: Architecture::X86_64.into(),
                ..Object::default()
            }],
            functions: vec![function("shop::Cart::total(int)"), function("sum<shop::total>(int)")],
            samples: samples.into_iter().chain(others).map(sample).collect(),
            ..Snapshot::default()
        }
    }

    /// The sums are those of `compute_flag+0x10` in a recording of AutoFDO's, and the shares perf's.
    #[test]
    fn the_four_percentages_are_perfs() {
        let snapshot = snapshot();
        let mut histograms = histograms(&snapshot);
        keep_symbol(&snapshot, &mut histograms, "total").unwrap();
        let [histogram] = &histograms[..] else { panic!("one function is called total") };
        let jump = histogram.rows(&snapshot)[1].weight;
        let shares = ["local-hits", "hits-global", "Local_Period", "period-global"]
            .map(|kind| format!("{:.4}", histogram.percent(jump, kind.parse().unwrap())));
        assert_eq!(shares, ["57.8603", "28.3422", "57.8232", "28.2794"]);
    }

    #[test]
    fn targets_are_offsets_or_names() {
        let snapshot = snapshot();
        let rows = histograms(&snapshot)[0].rows(&snapshot);
        let texts: Vec<_> =
            rows.iter().map(|row| (row.text.as_deref().unwrap(), row.is_jump_target)).collect();
        assert_eq!(
            texts,
            [("dec %rdi", true), ("jne 0x0", false), ("call puts@plt", false), ("ret", false)]
        );
    }
}
