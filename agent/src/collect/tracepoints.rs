//! Tracepoints: loads a program for each, and drains what they count.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use agent_common::Owner;
use agent_common::probe::{Key, Probe, Scratch, Transitions};
use agent_common::settings::Settings;
use anyhow::{Context, Result, ensure};

use super::keys;
use super::plan::{Plan, Source};
use super::programs::Object;
use crate::event::compile::Tracepoint;
use crate::event::glob::Automaton;
use crate::event::{Rate, syscalls};
use crate::snapshot::Tally;
use crate::sys::loader::Program;
use crate::sys::maps::Map;
use crate::sys::perf::{Attr, PerfEvent, Target, abi};

/// Each takes the kernel some tens of milliseconds to detach.
const MOST_ATTACHED: usize = 256;
/// More system calls than this share a raw tracepoint, which costs every other call a little too.
const FEW_SYSCALLS: usize = 4;
const ENTRIES: usize = 16_384;

/// Tracepoints that one program serves, each with the index of its counter or sampled event.
struct Job {
    probe: Probe,
    members: Vec<(u32, Arc<Tracepoint>)>,
    /// The raw tracepoint, if it is not the one member's own.
    raw: Option<&'static str>,
}

impl Job {
    /// The members have the same filter and fields, so any of them stands for all.
    fn tracepoint(&self) -> &Tracepoint {
        &self.members[0].1
    }
}

fn jobs(plan: &Plan) -> Result<Vec<Job>> {
    let mut alone = Vec::new();
    let mut alike: HashMap<(&str, Probe, &Automaton), Vec<_>> = HashMap::new();
    for (event, tracepoint) in plan.counted_tracepoints() {
        let member = (event, tracepoint.clone());
        let Some((raw, _)) = syscalls::raw_tracepoint(&tracepoint.format.name) else {
            alone.push(member);
            continue;
        };
        let members: &mut Vec<(u32, Arc<Tracepoint>)> =
            alike.entry((raw, tracepoint.probe, &tracepoint.automaton)).or_default();
        let is_repeat = members.iter().any(|(_, other)| other.format.id == tracepoint.format.id);
        if is_repeat { &mut alone } else { members }.push(member);
    }
    let mut jobs = Vec::new();
    for ((raw, probe, _), members) in alike {
        if members.len() > FEW_SYSCALLS {
            jobs.push(Job { probe, members, raw: Some(raw) })
        } else {
            alone.extend(members)
        }
    }
    let own = |probe: Probe, tracepoint| Job {
        probe,
        members: vec![(probe.event, tracepoint)],
        raw: None,
    };
    for (event, tracepoint) in alone {
        let column = plan
            .tracepoint_columns()
            .find(|(counter, _)| *counter == event)
            .map_or(0, |(_, column)| column as u32 + 1);
        jobs.push(own(Probe { event, column, ..tracepoint.probe }, tracepoint));
    }
    for (sampler, event) in plan.samplers.iter().zip(0..) {
        if let (Some(tracepoint), Rate::Period(period)) = (&sampler.event.tracepoint, sampler.rate)
        {
            let samples_caller = tracepoint.format.name.contains("syscalls:").into();
            let probe = Probe { event, period, samples_caller, ..tracepoint.probe };
            jobs.push(own(probe, tracepoint.clone()));
        }
    }
    let attached = jobs.len();
    ensure!(
        attached <= MOST_ATTACHED,
        "{attached} tracepoints are more than the limit of {MOST_ATTACHED}, apart from system calls"
    );
    Ok(jobs)
}

pub struct Tracepoints {
    counts: [Map; 2],
    breakdowns: [Map; 2],
    /// Until they are attached.
    jobs: Vec<Job>,
    programs: Vec<Program>,
    events: Vec<PerfEvent>,
    links: Vec<OwnedFd>,
}

impl Tracepoints {
    pub fn new(plan: &Plan, settings: &mut Settings) -> Result<Self> {
        let jobs = jobs(plan)?;
        let tracepoints = || jobs.iter().map(Job::tracepoint);
        settings.key_values = tracepoints().map(Tracepoint::key_bytes).max().unwrap_or(0);
        settings.agent_pid = if jobs.is_empty() { 0 } else { std::process::id() };

        let has_breakdowns = tracepoints().any(Tracepoint::has_breakdown);
        // A breakdown with long keys gets fewer of them.
        let key_size = size_of::<Key>() + settings.key_values as usize;
        let breakdowns = plan.map_entries.unwrap_or(ENTRIES.min((4 << 20) / key_size));
        let breakdowns = has_breakdowns.then(|| plan.allow_entries(settings, breakdowns));
        let counts = ENTRIES.max(plan.map_entries.unwrap_or(0));
        let counts = (!jobs.is_empty()).then(|| plan.allow_entries(settings, counts));
        let table = |name, key_size, entries: Option<usize>| {
            Map::hash(name, key_size, size_of::<u64>(), entries.unwrap_or(1))
        };
        Ok(Self {
            counts: [
                table("COUNTS_0", size_of::<Key>(), counts)?,
                table("COUNTS_1", size_of::<Key>(), counts)?,
            ],
            breakdowns: [
                table("BREAKDOWNS_0", key_size, breakdowns)?,
                table("BREAKDOWNS_1", key_size, breakdowns)?,
            ],
            jobs,
            programs: Vec::new(),
            events: Vec::new(),
            links: Vec::new(),
        })
    }

    pub fn maps(&self) -> impl Iterator<Item = &Map> {
        self.counts.iter().chain(&self.breakdowns)
    }

    /// A program belongs to the tracepoint and not to the event, so it is attached once for all CPUs.
    pub fn attach(&mut self, plan: &Plan, object: &Object, possible_cpus: u32) -> Result<()> {
        let cpu = plan.cpus[0];
        for job in std::mem::take(&mut self.jobs) {
            let format = &job.tracepoint().format;
            let program = load(&job, object, possible_cpus)
                .with_context(|| format!("cannot trace {}", format.name))?;
            if let Some(raw) = job.raw {
                self.links.push(program.attach(Some(raw))?);
            } else {
                let attr = Attr {
                    type_: abi::PERF_TYPE_TRACEPOINT,
                    config: format.id.into(),
                    ..Attr::default()
                };
                let event = PerfEvent::open(attr, Target::Cpu(cpu), None)
                    .and_then(|event| event.attach(program.as_fd()).map(|()| event));
                self.events.push(
                    event.with_context(|| {
                        format!("the kernel refuses a program on {}", format.name)
                    })?,
                );
            }
            self.programs.push(program);
        }
        Ok(())
    }

    /// Passes `count` each owner, counter and number of events that is not in a slot.
    pub fn drain(
        &self,
        plan: &Plan,
        generation: u32,
        mut count: impl FnMut(Owner, usize, u64),
    ) -> Result<Vec<(Owner, Tally)>> {
        let mut tallies = Vec::new();
        if self.programs.is_empty() {
            return Ok(tallies);
        }
        self.counts[generation as usize].drain(|key, number| {
            let key: Key = bytemuck::pod_read_unaligned(key);
            count(key.owner, key.event as usize, bytemuck::pod_read_unaligned(number));
        })?;
        self.breakdowns[generation as usize].drain(|key, number| {
            let (key, values) = key.split_at(size_of::<Key>());
            let key: Key = bytemuck::pod_read_unaligned(key);
            if let Source::Tracepoint(tracepoint) = &plan.sources[key.event as usize] {
                tallies.push((
                    key.owner,
                    keys::tally(tracepoint, &key, values, bytemuck::pod_read_unaligned(number)),
                ));
            }
        })?;
        Ok(tallies)
    }

    /// Events for which the kernel did not run a program, because another was running on the CPU.
    pub fn missed(&self) -> u64 {
        self.programs.iter().filter_map(|program| program.statistic("recursion_misses")).sum()
    }
}

fn load(job: &Job, object: &Object, possible_cpus: u32) -> Result<Program> {
    let (Job { probe, members, raw }, states) = (job, &job.tracepoint().automaton.0);
    let mut maps = vec![Map::array("STATES", size_of::<Transitions>(), states.len())?];
    states.iter().zip(0_u32..).try_for_each(|(state, index)| maps[0].insert(index, *state))?;
    if job.tracepoint().has_breakdown() || probe.tests.iter().any(|test| test.field.is_text()) {
        maps.push(Map::array("SCRATCH", size_of::<Scratch>(), possible_cpus as usize)?);
    }
    if raw.is_some() {
        let numbers = members.iter().filter_map(|(event, tracepoint)| {
            Some((syscalls::raw_tracepoint(&tracepoint.format.name)?.1, event))
        });
        let table = Map::array(
            "SYSCALLS",
            size_of::<u64>(),
            numbers.clone().map(|(number, _)| number as usize + 1).max().unwrap_or(0),
        )?;
        numbers
            .clone()
            .try_for_each(|(number, event)| table.insert(number, u64::from(event + 1)))?;
        maps.push(table);
    }
    object.load_probe(raw.unwrap_or("trace_event"), probe, &maps)
}
