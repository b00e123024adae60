//! What was asked for, and how each event is measured.

use std::sync::Arc;

use agent_common::settings::Settings;

use super::pids::Pids;
use crate::cgroup::selection::Selection;
use crate::event::branches::Filter;
use crate::event::compile::Tracepoint;
use crate::event::{Event, Rate};
use crate::snapshot::Snapshot;

/// So many tracepoints get a column in the slots, which is quicker than a hash map.
const TRACEPOINT_COLUMNS: usize = 8;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Scope {
    Cpu,
    Cgroup,
}

/// What the user asked for.
pub struct Request {
    pub selection: Selection,
    pub pids: Pids,
    pub counted: Vec<Vec<Event>>,
    /// Default events may be unavailable; the user's own may not.
    pub counted_by_default: bool,
    pub sampled: Vec<Event>,
    /// Then only the first of `sampled` that opens is used.
    pub sampled_by_default: bool,
    pub rate: Rate,
    pub stacks: bool,
    pub branches: Option<Filter>,
    pub probes_branches: bool,
    /// `None` is `auto`.
    pub scope: Option<Scope>,
    /// Replaces the size of each table.
    pub map_entries: Option<usize>,
}

/// Events that the kernel schedules together, and that the BPF program reads.
#[derive(Debug)]
pub struct Group {
    pub scope: Scope,
    pub events: Vec<Event>,
    /// Whether the last event is a clock that tells for how long the group held its counters.
    ///
    /// `bpf_perf_event_read_value` would tell that too, but Debian's Linux 6.12 lacks it.
    pub timed: bool,
}

/// Where a counter's value comes from.
#[derive(Debug)]
pub enum Source {
    Time,
    /// User (0) or system (1) time.
    PartOfTime(usize),
    Switches,
    Tracepoint(Arc<Tracepoint>),
    Perf {
        group: usize,
        member: usize,
    },
}

#[derive(Debug)]
pub struct Sampler {
    pub event: Event,
    pub rate: Rate,
    pub scope: Scope,
}

#[derive(Debug)]
pub struct Plan {
    pub selection: Selection,
    /// Those that were online when it was made, which size the maps.
    pub cpus: Vec<u32>,
    pub pids: Pids,
    /// The start of the snapshot: counters, ratios, sampled events and what is not measured.
    pub heading: Snapshot,
    /// One for each of the heading's counters.
    pub sources: Vec<Source>,
    pub groups: Vec<Group>,
    /// The group of a clock in cgroup scope, against which timed groups in that scope are scaled.
    pub cgroup_clock: Option<usize>,
    pub samplers: Vec<Sampler>,
    pub stacks: bool,
    pub probes_branches: bool,
    pub map_entries: Option<usize>,
}

impl Plan {
    /// On one busy CPU. For a period it is a guess.
    pub fn samples_per_second(&self) -> usize {
        let rates = self.samplers.iter().map(|sampler| match sampler.rate {
            Rate::Frequency(frequency) => frequency as usize,
            Rate::Period(_) => 8192,
        });
        rates.sum()
    }

    /// Makes a CPU ask for a drain when it has used half of its share of a hash map of this size.
    pub fn allow_entries(&self, settings: &mut Settings, entries: usize) -> usize {
        let share = (entries / self.cpus.len() / 2).max(1);
        settings.entries_per_cpu = settings.entries_per_cpu.min(share as u32);
        entries
    }

    pub fn columns(&self, scope: Scope) -> usize {
        self.groups
            .iter()
            .filter(|group| group.scope == scope)
            .map(|group| group.events.len())
            .sum()
    }

    /// With the index of each one's counter.
    pub fn counted_tracepoints(&self) -> impl Iterator<Item = (u32, &Arc<Tracepoint>)> {
        self.sources.iter().zip(0..).filter_map(|(source, counter)| match source {
            Source::Tracepoint(tracepoint) => Some((counter, tracepoint)),
            _ => None,
        })
    }

    /// The counters of the tracepoints that have a column, with it. Those follow the perf events'.
    pub fn tracepoint_columns(&self) -> impl Iterator<Item = (u32, usize)> {
        let first = self.columns(Scope::Cpu) + self.columns(Scope::Cgroup);
        self.counted_tracepoints().map(|(counter, _)| counter).zip(first..).take(TRACEPOINT_COLUMNS)
    }

    /// The column of each group's first event. Those in CPU scope come first.
    pub fn first_columns(&self) -> Vec<usize> {
        let mut next = [0, self.columns(Scope::Cpu)];
        let take = |group: &Group| {
            let next = &mut next[group.scope as usize];
            std::mem::replace(next, *next + group.events.len())
        };
        self.groups.iter().map(take).collect()
    }
}
