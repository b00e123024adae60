//! Runs a [`Plan`] in the kernel, and turns its maps into one [`Interval`] after another.

pub mod branches;
mod counters;
pub mod events;
mod keys;
mod mappings;
mod notices;
pub mod pids;
pub mod plan;
pub mod planner;
pub mod probes;
mod programs;
mod samples;
mod shared;
mod stacks;
mod tracepoints;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use agent_common::Loss;
use agent_common::branches::{BranchKey, BranchSum};
use agent_common::samples::{SampleKey, SampleSum};
use agent_common::settings::Settings;
use anyhow::Result;

use self::branches::Branches;
use self::counters::Counters;
use self::mappings::Mappings;
use self::plan::Plan;
use self::probes::Prober;
use self::programs::{Object, Programs};
use self::samples::Samples;
use self::shared::Shared;
use self::stacks::{Copied, Stacks};
use self::tracepoints::Tracepoints;
use crate::cgroup::tree::Tree;
use crate::resolve::unwind::Captured;
use crate::snapshot::{Count, Tally};
use crate::sys::btf::{self, KernelTypes};
use crate::sys::clock;

/// What happened between two drains.
#[derive(Default)]
pub struct Interval {
    /// By [`clock::now`]. No later interval has an earlier sample.
    pub end: u64,
    /// A cgroup that appeared but did not run has no counts.
    pub counts: Vec<(Arc<str>, Vec<Count>)>,
    pub samples: Vec<(Arc<str>, SampleKey, SampleSum)>,
    pub stacks: Vec<(Arc<str>, Copied)>,
    pub branches: Vec<(Arc<str>, BranchKey, BranchSum)>,
    pub tallies: Vec<(Arc<str>, Tally)>,
}

pub struct Collector {
    plan: Plan,
    programs: Programs,
    shared: Shared,
    counters: Counters,
    samples: Samples,
    stacks: Stacks,
    tracepoints: Tracepoints,
    branches: Branches,
    /// For the resolver's thread, which learns what is worth probing.
    pub prober: Option<Prober>,
    mappings: Mappings,
    tree: Tree,
    cpus: Vec<u32>,
    /// CPUs whose events must be opened again, since when, and when that will be done.
    changed_cpus: Option<(BTreeSet<u32>, u64, Instant)>,
    drained: Instant,
    filling: bool,
    lost_notices: u64,
}

impl Collector {
    /// Attaches everything. Also returns the time from which it counts.
    pub fn start(plan: Plan) -> Result<(Self, u64)> {
        let hierarchy = &plan.selection.hierarchy;
        let KernelTypes { offsets, switch_type } = btf::read(hierarchy.is_v1())?;
        let mut settings = Settings {
            offsets,
            hierarchy: hierarchy.number,
            pid_namespace: programs::pid_namespace()?,
            entries_per_cpu: u32::MAX,
            ..Settings::default()
        };
        let shared = Shared::new(plan.selection.subtrees.len())?;
        let counters = Counters::new(&plan, shared.possible_cpus, &mut settings)?;
        let mut samples = Samples::new(&plan, shared.possible_cpus, &mut settings)?;
        let stacks = Stacks::new(&plan, &mut settings)?;
        let mut tracepoints = Tracepoints::new(&plan, &mut settings)?;
        let branches = Branches::new(&plan, shared.possible_cpus, &mut settings)?;
        let pids = plan.pids.map(&mut settings)?;
        let maps = shared.maps().into_iter().chain(counters.maps()).chain(samples.maps());
        let object = Object::new(
            settings,
            maps.chain(stacks.maps())
                .chain(tracepoints.maps())
                .chain(branches.maps())
                .chain([&pids]),
        )?;
        samples.load(&plan, &object)?;
        let programs = Programs::attach(&object, switch_type)?;
        tracepoints.attach(&plan, &object, shared.possible_cpus)?;

        let cpus = events::online_cpus()?;
        let mut collector = Self {
            mappings: Mappings::new(cpus.len())?,
            tree: Tree::new(&plan.selection.subtrees),
            prober: plan
                .probes_branches
                .then(|| Prober::new(object.load("branch_probe")?))
                .transpose()?,
            changed_cpus: None,
            drained: Instant::now(),
            filling: false,
            lost_notices: 0,
            plan,
            programs,
            shared,
            counters,
            samples,
            stacks,
            tracepoints,
            branches,
            cpus,
        };
        let start = collector.begin()?;
        Ok((collector, start))
    }

    fn begin(&mut self) -> Result<u64> {
        for (index, top) in self.tree.scan() {
            self.shared.select(index, top)?;
        }
        for &cpu in &self.cpus {
            self.counters.open(&self.plan, cpu)?;
            if !self.plan.samplers.is_empty() {
                self.mappings.open(cpu)?;
            }
        }
        // What was counted so far is dropped, along with each slot's old verdict on its cgroup.
        let (generation, start) = self.next_generation()?;
        self.counters.drain(&self.plan, &self.shared, generation);
        self.tracepoints.drain(&self.plan, generation, |_, _, _| ())?;
        self.samples.drain(generation)?;
        self.stacks.drain(generation);
        self.branches.drain(generation)?;
        self.cpus.iter().try_for_each(|&cpu| self.samples.open(&self.plan, cpu))?;
        Ok(start)
    }

    pub fn mappings(&self) -> Mappings {
        self.mappings.clone()
    }

    pub fn live_cgroups(&self) -> impl Iterator<Item = &Arc<str>> {
        self.tree.live()
    }

    fn next_generation(&mut self) -> Result<(u32, u64)> {
        let end = clock::now();
        let generation = self.shared.next_generation();
        // A CPU that has just come online is filling a table too.
        self.programs.flush(&events::online_cpus()?)?;
        self.shared.await_writers();
        (self.drained, self.filling) = (Instant::now(), false);
        Ok((generation, end))
    }

    pub fn drain(&mut self, mut sampled: impl FnMut(u32)) -> Result<Interval> {
        let (generation, end) = self.next_generation()?;
        let mut counts = self.counters.drain(&self.plan, &self.shared, generation);
        let tallies =
            self.tracepoints.drain(&self.plan, generation, |owner, counter, events| {
                counts
                    .entry(owner)
                    .or_insert_with(|| vec![Count::default(); self.plan.sources.len()])[counter]
                    .value += events;
            })?;
        let (samples, branches) =
            (self.samples.drain(generation)?, self.branches.drain(generation)?);
        // Each cgroup in the tables was made before now, so this learns the last of their names.
        self.serve_notices(&mut sampled)?;
        let appeared = self.tree.take_appeared().into_iter().map(|path| (path, Vec::new()));
        let interval = Interval {
            end,
            counts: appeared
                .chain(counts.into_iter().map(|(owner, counts)| (self.tree.path(owner), counts)))
                .collect(),
            samples: samples
                .into_iter()
                .map(|(key, sum)| (self.tree.path(key.origin.owner), key, sum))
                .collect(),
            stacks: self
                .stacks
                .drain(generation)
                .into_iter()
                .map(|stack| (self.tree.path(stack.summary().origin.owner), stack))
                .collect(),
            branches: branches
                .into_iter()
                .map(|(key, sum)| (self.tree.path(key.origin.owner), key, sum))
                .collect(),
            tallies: tallies
                .into_iter()
                .map(|(owner, tally)| (self.tree.path(owner), tally))
                .collect(),
        };
        self.tree.forget_removed();
        self.follow_cpus()?;
        Ok(interval)
    }

    /// Stops sampling, so that the next drain is complete.
    pub fn stop_sampling(&mut self) {
        self.changed_cpus = None;
        (0..self.shared.possible_cpus).for_each(|cpu| self.samples.close(cpu));
    }

    /// What has been dropped, by the names that reports use.
    pub fn lost(&self) -> BTreeMap<String, u64> {
        let full = [
            ("slices_map", Loss::Slices),
            ("samples_map", Loss::Samples),
            ("stacks_map", Loss::Stacks),
            ("notices_map", Loss::Notices),
            ("counts_map", Loss::Counts),
            ("branches_map", Loss::Branches),
            ("breakdowns_map", Loss::Breakdowns),
        ];
        let full = full.map(|(name, loss)| (name, self.shared.lost(loss)));
        let others = [
            ("map_full", full.iter().map(|(_, count)| count).sum()),
            ("unseen_switches", self.shared.lost(Loss::UnseenSwitches)),
            ("unreadable_strings", self.shared.lost(Loss::UnreadableStrings)),
            ("missed_events", self.tracepoints.missed()),
            ("mapping_gaps", self.mappings.gaps()),
            ("skipped_samples", self.samples.skipped(&self.plan, &self.shared)),
        ];
        full.into_iter().chain(others).map(|(name, count)| (name.into(), count)).collect()
    }
}
