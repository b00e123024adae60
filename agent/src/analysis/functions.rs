//! Samples summed by function.

use std::cmp::Reverse;
use std::ops::AddAssign;

use foldhash::HashMap;

use crate::snapshot::{Sample, Snapshot, Stack};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, serde::Serialize)]
pub struct Weight {
    pub hits: u64,
    pub period: u64,
}

/// One of the two numbers of a weight.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Measure {
    /// The events that its samples stand for, as in a report's shares
    Period,
    /// The number of its samples
    Hits,
}

impl Measure {
    pub fn of(self, weight: Weight) -> u64 {
        match self {
            Self::Period => weight.period,
            Self::Hits => weight.hits,
        }
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.hits += other.hits;
        // A perf.data can claim any period.
        self.period = self.period.saturating_add(other.period);
    }
}

impl From<&Sample> for Weight {
    fn from(sample: &Sample) -> Self {
        Self { hits: sample.hits, period: sample.period }
    }
}

impl From<&Stack> for Weight {
    fn from(stack: &Stack) -> Self {
        Self { hits: stack.hits, period: stack.period }
    }
}

impl AddAssign<&Sample> for Weight {
    fn add_assign(&mut self, sample: &Sample) {
        *self += Self::from(sample);
    }
}

impl AddAssign<&Stack> for Weight {
    fn add_assign(&mut self, stack: &Stack) {
        *self += Self::from(stack);
    }
}

/// All the samples of each event, named or not.
pub fn totals(snapshot: &Snapshot) -> Vec<Weight> {
    let mut totals = vec![Weight::default(); snapshot.events.len()];
    snapshot.samples.iter().for_each(|sample| totals[sample.event as usize] += sample);
    totals
}

/// One sample for each event, cgroup and function, or object where there is no function. They are
/// in the order of the events, and then hottest first.
pub fn by_cgroup(snapshot: &Snapshot) -> Vec<Sample> {
    let mut sums: HashMap<Sample, Weight> = HashMap::default();
    for sample in &snapshot.samples {
        *sums.entry(Sample { offset: 0, hits: 0, period: 0, ..*sample }).or_default() += sample;
    }
    let mut rows: Vec<_> = sums
        .into_iter()
        .map(|(row, Weight { hits, period })| Sample { hits, period, ..row })
        .collect();
    rows.sort_unstable_by_key(|row| (row.event, Reverse(row.period), *row));
    rows
}
