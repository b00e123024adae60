//! What the rest of the agent may assume of a snapshot, whoever wrote the file.

use agent_common::probe::BUCKETS;
use anyhow::{Result, ensure};

use super::{Flow, Place, Snapshot};

fn has<T>(list: &[T], index: u32) -> bool {
    (index as usize) < list.len()
}

impl Snapshot {
    fn has_place(&self, place: Place) -> bool {
        has(&self.objects, place.object)
            && place.function.is_none_or(|function| has(&self.functions, function))
    }

    /// Every index is in range, chains of callers end, and sums of samples fit in 64 bits.
    pub fn validate(&self) -> Result<()> {
        for ratio in &self.ratios {
            let known =
                has(&self.counters, ratio.numerator) && has(&self.counters, ratio.denominator);
            ensure!(known, "a ratio refers to no counter");
        }
        for cgroup in &self.cgroups {
            ensure!(cgroup.path.starts_with('/'), "a cgroup's path is not absolute");
            ensure!(cgroup.counts.len() == self.counters.len(), "a cgroup lacks counts");
        }
        for function in &self.functions {
            ensure!(has(&self.objects, function.object), "a function refers to no object");
            let mut positions = function.lines.iter().filter_map(|line| line.position);
            ensure!(
                positions.all(|position| has(&self.positions, position)),
                "a line refers to no position"
            );
        }
        for (position, index) in self.positions.iter().zip(0..) {
            ensure!(has(&self.sources, position.source), "a position refers to no source");
            ensure!(
                position.caller.is_none_or(|caller| caller < index),
                "a position is its own caller"
            );
        }
        for tally in &self.tallies {
            let counter = self
                .counters
                .get(tally.counter as usize)
                .filter(|_| has(&self.cgroups, tally.cgroup));
            let fits = counter.is_some_and(|counter| counter.by.len() == tally.values.len());
            ensure!(
                fits && tally.bucket.is_none_or(|bucket| bucket < BUCKETS),
                "a breakdown does not fit its counter"
            );
        }
        let events = self.tallies.iter().try_fold(0_u64, |sum, tally| sum.checked_add(tally.count));
        ensure!(events.is_some(), "its breakdowns add up to more than 64 bits");
        for Flow { span, .. } in self.edges.iter().chain(&self.runs) {
            let known = has(&self.events, span.event) && has(&self.cgroups, span.cgroup);
            ensure!(
                known && self.has_place(span.from) && self.has_place(span.to),
                "a branch refers to something that is missing"
            );
        }
        let mut sums = Some((0_u64, 0_u64));
        for sample in &self.samples {
            let known = has(&self.events, sample.event)
                && has(&self.cgroups, sample.cgroup)
                && self.has_place(sample.place());
            ensure!(known, "a sample refers to something that is missing");
            sums = sums.and_then(|sums| {
                sums.0.checked_add(sample.hits).zip(sums.1.checked_add(sample.period))
            });
        }
        ensure!(sums.is_some(), "its samples add up to more than 64 bits");
        Ok(())
    }
}
