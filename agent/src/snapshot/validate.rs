//! What the rest of the agent may assume of a snapshot, whoever wrote the file.

use agent_common::probe::BUCKETS;
use anyhow::{Result, ensure};

use super::{Flow, Place, Snapshot};

fn has<T>(list: &[T], index: u32) -> bool {
    (index as usize) < list.len()
}

fn sums_fit(mut weights: impl Iterator<Item = (u64, u64)>) -> bool {
    let add =
        |sums: (u64, u64), (hits, period)| sums.0.checked_add(hits).zip(sums.1.checked_add(period));
    weights.try_fold((0, 0), add).is_some()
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
        for site in &self.sites {
            let known = site.position.is_none_or(|position| has(&self.positions, position));
            ensure!(
                known && self.has_place(site.place),
                "a site refers to something that is missing"
            );
        }
        for (frame, index) in self.frames.iter().zip(0..) {
            ensure!(has(&self.sites, frame.site), "a frame refers to no site");
            ensure!(frame.caller.is_none_or(|caller| caller < index), "a frame is its own caller");
        }
        let has_owner = |event, cgroup| has(&self.events, event) && has(&self.cgroups, cgroup);
        for stack in &self.stacks {
            let known = has_owner(stack.event, stack.cgroup) && has(&self.frames, stack.frame);
            ensure!(known, "a stack refers to something that is missing");
        }
        for sample in &self.samples {
            let known = has_owner(sample.event, sample.cgroup) && self.has_place(sample.place());
            ensure!(known, "a sample refers to something that is missing");
        }
        let fits = sums_fit(self.samples.iter().map(|sample| (sample.hits, sample.period)))
            && sums_fit(self.stacks.iter().map(|stack| (stack.hits, stack.period)));
        ensure!(fits, "its samples add up to more than 64 bits");
        Ok(())
    }
}
