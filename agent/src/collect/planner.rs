//! Makes a [`Plan`] of a [`Request`]. It touches the kernel only through [`Trial`].

use std::collections::{HashMap, HashSet};

use agent_common::limits;
use anyhow::{Result, anyhow, bail, ensure};

use super::plan::{Group, Plan, Request, Sampler, Scope, Source};
use crate::event::{Event, Rate, catalogue};
use crate::snapshot::{self, NotMeasured, Ratio, Snapshot};
use crate::sys::perf::abi;

/// With more cgroups than this, `auto` opens hardware events once for each CPU.
const FEW_CGROUPS: usize = 4;

pub trait Trial {
    fn online_cpus(&self) -> &[u32];
    /// Opens events as one group and closes them again. An error is the reason, in a user's terms.
    fn open(&mut self, events: &[Event], rate: Option<Rate>, scope: Scope) -> Result<(), String>;
}

/// What the BPF program knows without reading a perf event.
fn known_without_perf(event: &Event) -> Option<Source> {
    match event.modifiers.levels() {
        _ if event.tracepoint.is_some() => event.tracepoint.clone().map(Source::Tracepoint),
        [true, true, _] if event.is_clock() => Some(Source::Time),
        [true, false, _] if event.is_clock() => Some(Source::PartOfTime(0)),
        [false, true, _] if event.is_clock() => Some(Source::PartOfTime(1)),
        [_, true, _] if event.is_software(abi::PERF_COUNT_SW_CONTEXT_SWITCHES) => {
            Some(Source::Switches)
        }
        _ => None,
    }
}

fn ratio(numerator: &Event, denominator: &Event) -> Option<String> {
    let name = catalogue::ratio(numerator.generic.as_ref()?, denominator.generic.as_ref()?)?;
    let levels = numerator.modifiers.levels();
    let letters =
        levels.into_iter().zip("ukh".chars()).filter_map(|(on, letter)| on.then_some(letter));
    (levels == denominator.modifiers.levels()).then(|| {
        if levels == [true; 3] { name } else { format!("{name}:{}", String::from_iter(letters)) }
    })
}

/// Gives the second and later users of a name the endings `#2`, `#3` and so on.
fn make_unique<'a>(names: impl Iterator<Item = &'a mut String>) {
    let mut uses = HashMap::new();
    for name in names {
        let uses = uses.entry(name.clone()).and_modify(|uses| *uses += 1).or_insert(1);
        if *uses > 1 {
            *name = format!("{name}#{uses}");
        }
    }
}

fn check_columns(needed: usize) -> Result<()> {
    ensure!(
        needed <= limits::COLUMNS,
        "too many events: they need {needed} perf counters, with one for each hardware group's clock, \
         and the limit is {}",
        limits::COLUMNS
    );
    Ok(())
}

struct Planner<'a, T> {
    request: &'a Request,
    trial: T,
    plan: Plan,
}

/// Counters that must run together, each with its index.
type Members = Vec<(usize, Event)>;

impl Plan {
    pub fn new(request: &Request, trial: impl Trial) -> Result<Self> {
        let plan = Self {
            selection: request.selection.clone(),
            cpus: trial.online_cpus().into(),
            pids: request.pids.clone(),
            heading: Snapshot::default(),
            sources: Vec::new(),
            groups: Vec::new(),
            cgroup_clock: None,
            samplers: Vec::new(),
            probes_branches: request.probes_branches,
            stacks: request.stacks,
            map_entries: request.map_entries,
        };
        let mut planner = Planner { request, trial, plan };
        planner.count()?;
        planner.sample()?;
        let mut plan = planner.plan;
        let mut seen = HashSet::new();
        for (counter, source) in plan.heading.counters.iter_mut().zip(&plan.sources) {
            if let Source::Tracepoint(tracepoint) = source {
                let query = tracepoint.query.clone();
                if let Some(filter) = query.filter.filter(|_| seen.contains(&counter.name)) {
                    counter.name += &format!("[{filter}]");
                }
                seen.insert(counter.name.clone());
                (counter.by, counter.histogram) = (query.by, query.histogram.unwrap_or_default());
            }
        }
        make_unique(plan.heading.counters.iter_mut().map(|counter| &mut counter.name));
        make_unique(plan.heading.ratios.iter_mut().map(|ratio| &mut ratio.name));
        make_unique(plan.heading.events.iter_mut());
        Ok(plan)
    }
}

impl<T: Trial> Planner<'_, T> {
    fn count(&mut self) -> Result<()> {
        // Trials keep descriptors, so what fits in no split between the two scopes is not tried.
        let events = self.request.counted.iter().flatten();
        let least = events.filter(|event| known_without_perf(event).is_none()).count();
        if least > 2 * limits::COLUMNS {
            return check_columns(least);
        }
        let mut together: Vec<Members> = Vec::new();
        for given in &self.request.counted {
            let mut hardware = Vec::new();
            for event in given {
                match self.add_counter(event)? {
                    Some(member) if event.hardware => hardware.push(member),
                    Some(member) => together.push(vec![member]),
                    None => {}
                }
            }
            let completes = |other: &&mut Members| match (&other[..], &hardware[..]) {
                ([(_, a)], [(_, b)]) => {
                    ratio(a, b).or(ratio(b, a)).is_some() && a.modifiers == b.modifiers
                }
                _ => false,
            };
            match together.iter_mut().find(completes) {
                Some(other_half) => other_half.append(&mut hardware),
                None if hardware.is_empty() => {}
                None => together.push(hardware),
            }
        }
        together.into_iter().try_for_each(|members| self.add_group(members))?;

        let plan = &mut self.plan;
        if plan.groups.iter().any(|group| group.timed && group.scope == Scope::Cgroup) {
            plan.cgroup_clock = Some(plan.groups.len());
            plan.groups.push(Group {
                scope: Scope::Cgroup,
                events: vec![Event::cpu_clock()],
                timed: false,
            });
        }
        check_columns(plan.columns(Scope::Cpu).max(plan.columns(Scope::Cgroup)))
    }

    /// Returns the counter if it needs a perf event.
    fn add_counter(&mut self, event: &Event) -> Result<Option<(usize, Event)>> {
        let source = known_without_perf(event);
        let opened =
            if source.is_none() { self.most_precise(event, None) } else { Ok(event.clone()) };
        match opened {
            Ok(event) => {
                let counter = snapshot::Counter {
                    name: event.name.clone(),
                    is_clock: event.is_clock(),
                    ..Default::default()
                };
                self.plan.heading.counters.push(counter);
                // `add_group` sets the source of a perf event.
                let member = source.is_none().then_some((self.plan.sources.len(), event));
                self.plan.sources.push(source.unwrap_or(Source::Time));
                Ok(member)
            }
            Err(reason) if self.request.counted_by_default => {
                self.plan
                    .heading
                    .not_measured
                    .push(NotMeasured { event: event.name.clone(), reason });
                Ok(None)
            }
            Err(reason) => bail!("cannot count {}: {reason}", event.name),
        }
    }

    fn add_group(&mut self, members: Members) -> Result<()> {
        let mut events: Vec<_> = members.iter().map(|(_, event)| event.clone()).collect();
        if members.len() > 1
            && let Err(reason) = self.trial.open(&events, None, Scope::Cpu)
        {
            if members.len() == 2 || events.iter().any(|event| event.modifiers.weak_group) {
                return members.into_iter().try_for_each(|member| self.add_group(vec![member]));
            }
            let names: Vec<_> = events.iter().map(|event| event.name.as_str()).collect();
            bail!(
                "cannot count {{{}}} as one group: {reason}; it may need more counters than the CPU has",
                names.join(",")
            );
        }
        for (numerator, above) in &members {
            let mut ratios =
                members.iter().filter_map(|(index, below)| Some((ratio(above, below)?, *index)));
            self.plan.heading.ratios.extend(ratios.next().map(|(name, denominator)| Ratio {
                name,
                numerator: *numerator as u32,
                denominator: denominator as u32,
            }));
        }
        let (group, timed) = (self.plan.groups.len(), events[0].hardware);
        for (member, (counter, _)) in members.iter().enumerate() {
            self.plan.sources[*counter] = Source::Perf { group, member };
        }
        let scope = self.scope(&events, None)?;
        events.extend(timed.then(Event::cpu_clock));
        self.plan.groups.push(Group { scope, events, timed });
        Ok(())
    }

    fn sample(&mut self) -> Result<()> {
        let by_default = self.request.sampled_by_default;
        let most = limits::SAMPLED_EVENTS;
        ensure!(self.request.sampled.len() <= most, "at most {most} events can be sampled at once");
        let mut failure = Ok(());
        for event in &self.request.sampled {
            let rate = match event.rate.unwrap_or(self.request.rate) {
                // As in perf, a tracepoint is sampled every time unless a period is given.
                Rate::Frequency(_) if event.tracepoint.is_some() => Rate::Period(1),
                rate => rate,
            };
            match self.most_precise(event, Some(rate)) {
                Ok(event) => {
                    let (event, rate) = self.with_branches(event, rate);
                    let scope = self.scope(std::slice::from_ref(&event), Some(rate))?;
                    self.plan.heading.events.push(event.name.clone());
                    let event = Event { has_stacks: self.request.stacks, ..event };
                    self.plan.samplers.push(Sampler { event, rate, scope });
                    if by_default {
                        failure = Ok(());
                        break;
                    }
                }
                Err(reason) => failure = Err(anyhow!("cannot sample {}: {reason}", event.name)),
            }
        }
        failure?;
        ensure!(
            self.request.branches.is_none()
                || self.plan.samplers.iter().any(|sampler| sampler.event.branch_types != 0),
            "no sampled event has branch records: they need a hardware event, and Intel LBR, AMD BRS or LbrExtV2, or Arm BRBE, \
             which few virtual machines have; --probe-branches measures hot branches without them"
        );
        Ok(())
    }

    /// The first way to record branches with the event that opens, or else the event as it is.
    fn with_branches(&mut self, event: Event, rate: Rate) -> (Event, Rate) {
        let filter = self.request.branches.filter(|_| event.hardware);
        let attempts =
            filter.map(|filter| filter.attempts(&event, rate, self.request.sampled_by_default));
        let opens = |(event, rate): &(Event, Rate)| {
            self.trial.open(std::slice::from_ref(event), Some(*rate), Scope::Cpu).is_ok()
        };
        attempts.into_iter().flatten().find(opens).unwrap_or((event, rate))
    }

    /// Tries the event, and finds the precision that the modifier `P` stands for.
    fn most_precise(&mut self, event: &Event, rate: Option<Rate>) -> Result<Event, String> {
        let mut trying = event.clone();
        if event.modifiers.most_precise {
            trying.modifiers.precise = 3;
        }
        loop {
            match self.trial.open(std::slice::from_ref(&trying), rate, Scope::Cpu) {
                Ok(()) => return Ok(trying),
                Err(_) if trying.modifiers.precise > event.modifiers.precise => {
                    trying.modifiers.precise -= 1
                }
                Err(reason) => return Err(reason),
            }
        }
    }

    fn scope(&mut self, events: &[Event], rate: Option<Rate>) -> Result<Scope> {
        let selection = &self.request.selection;
        let few = selection.first_named.is_some() && selection.subtrees.len() <= FEW_CGROUPS;
        let wanted = self.request.scope.unwrap_or(if few && events[0].hardware {
            Scope::Cgroup
        } else {
            Scope::Cpu
        });
        if wanted == Scope::Cgroup
            && let Err(reason) = self.trial.open(events, rate, Scope::Cgroup)
        {
            let name = &events[0].name;
            ensure!(
                self.request.scope.is_none(),
                "cannot open {name} in cgroup scope: {reason}; use `--scope cpu`"
            );
            let note = format!("hardware events are in CPU scope, not cgroup scope: {reason}");
            if !self.plan.heading.notes.contains(&note) {
                self.plan.heading.notes.push(note);
            }
            return Ok(Scope::Cpu);
        }
        Ok(wanted)
    }
}
