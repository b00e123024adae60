//! Opens the perf events of a plan, in either scope.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use anyhow::{Result, anyhow};

use super::plan::Scope;
use super::planner::Trial;
use crate::cgroup::selection::Subtree;
use crate::event::pmu::Pmu;
use crate::event::{Event, Rate};
use crate::sys::perf::{PerfEvent, Target};

/// The kernel makes a clock's timer fire no more often, but still reports the period it was given.
const SHORTEST_CLOCK_PERIOD: u64 = 10_000;

pub fn online_cpus() -> Result<Vec<u32>> {
    aya::util::online_cpus()
        .map_err(|(path, error)| anyhow!("cannot read {path}: {error}; is /sys mounted?"))
}

/// The kernel lowers this limit by itself when interrupts take too long.
pub fn highest_frequency() -> Option<u64> {
    std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate").ok()?.trim().parse().ok()
}

/// Opens a disabled group on one CPU, in cgroup scope if there is a `subtree`.
///
/// An event that this CPU's kind of core lacks is `None`.
pub fn open(
    events: &[Event],
    rate: Option<Rate>,
    cpu: u32,
    subtree: Option<&Subtree>,
) -> io::Result<Vec<Option<PerfEvent>>> {
    let directory = subtree.map(|subtree| File::open(&subtree.directory)).transpose()?;
    let target = directory
        .as_ref()
        .map_or(Target::Cpu(cpu), |directory| Target::Cgroup(directory.as_fd(), cpu));
    let mut group: Vec<Option<PerfEvent>> = Vec::new();
    for event in events {
        let leader = group.iter().flatten().next();
        let opened = event.attr(cpu).map(|mut attr| {
            if leader.is_some() {
                attr.set_pinned(0);
                attr.set_exclusive(0);
            }
            if let Some(Rate::Frequency(number) | Rate::Period(number)) = rate {
                attr.__bindgen_anon_1.sample_period = number;
                attr.set_freq(matches!(rate, Some(Rate::Frequency(_))).into());
            }
            PerfEvent::open(attr, target, leader)
        });
        group.push(opened.transpose()?);
    }
    Ok(group)
}

/// The places at which an event of this scope is opened on each CPU, with their subtree's index.
pub fn places(scope: Scope, subtrees: &[Subtree]) -> Vec<(usize, Option<&Subtree>)> {
    match scope {
        Scope::Cpu => vec![(0, None)],
        Scope::Cgroup => subtrees.iter().map(Some).enumerate().collect(),
    }
}

/// Whether an open failed because its CPU has just gone offline or its cgroup has been removed.
pub fn is_gone(error: &io::Error, subtree: Option<&Subtree>) -> bool {
    error.raw_os_error() == Some(libc::ENODEV)
        || subtree.is_some_and(|subtree| !subtree.directory.exists())
}

pub struct KernelTrial<'a> {
    subtrees: &'a [Subtree],
    online: Vec<u32>,
    /// One of each kind of core.
    cpus: Vec<u32>,
    has_pmu: bool,
    /// Closing the last event of a kind makes the kernel patch its code, and the next open patches
    /// it back. So these stay open until the real ones are.
    opened: Vec<PerfEvent>,
}

impl<'a> KernelTrial<'a> {
    pub fn new(subtrees: &'a [Subtree], pmus: &[Pmu]) -> Result<Self> {
        let online = online_cpus()?;
        let first_online =
            |pmu: &Pmu| pmu.cpus.iter().flatten().copied().find(|cpu| online.contains(cpu));
        let mut cpus: Vec<_> =
            pmus.iter().filter_map(first_online).chain(online.first().copied()).collect();
        cpus.sort_unstable();
        cpus.dedup();
        Ok(Self {
            subtrees,
            online,
            cpus,
            has_pmu: pmus.iter().any(Pmu::is_core),
            opened: Vec::new(),
        })
    }
}

impl Trial for &mut KernelTrial<'_> {
    fn online_cpus(&self) -> &[u32] {
        &self.online
    }

    fn open(&mut self, events: &[Event], rate: Option<Rate>, scope: Scope) -> Result<(), String> {
        match (rate, highest_frequency()) {
            (Some(Rate::Frequency(frequency)), Some(most)) if frequency > most => {
                return Err(format!(
                    "{frequency} Hz is above kernel.perf_event_max_sample_rate, which is {most}"
                ));
            }
            (Some(Rate::Period(..SHORTEST_CLOCK_PERIOD)), _) if events[0].is_clock() => {
                return Err(format!(
                    "a clock's period is in nanoseconds, and at least {SHORTEST_CLOCK_PERIOD}"
                ));
            }
            _ => {}
        }
        for (_, subtree) in places(scope, self.subtrees) {
            for &cpu in &self.cpus {
                let group = open(events, rate, cpu, subtree).map_err(|error| match subtree {
                    Some(Subtree { path, .. }) if error.kind() == io::ErrorKind::NotFound => {
                        format!(
                            "{path} has no perf_event controller (cgroup v1 holds it, \
                         or the root of cgroup v2 has not yet enabled any controller)"
                        )
                    }
                    _ => events[0].refusal(&error, self.has_pmu),
                })?;
                self.opened.extend(group.into_iter().flatten().filter(|_| !events[0].hardware));
            }
        }
        Ok(())
    }
}
