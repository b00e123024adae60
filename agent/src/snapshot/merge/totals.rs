//! The grand totals of a merge. While they fit in 64 bits, so does every part of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::snapshot::{Outcomes, Snapshot};

/// By the kind of number, and by the name of the counter or loss if it has one.
#[derive(Clone, Default)]
pub struct Totals(BTreeMap<(&'static str, String), u64>);

impl Totals {
    fn add(
        &mut self,
        kind: &'static str,
        name: &str,
        numbers: impl IntoIterator<Item = u64>,
    ) -> Result<()> {
        let total = self.0.entry((kind, name.into())).or_default();
        let sum = numbers.into_iter().try_fold(*total, u64::checked_add);
        *total = sum.with_context(|| format!("the {kind}{name} add up to more than 64 bits"))?;
        Ok(())
    }

    pub fn with(&self, snapshot: &Snapshot) -> Result<Self> {
        let Snapshot { samples, stacks, cgroups, .. } = snapshot;
        let mut totals = self.clone();
        totals.add("durations", "", [snapshot.duration_ns])?;
        totals.add("samples", "", samples.iter().map(|sample| sample.hits))?;
        totals.add("periods of the samples", "", samples.iter().map(|sample| sample.period))?;
        totals.add("stacks", "", stacks.iter().map(|stack| stack.hits))?;
        totals.add("periods of the stacks", "", stacks.iter().map(|stack| stack.period))?;
        totals.add("breakdowns", "", snapshot.tallies.iter().map(|tally| tally.count))?;
        for (index, counter) in snapshot.counters.iter().enumerate() {
            let counts = cgroups.iter().map(|cgroup| cgroup.counts[index]);
            totals.add("counts of ", &counter.name, counts.clone().map(|count| count.value))?;
            totals.add("times of ", &counter.name, counts.map(|count| count.enabled_ns))?;
        }
        for (kind, number) in &snapshot.lost {
            totals.add("losses of ", kind, [*number])?;
        }
        let largest = |Outcomes { taken, predicted, mispredicted, cycles, timed, probed }| {
            [predicted, mispredicted, cycles, timed, probed].into_iter().fold(taken, u64::max)
        };
        for (kind, flows) in [("branches", &snapshot.edges), ("runs", &snapshot.runs)] {
            totals.add(kind, "", flows.iter().map(|flow| largest(flow.outcomes)))?;
        }
        Ok(totals)
    }
}
