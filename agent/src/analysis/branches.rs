//! perf's branch math: how often each branch was taken and predicted, and what its block cost.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::subtrees::Part;
use crate::snapshot::{Flow, Outcomes, Place, Snapshot};

/// What is known of one branch instruction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// How often it ran, taken or not. Only probes and stacks of every branch can tell.
    pub executed: Option<u64>,
    /// From the same source as `executed`, so that the two can be divided.
    pub outcomes: Outcomes,
    /// The mean since the branch before.
    pub cycles: Option<f64>,
    /// The longest timed run that it ends in its function: the start's offset, and the mean cycles.
    pub block: Option<(u64, f64)>,
}

/// The addresses at which runs start, or end, in order, each with the sum of the runs up to it.
type Steps = Vec<(u64, u64)>;

#[derive(Default)]
pub struct Index {
    /// By event and by the place of the branch.
    edges: HashMap<(u32, Place), Outcomes>,
    run_ends: HashMap<(u32, Place), Outcomes>,
    blocks: HashMap<(u32, Place), (u64, Outcomes)>,
    /// By event and object.
    coverage: HashMap<(u32, u32), [Steps; 2]>,
}

impl Index {
    pub fn new(snapshot: &Snapshot, part: Part) -> Self {
        let mut index = Self::default();
        for Flow { span, outcomes } in part.edges {
            *index.edges.entry((span.event, span.from)).or_default() += *outcomes;
        }
        for Flow { span, outcomes } in part.runs {
            let Some((start, end)) = snapshot
                .address(span.from)
                .zip(snapshot.address(span.to))
                .filter(|(start, end)| start <= end)
            else {
                continue;
            };
            let [starts, ends] = index.coverage.entry((span.event, span.to.object)).or_default();
            starts.push((start, outcomes.taken));
            ends.push((end, outcomes.taken));
            *index.run_ends.entry((span.event, span.to)).or_default() += *outcomes;
            if span.from.function == span.to.function && start < end && outcomes.timed > 0 {
                let (earliest, sum) = index
                    .blocks
                    .entry((span.event, span.to))
                    .or_insert((u64::MAX, Outcomes::default()));
                if span.from.offset < *earliest {
                    (*earliest, *sum) = (span.from.offset, *outcomes);
                } else if span.from.offset == *earliest {
                    *sum += *outcomes;
                }
            }
        }
        for steps in index.coverage.values_mut().flatten() {
            steps.sort_unstable();
            steps.iter_mut().fold(0_u64, |before, (_, sum)| {
                *sum = sum.saturating_add(before);
                *sum
            });
        }
        index
    }

    pub fn is_empty(&self) -> bool {
        self.edges.is_empty() && self.coverage.is_empty()
    }

    /// The runs that passed through an address.
    fn executed(&self, event: u32, object: u32, address: u64) -> Option<u64> {
        let [starts, ends] = self.coverage.get(&(event, object))?;
        let sum = |steps: &Steps, count: usize| steps[..count].last().map_or(0, |(_, sum)| *sum);
        let started = sum(starts, starts.partition_point(|(start, _)| *start <= address));
        Some(started.saturating_sub(sum(ends, ends.partition_point(|(end, _)| *end < address))))
            .filter(|runs| *runs > 0)
    }

    /// `None` if nothing is known. A conditional branch is known even if it was never taken.
    pub fn figures(
        &self,
        event: u32,
        place: Place,
        address: u64,
        is_conditional: bool,
    ) -> Option<Figures> {
        let edges = self.edges.get(&(event, place)).copied();
        let cycles = edges.and_then(|edges| edges.mean_cycles());
        let block = self
            .blocks
            .get(&(event, place))
            .and_then(|(start, sum)| Some((*start, sum.mean_cycles()?)));
        match self.executed(event, place.object, address) {
            Some(executed) if is_conditional || edges.is_some() => {
                let outcomes = self.run_ends.get(&(event, place)).copied().unwrap_or_default();
                Some(Figures { executed: Some(executed), outcomes, cycles, block })
            }
            _ => edges.map(|outcomes| Figures {
                executed: Some(outcomes.probed).filter(|hits| *hits > 0),
                outcomes,
                cycles,
                block,
            }),
        }
    }
}

/// In the order of the events, and then the most run first.
pub fn hottest(snapshot: &Snapshot) -> Vec<&Flow> {
    let mut edges = Vec::from_iter(&snapshot.edges);
    edges.sort_by_key(|edge| {
        (edge.span.event, Reverse(edge.outcomes.taken.max(edge.outcomes.probed)))
    });
    edges
}
