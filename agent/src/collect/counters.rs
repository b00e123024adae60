//! Counters: opens their perf events for the BPF program to read, and drains its slots.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use agent_common::Owner;
use agent_common::counters::{Slot, table_start};
use agent_common::settings::Settings;
use anyhow::{Context, Result};

use super::events;
use super::plan::{Plan, Scope, Source};
use super::shared::Shared;
use crate::snapshot::Count;
use crate::sys::maps::{Map, SharedArray};
use crate::sys::perf::{PerfEvent, Reading, abi};

/// One of the plan's groups on one CPU.
struct OpenGroup {
    events: Vec<Option<PerfEvent>>,
    first_entry: u32,
    last: Reading,
    /// Whether it had to wait for a counter in the interval that is being read.
    waited: bool,
}

impl OpenGroup {
    fn leader(&self) -> Option<&PerfEvent> {
        self.events.iter().flatten().next()
    }

    fn check_waiting(&mut self) {
        let now = self.leader().and_then(PerfEvent::read);
        let waited = |reading: Reading| reading.enabled.saturating_sub(reading.running);
        self.waited = now.is_none_or(|now| waited(now) != waited(self.last));
        self.last = now.unwrap_or(self.last);
    }
}

/// A counter's sums for one cgroup, before scaling.
#[derive(Clone, Copy, Default)]
struct Raw {
    count: u64,
    enabled: u64,
    running: u64,
}

pub struct Counters {
    slots: SharedArray,
    events: Map,
    readings: SharedArray,
    slots_per_cpu: u32,
    events_per_cpu: u32,
    first_columns: Vec<usize>,
    /// For each CPU, by group and subtree. In CPU scope the subtree is 0.
    open: Vec<HashMap<(usize, usize), OpenGroup>>,
}

impl Counters {
    pub fn new(plan: &Plan, cpus: u32, settings: &mut Settings) -> Result<Self> {
        let (in_cpu, in_cgroup) = (plan.columns(Scope::Cpu), plan.columns(Scope::Cgroup));
        let cpus = cpus as usize;
        // Whole cache lines of readings, so that no two CPUs write to one.
        let events_per_cpu =
            (in_cpu + in_cgroup * plan.selection.subtrees.len()).next_multiple_of(8);
        let slots_per_cpu =
            plan.map_entries.unwrap_or((16384 / cpus).clamp(512, 4096)).next_power_of_two();
        settings.cpu_columns = in_cpu as u32;
        settings.cgroup_columns = in_cgroup as u32;
        let migrations = plan.groups.iter().zip(plan.first_columns()).find(|(group, _)| {
            group.scope == Scope::Cpu
                && group.events[0].is_software(abi::PERF_COUNT_SW_CPU_MIGRATIONS)
        });
        settings.migrations_column = migrations
            .filter(|_| settings.offsets.task_migrated != 0)
            .map_or(0, |(_, column)| column as u32 + 1);
        settings.events_per_cpu = events_per_cpu as u32;
        settings.slots_per_cpu = slots_per_cpu as u32;
        settings.split_time =
            plan.sources.iter().any(|source| matches!(source, Source::PartOfTime(_))).into();
        Ok(Self {
            slots: SharedArray::new(
                "SLOTS",
                size_of::<Slot>() + 8 * (in_cpu + in_cgroup + plan.tracepoint_columns().count()),
                2 * cpus * slots_per_cpu,
            )?,
            events: Map::perf_events("EVENTS", cpus * events_per_cpu)?,
            readings: SharedArray::new("READINGS", 8, cpus * events_per_cpu)?,
            slots_per_cpu: settings.slots_per_cpu,
            events_per_cpu: settings.events_per_cpu,
            first_columns: plan.first_columns(),
            open: (0..cpus).map(|_| HashMap::new()).collect(),
        })
    }

    pub fn maps(&self) -> [&Map; 3] {
        [&self.slots.map, &self.events, &self.readings.map]
    }

    pub fn close(&mut self, cpu: u32) {
        for (_, group) in self.open[cpu as usize].drain() {
            (group.first_entry..)
                .take(group.events.len())
                .for_each(|entry| self.events.remove(entry));
        }
    }

    /// Opens and starts the events of one CPU.
    pub fn open(&mut self, plan: &Plan, cpu: u32) -> Result<()> {
        for (index, group) in plan.groups.iter().enumerate() {
            for (number, subtree) in events::places(group.scope, &plan.selection.subtrees) {
                let events = match events::open(&group.events, None, cpu, subtree) {
                    Err(error) if events::is_gone(&error, subtree) => continue,
                    Err(error) => {
                        let (event, reason) =
                            (&group.events[0].name, group.events[0].refusal(&error, true));
                        anyhow::bail!("cannot count {event} on CPU {cpu}: {reason}");
                    }
                    Ok(events) => events,
                };
                let column = number * plan.columns(Scope::Cgroup) + self.first_columns[index];
                let first_entry = cpu * self.events_per_cpu + column as u32;
                let open =
                    OpenGroup { events, first_entry, last: Reading::default(), waited: false };
                for (event, entry) in open.events.iter().zip(first_entry..) {
                    self.readings.entry(entry)[0].store(0, Relaxed);
                    if let Some(event) = event {
                        self.events.insert_event(entry, event.as_fd())?;
                    }
                }
                open.leader()
                    .map_or(Ok(()), PerfEvent::enable)
                    .context("cannot start a counter")?;
                self.open[cpu as usize].insert((index, number), open);
            }
        }
        Ok(())
    }

    /// Empties the slots of a generation that no CPU is filling.
    pub fn drain(
        &mut self,
        plan: &Plan,
        shared: &Shared,
        generation: u32,
    ) -> HashMap<Owner, Vec<Count>> {
        let mut sums: HashMap<Owner, (Vec<Raw>, [u64; 2])> = HashMap::new();
        let (mut words, tracepoints) = (Vec::new(), Vec::from_iter(plan.tracepoint_columns()));
        for cpu in 0..shared.possible_cpus {
            let groups = self.open[cpu as usize].iter_mut();
            groups
                .filter(|((group, _), _)| plan.groups[*group].timed)
                .for_each(|(_, open)| open.check_waiting());

            let table = (table_start(cpu, generation, self.slots_per_cpu)..)
                .take(self.slots_per_cpu as usize);
            let used = table
                .map(|index| self.slots.entry(index))
                .filter(|slot| slot[0].load(Relaxed) != 0);
            for slot in used.take(shared.take_slot_count(cpu, generation)) {
                words.clear();
                words.extend(slot.iter().map(|word| word.swap(0, Relaxed)));
                let (slot, columns) = words.split_at(size_of::<Slot>() / 8);
                let slot: &Slot = bytemuck::from_bytes(bytemuck::cast_slice(slot));
                if slot.owner.subtree == 0 {
                    continue;
                }
                let (raws, ticks) = sums
                    .entry(slot.owner)
                    .or_insert_with(|| (vec![Raw::default(); plan.sources.len()], [0; 2]));
                *ticks = [ticks[0] + slot.ticks[0], ticks[1] + slot.ticks[1]];
                for (sum, source) in raws.iter_mut().zip(&plan.sources) {
                    let raw = self.read(plan, source, cpu, slot, columns);
                    sum.count += raw.count;
                    sum.enabled += raw.enabled;
                    sum.running += raw.running;
                }
                tracepoints
                    .iter()
                    .for_each(|&(counter, column)| raws[counter as usize].count += columns[column]);
            }
        }
        let scale = |(raws, ticks): (Vec<Raw>, [u64; 2])| {
            let scaled = raws.into_iter().zip(&plan.sources).map(|(raw, source)| match *source {
                Source::PartOfTime(part) => {
                    part_of_time(raw.count, ticks[part], ticks[0] + ticks[1])
                }
                _ => Count::interval(raw.count, raw.enabled, raw.running),
            });
            scaled.collect()
        };
        sums.into_iter().map(|(owner, sums)| (owner, scale(sums))).collect()
    }

    fn read(&self, plan: &Plan, source: &Source, cpu: u32, slot: &Slot, columns: &[u64]) -> Raw {
        let always = |count| Raw { count, enabled: slot.nanoseconds, running: slot.nanoseconds };
        let (index, member) = match *source {
            Source::Time | Source::PartOfTime(_) => return always(slot.nanoseconds),
            Source::Switches => return always(slot.switches),
            Source::Tracepoint(_) => return always(0),
            Source::Perf { group, member } => (group, member),
        };
        let group = &plan.groups[index];
        let own = &columns[self.first_columns[index]..][..group.events.len()];
        let in_cgroup = group.scope == Scope::Cgroup;
        let subtree = if in_cgroup { slot.owner.subtree as usize - 1 } else { 0 };
        match self.open[cpu as usize].get(&(index, subtree)) {
            // The CPU has just come online, or the cgroup has just been made again.
            None => Raw { running: 0, ..always(0) },
            // Time on a kind of core that lacks the event is not time in which it went uncounted.
            Some(open) if open.events[member].is_none() => Raw::default(),
            Some(open) if open.waited => {
                let clock = plan.cgroup_clock.filter(|_| in_cgroup);
                let enabled =
                    clock.map_or(slot.nanoseconds, |clock| columns[self.first_columns[clock]]);
                Raw { count: own[member], enabled, running: own[own.len() - 1] }
            }
            Some(_) => always(own[member]),
        }
    }
}

/// Splits time as the kernel does for `cpu.stat`: in the ratio of the timer ticks.
fn part_of_time(nanoseconds: u64, ticks: u64, all_ticks: u64) -> Count {
    match (u128::from(nanoseconds) * u128::from(ticks)).checked_div(all_ticks.into()) {
        Some(part) => Count::interval(part as u64, nanoseconds, nanoseconds),
        None => Count::interval(0, nanoseconds, 0),
    }
}
