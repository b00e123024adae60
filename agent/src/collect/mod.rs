//! Runs a [`Plan`] in the kernel, and turns its maps into one [`Interval`] after another.

pub mod branches;
mod counters;
pub mod events;
mod keys;
mod mappings;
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
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_common::branches::{BranchKey, BranchSum};
use agent_common::notice::{Notice, kind};
use agent_common::samples::{SampleKey, SampleSum};
use agent_common::settings::Settings;
use agent_common::{CgroupId, Loss};
use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};

use self::branches::Branches;
use self::counters::Counters;
use self::mappings::Mappings;
use self::plan::{Plan, Scope};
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

/// Tables that keep filling are drained no more often than this.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
/// A CPU passes through hundreds of states as it comes or goes, and each sends a notice.
const HOTPLUG_PAUSE: Duration = Duration::from_millis(10);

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

    /// Serves the kernel's notices until a drain is due. Returns whether `stop` became readable.
    ///
    /// `sampled` is told of each process at its first sample.
    pub fn wait(
        &mut self,
        deadline: Instant,
        stop: BorrowedFd,
        mut sampled: impl FnMut(u32),
    ) -> Result<bool> {
        loop {
            let hurry = self.filling.then_some(self.drained + SHORTEST_INTERVAL);
            let hotplug = self.changed_cpus.as_ref().map(|(_, _, due)| *due);
            let due = [hurry, hotplug].into_iter().flatten().fold(deadline, Instant::min);
            let Some(timeout) = due.checked_duration_since(Instant::now()) else {
                return Ok(false);
            };

            let notices = self.programs.notices.as_fd();
            let logs = self.programs.logs.as_ref().map_or(notices, AsFd::as_fd);
            let mut sources = [stop, self.mappings.as_fd(), notices, logs]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut sources, timeout.try_into().ok().as_ref()))?;
            let [stopped, mappings, ..] = sources.map(|source| !source.revents().is_empty());
            if mappings {
                self.mappings.read();
            }
            self.serve_notices(&mut sampled)?;
            if stopped {
                return Ok(true);
            }
        }
    }

    fn serve_notices(&mut self, sampled: &mut dyn FnMut(u32)) -> Result<()> {
        self.programs.logs.iter_mut().for_each(aya_log::EbpfLogger::flush);
        let (mut moved, mut tops) = (false, Vec::new());
        while let Some(bytes) = self.programs.notices.next() {
            let (notice, name) = bytes.split_at(size_of::<Notice>());
            let notice: Notice = bytemuck::pod_read_unaligned(notice);
            match notice.kind {
                kind::CGROUP_NAMED => {
                    let index = self.tree.named(notice.cgroup, notice.parent, name);
                    tops.extend(index.map(|index| (index, notice.cgroup)));
                }
                kind::CGROUP_REMOVED => self.tree.removed(notice.cgroup),
                kind::TASK_MOVED => moved = true,
                kind::PROCESS_SAMPLED => sampled(notice.number),
                kind::FILLING => self.filling = true,
                kind::CPU_CHANGED => {
                    let fresh = || (BTreeSet::new(), clock::now(), Instant::now() + HOTPLUG_PAUSE);
                    self.changed_cpus.get_or_insert_with(fresh).0.insert(notice.number);
                }
                _ => {}
            }
        }
        let lost = self.shared.lost(Loss::Notices);
        if std::mem::replace(&mut self.lost_notices, lost) != lost {
            tops.extend(self.tree.scan());
        }
        if moved {
            self.programs.flush(&self.cpus)?;
        }
        tops.into_iter().try_for_each(|(index, top)| self.follow_top(index, top))
    }

    /// Follows a selected cgroup that was removed and made again, as by the restart of a service.
    fn follow_top(&mut self, index: usize, top: CgroupId) -> Result<()> {
        if !self.shared.select(index, top)? {
            return Ok(());
        }
        // Slots remember that the new cgroup was not selected.
        self.filling = true;
        let scopes = self.plan.groups.iter().map(|group| group.scope);
        if scopes
            .chain(self.plan.samplers.iter().map(|sampler| sampler.scope))
            .any(|scope| scope == Scope::Cgroup)
        {
            self.programs.flush(&self.cpus)?;
            self.cpus.clone().into_iter().try_for_each(|cpu| self.reopen(cpu))?;
        }
        Ok(())
    }

    fn reopen(&mut self, cpu: u32) -> Result<()> {
        self.counters.close(cpu);
        self.samples.close(cpu);
        self.counters.open(&self.plan, cpu)?;
        self.samples.open(&self.plan, cpu)
    }

    /// A CPU's events stop for good when it goes offline.
    fn follow_cpus(&mut self) -> Result<()> {
        let Some((changed, since, _)) = self.changed_cpus.take() else { return Ok(()) };
        self.cpus = events::online_cpus()?;
        for cpu in changed {
            self.reopen(cpu)?;
            self.mappings.close(cpu);
            if !self.plan.samplers.is_empty() && self.cpus.contains(&cpu) {
                self.mappings.open(cpu)?;
                self.mappings.mark_gap(since);
            }
        }
        Ok(())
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
