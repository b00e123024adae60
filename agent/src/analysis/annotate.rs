//! perf's annotate math: each instruction's share of its function and of its event.

mod listing;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::rc::Rc;
use std::str::FromStr;

use anyhow::{Result, ensure};

pub use self::listing::{Instruction, Outline, listing, outline};
use super::branches::{Figures, Index};
use super::functions::Weight;
use super::percent;
use super::subtrees::Part;
use crate::names;
use crate::snapshot::{BranchKind, Place, Snapshot};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct PercentType {
    pub global: bool,
    pub hits: bool,
}

impl PercentType {
    /// The default comes first.
    pub const ALL: [Self; 4] = [
        Self { global: false, hits: false },
        Self { global: true, hits: false },
        Self { global: false, hits: true },
        Self { global: true, hits: true },
    ];
}

impl fmt::Display for PercentType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let scope = if self.global { "global" } else { "local" };
        write!(formatter, "{scope} {}", if self.hits { "hits" } else { "period" })
    }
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

/// What a histogram has for one instruction.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    pub weight: Weight,
    pub branch: Option<Figures>,
    /// Of the block that the branch ends.
    pub ipc: Option<f64>,
}

/// In the order of the events, and then hottest first.
pub fn histograms(snapshot: &Snapshot) -> Vec<Histogram> {
    histograms_in(snapshot, Part::whole(snapshot))
}

/// The same, with `part` taken as the whole.
pub fn histograms_in(snapshot: &Snapshot, part: Part) -> Vec<Histogram> {
    let mut totals = vec![Weight::default(); snapshot.events.len()];
    part.samples.iter().for_each(|sample| totals[sample.event as usize] += sample);
    let (mut histograms, branches) = (HashMap::new(), Rc::new(Index::new(snapshot, part)));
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
    for sample in part.samples {
        let Some(function) = sample.function else { continue };
        let histogram = histograms.entry((sample.event, function)).or_insert_with_key(empty);
        histogram.weight += sample;
        *histogram.by_offset.entry(sample.offset).or_default() += sample;
    }
    // A function can have branches and no sample.
    for key in
        part.edges.iter().filter_map(|edge| Some((edge.span.event, edge.span.from.function?)))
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

    pub fn offsets(&self) -> impl Iterator<Item = u64> {
        self.by_offset.keys().copied()
    }

    /// The instructions of the function's listing that have samples or branch figures, by index.
    pub fn marks(&self, snapshot: &Snapshot, listing: &[Outline]) -> BTreeMap<usize, Mark> {
        let mut marks = BTreeMap::<usize, Mark>::new();
        for (&offset, weight) in &self.by_offset {
            // An instruction owns the offsets up to the next one.
            let owner = listing.partition_point(|it| it.offset <= offset).saturating_sub(1);
            marks.entry(owner).or_default().weight += *weight;
        }
        let function = &snapshot.functions[self.function as usize];
        let candidates = if self.branches.is_empty() { &[] } else { listing };
        for (index, &Outline { offset, kind }) in candidates.iter().enumerate() {
            let place = Place { object: function.object, function: Some(self.function), offset };
            let address = function.address.wrapping_add(offset);
            let figures =
                |kind| self.branches.figures(self.event, place, address, kind == BranchKind::Cond);
            let Some(branch) = kind.and_then(figures) else { continue };
            let mark = marks.entry(index).or_default();
            mark.branch = Some(branch);
            mark.ipc = branch.block.map(|(start, cycles)| {
                let first = listing.partition_point(|earlier| earlier.offset < start);
                (index + 1).saturating_sub(first) as f64 / cycles
            });
        }
        marks
    }

    /// Every instruction of the function, or every sampled offset if there is no code.
    pub fn rows(&self, snapshot: &Snapshot) -> Vec<(Instruction, Mark)> {
        let listing = listing(snapshot, self.function, self.offsets());
        let mut marks = self.marks(snapshot, &outline(&listing));
        let mark = |(index, instruction)| (instruction, marks.remove(&index).unwrap_or_default());
        listing.into_iter().enumerate().map(mark).collect()
    }
}
