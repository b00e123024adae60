//! Samples: opens the sampled events, and drains the histogram that their programs fill.

use std::os::fd::AsFd;

use agent_common::samples::{SampleKey, SampleSum};
use agent_common::settings::{Sampler, Settings};
use anyhow::{Context, Result, bail};

use super::events;
use super::plan::Plan;
use super::programs::Object;
use super::shared::Shared;
use crate::event::branches;
use crate::sys::loader::Program;
use crate::sys::maps::Map;
use crate::sys::perf::PerfEvent;

pub struct Samples {
    tables: [Map; 2],
    programs: Vec<Program>,
    /// For each CPU, with the sampler's index.
    open: Vec<Vec<(usize, PerfEvent)>>,
    /// For each sampler, the summed count of its events that have been closed, and their number.
    closed: Vec<(u64, u64)>,
}

impl Samples {
    pub fn new(plan: &Plan, cpus: u32, settings: &mut Settings) -> Result<Self> {
        // A second's worth, though a drain comes four times as often.
        let needed = (plan.samples_per_second() * plan.cpus.len()).clamp(1024, 1 << 18);
        let entries = match plan.samplers.len() {
            0 => 1,
            _ => plan.allow_entries(settings, plan.map_entries.unwrap_or(needed)),
        };
        let table = |name| Map::hash(name, size_of::<SampleKey>(), size_of::<SampleSum>(), entries);
        Ok(Self {
            tables: [table("SAMPLES_0")?, table("SAMPLES_1")?],
            programs: Vec::new(),
            open: (0..cpus).map(|_| Vec::new()).collect(),
            closed: vec![(0, 0); plan.samplers.len()],
        })
    }

    pub fn maps(&self) -> &[Map; 2] {
        &self.tables
    }

    pub fn load(&mut self, plan: &Plan, object: &Object) -> Result<()> {
        for (sampler, event) in plan.samplers.iter().zip(0..) {
            let types = sampler.event.branch_types;
            let branch_rules = if types == 0 {
                0
            } else {
                branches::rules(types, !sampler.event.modifiers.levels()[1])
            };
            self.programs.push(object.load_sampler(Sampler {
                event,
                branch_rules,
                notes_thread: plan.probes_branches.into(),
            })?);
        }
        Ok(())
    }

    /// Opens and starts the events of one CPU.
    pub fn open(&mut self, plan: &Plan, cpu: u32) -> Result<()> {
        for (index, sampler) in plan.samplers.iter().enumerate() {
            for (_, subtree) in events::places(sampler.scope, &plan.selection.subtrees) {
                let event = &sampler.event;
                let opened = match events::open(
                    std::slice::from_ref(event),
                    Some(sampler.rate),
                    cpu,
                    subtree,
                ) {
                    Err(error) if events::is_gone(&error, subtree) => continue,
                    Err(error) => bail!(
                        "cannot sample {} on CPU {cpu}: {}",
                        event.name,
                        event.refusal(&error, true)
                    ),
                    Ok(opened) => opened,
                };
                for opened in opened.into_iter().flatten() {
                    let started =
                        opened.attach(self.programs[index].as_fd()).and_then(|()| opened.enable());
                    started.with_context(|| format!("cannot start sampling {}", event.name))?;
                    self.open[cpu as usize].push((index, opened));
                }
            }
        }
        Ok(())
    }

    pub fn close(&mut self, cpu: u32) {
        for (index, event) in self.open[cpu as usize].drain(..) {
            let count =
                event.disable().ok().and_then(|()| event.read()).map_or(0, |reading| reading.count);
            let (counted, events) = self.closed[index];
            self.closed[index] = (counted + count, events + 1);
        }
    }

    pub fn drain(&self, generation: u32) -> Result<Vec<(SampleKey, SampleSum)>> {
        self.tables[generation as usize].take_all()
    }

    /// Estimates the samples that the kernel skipped in silence, once every event has been closed.
    ///
    /// In CPU scope they may have belonged to any cgroup.
    pub fn skipped(&self, plan: &Plan, shared: &Shared) -> u64 {
        let skipped = |(index, &(counted, events)): (usize, &(u64, u64))| {
            let event = &plan.samplers[index].event;
            // A clock counts all of the time, whichever part of it is sampled.
            if event.is_clock()
                && (event.modifiers.levels() != [true; 3] || event.modifiers.not_idle)
            {
                return None;
            }
            let overflows = shared.states().map(|state| state.overflows[index]);
            let [hits, period] =
                overflows.fold([0, 0], |sum, cpu| [sum[0] + cpu[0], sum[1] + cpu[1]]);
            let missing = counted.saturating_sub(period).checked_div(period.checked_div(hits)?)?;
            // Each event was stopped in the middle of a period.
            Some(missing.saturating_sub(events))
        };
        self.closed.iter().enumerate().filter_map(skipped).sum()
    }
}
