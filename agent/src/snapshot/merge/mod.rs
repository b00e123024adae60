//! Joins snapshots, across time and across hosts.
//!
//! Only what a sample, a stack or a branch refers to is copied, so the merge of one narrowed
//! snapshot has none of the code, names and sources of the cgroups that were left out.

mod code;
mod heading;
#[cfg(test)]
mod tests;
mod totals;

use anyhow::{Result, ensure};

use self::code::Copier;
use self::heading::Heading;
use self::totals::Totals;
use super::builder::Builder;
use super::limits::MOST_MEMORY;
use super::{Count, Flow, Sample, Snapshot, Span, Stack, Tally};

/// Its memory grows with what is distinct in the snapshots, and not with their number.
#[derive(Default)]
pub struct Merger {
    builder: Builder,
    heading: Heading,
    totals: Totals,
    /// By cgroup, what a counter has that no snapshot so far had.
    uncounted: Vec<Count>,
}

/// The count of an event that a snapshot lacks: blind for as long as the cgroup ran.
fn uncounted(counts: &[Count], duration_ns: u64) -> Count {
    let ran_ns = counts.iter().map(|count| count.enabled_ns).max();
    Count::interval(0, ran_ns.unwrap_or(duration_ns.max(1)), 0)
}

impl Merger {
    /// A snapshot that is refused leaves the merger as it was.
    pub fn add(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.check_size(snapshot)?;
        self.totals = self.totals.with(snapshot)?;
        let (counters, events) = self.heading.add(&mut self.builder.snapshot, snapshot);
        let cgroups = self.add_cgroups(snapshot, &counters);
        for tally in &snapshot.tallies {
            let counter = counters[tally.counter as usize];
            if self.heading.has_one_breakdown(counter) {
                let path = &snapshot.cgroups[tally.cgroup as usize].path;
                self.builder.add_tally(path, Tally { counter, ..tally.clone() });
            }
        }

        let mut copier = Copier::new(snapshot, &mut self.builder);
        let owner = |event: u32, cgroup: u32| (events[event as usize], cgroups[cgroup as usize]);
        for sample in &snapshot.samples {
            let (event, cgroup) = owner(sample.event, sample.cgroup);
            let place = copier.place(sample.place());
            copier.to.add_sample(place, Sample { event, cgroup, ..*sample });
        }
        for stack in &snapshot.stacks {
            let (event, cgroup) = owner(stack.event, stack.cgroup);
            let frame = copier.frame(stack.frame);
            copier.to.add_stack(Stack { event, cgroup, frame, ..*stack });
        }
        let mut add_flows = |flows: &[Flow], add: fn(&mut Builder, _, _)| {
            for &Flow { span, outcomes } in flows {
                let (event, cgroup) = owner(span.event, span.cgroup);
                let (from, to) = (copier.place(span.from), copier.place(span.to));
                add(copier.to, Span { event, cgroup, from, to, ..span }, outcomes);
            }
        };
        add_flows(&snapshot.edges, Builder::add_edge);
        add_flows(&snapshot.runs, Builder::add_run);
        Ok(())
    }

    /// Every cgroup gets a count for every counter, which can be far more than any input has.
    fn check_size(&self, snapshot: &Snapshot) -> Result<()> {
        let all = &self.builder.snapshot;
        let cgroups = snapshot.cgroups.iter().filter(|it| !self.builder.has_cgroup(&it.path));
        let cgroups = all.cgroups.len() + cgroups.count();
        let counters = all.counters.len() + self.heading.new_counters(snapshot);
        ensure!(
            cgroups * counters * size_of::<Count>() <= MOST_MEMORY,
            "{cgroups} cgroups with {counters} counters each need more than the limit of {} GiB",
            MOST_MEMORY >> 30
        );
        Ok(())
    }

    /// Returns the new index of each cgroup. `counters` has that of each counter.
    fn add_cgroups(&mut self, snapshot: &Snapshot, counters: &[u32]) -> Vec<u32> {
        let width = self.builder.snapshot.counters.len();
        let known = self.builder.snapshot.cgroups.iter_mut().zip(&self.uncounted);
        for (cgroup, uncounted) in known.take_while(|(cgroup, _)| cgroup.counts.len() < width) {
            cgroup.counts.resize(width, *uncounted);
        }
        let (mut indices, mut counts) = (Vec::new(), Vec::new());
        for cgroup in &snapshot.cgroups {
            let absent = uncounted(&cgroup.counts, snapshot.duration_ns);
            counts.splice(.., std::iter::repeat_n(absent, width));
            for (counter, count) in counters.iter().zip(&cgroup.counts) {
                counts[*counter as usize] = *count;
            }
            self.builder.add_counts(&cgroup.path, &counts);
            let index = self.builder.cgroup(&cgroup.path);
            self.uncounted.resize(self.builder.snapshot.cgroups.len(), Count::default());
            self.uncounted[index as usize] += absent;
            // The order is one in which a name that was learnt later wins, whichever comes first.
            let pod = &mut self.builder.snapshot.cgroups[index as usize].pod;
            if *pod < cgroup.pod {
                pod.clone_from(&cgroup.pod);
            }
            indices.push(index);
        }
        indices
    }

    pub fn finish(self) -> Snapshot {
        let mut snapshot = self.builder.finish();
        self.heading.finish(&mut snapshot);
        snapshot
    }
}
