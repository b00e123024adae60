//! Names for code that was generated at run time, from each runtime's `/tmp/perf-PID.map`.
//!
//! The JVM writes its map only when it is asked to, or at its exit. So an address that has no name
//! yet gets a ticket for its place, which is exchanged when the process or the snapshot ends.

mod map;
mod runtime;

use foldhash::HashMap;

use self::runtime::{NO_MAP, Runtime};
use super::code::End;
use super::files::{Binding, Files};
use super::process;
use super::spaces::Spaces;
use crate::snapshot::Place;
use crate::snapshot::builder::Builder;
use crate::sys::clock;

/// In all maps together. Each takes about 80 bytes.
const MOST_ENTRIES: usize = 250_000;
const MOST_TICKETS: usize = 250_000;
/// The mark of an offset that is the number of a ticket. No offset in a mapping has it.
const TICKET: u64 = 1 << 63;
const UNNAMED: &str = "[anonymous]";

#[derive(Default)]
pub struct Jit {
    /// By pid, oldest first.
    runtimes: HashMap<u32, Vec<Runtime>>,
    /// What each ticket stands for.
    tickets: Vec<Place>,
    entries: usize,
}

fn update(runtime: &mut Runtime, entries: &mut usize) {
    *entries -= runtime.weight();
    runtime.update(MOST_ENTRIES.saturating_sub(*entries));
    *entries += runtime.weight();
}

/// Gives the tickets of `runtime` the names that its map has by now.
fn settle(runtime: &mut Runtime, tickets: &mut [Place], builder: &mut Builder) {
    let Some(generated) = &mut runtime.generated else { return };
    let waiting = std::mem::take(&mut generated.waiting);
    for (address, ticket) in waiting {
        // A line that took another's place is of later code.
        tickets[ticket] = generated.place(builder, address, 0).unwrap_or_else(|| {
            End::unnamed(builder, UNNAMED, generated.why_unnamed(), tickets[ticket].offset).place
        });
    }
}

impl Jit {
    /// Learns where a process would have its map, since it may soon be gone.
    pub fn meet(&mut self, pid: u32, spaces: &Spaces<Binding>, files: &mut Files) -> Option<()> {
        let began = spaces.began(pid).or_else(|| process::started(pid))?;
        let last = self.runtimes.get_mut(&pid).and_then(|runtimes| runtimes.last_mut());
        if let Some(last) = last {
            (began > last.began).then_some(())?;
            last.ended = spaces.ended(pid, last.began).or(last.ended).or(Some(began));
        }
        let root = files.root_of(pid, &process::directory(pid)?)?;
        let runtime = Runtime::new(pid, process::identity(pid)?, root, began);
        self.runtimes.entry(pid).or_default().push(runtime);
        Some(())
    }

    /// The place of what has been at `address` since `first`. `offset` stands for it without a name.
    pub fn end(
        &mut self,
        builder: &mut Builder,
        spaces: &Spaces<Binding>,
        (pid, address, first): (u32, u64, u64),
        offset: u64,
    ) -> End {
        let runtimes = self.runtimes.get_mut(&pid).into_iter().flatten();
        let Some(runtime) = runtimes.rev().find(|runtime| runtime.began <= first) else {
            return End::unnamed(builder, UNNAMED, NO_MAP, offset);
        };
        if runtime.generated.as_ref().is_none_or(|generated| !generated.is_current) {
            runtime.ended = runtime.ended.or_else(|| ended(pid, runtime.began, spaces));
            update(runtime, &mut self.entries);
        }
        let is_its_own = runtime.ended.is_none_or(|ended| first <= ended);
        let Some(generated) = runtime.generated.as_mut().filter(|_| is_its_own) else {
            return End::unnamed(builder, UNNAMED, NO_MAP, offset);
        };
        let has_ticket =
            self.tickets.len() < MOST_TICKETS || generated.waiting.contains_key(&address);
        if !(has_ticket && generated.is_dump())
            && let Some(place) = generated.place(builder, address, clock::to_unix(first))
        {
            return End { place, instruction: None };
        }
        let unnamed = End::unnamed(builder, UNNAMED, generated.why_unnamed(), offset);
        if !has_ticket {
            return unnamed;
        }
        let ticket = *generated.waiting.entry(address).or_insert_with(|| {
            self.tickets.push(unnamed.place);
            self.tickets.len() - 1
        });
        End::in_object(unnamed.place.object, TICKET | ticket as u64)
    }

    /// Ends an interval, and lets go of the processes that had ended by its `end`. Only a sweep asks
    /// the kernel about those that have neither a record of their end nor generated code.
    pub fn release(
        &mut self,
        builder: &mut Builder,
        spaces: &Spaces<Binding>,
        end: u64,
        is_sweep: bool,
    ) {
        for (&pid, runtimes) in &mut self.runtimes {
            runtimes.retain_mut(|runtime| {
                if is_sweep
                    || runtime.generated.is_some()
                    || spaces.ended(pid, runtime.began).is_some()
                {
                    runtime.ended = runtime.ended.or_else(|| ended(pid, runtime.began, spaces));
                }
                let stays = runtime.ended.is_none_or(|ended| ended >= end);
                let Some(generated) = &mut runtime.generated else { return stays };
                generated.is_current = false;
                if !stays {
                    update(runtime, &mut self.entries);
                    settle(runtime, &mut self.tickets, builder);
                    self.entries -= runtime.weight();
                }
                stays
            });
        }
        self.runtimes.retain(|_, runtimes| !runtimes.is_empty());
    }

    /// Exchanges every ticket in `builder`, to which no more is added.
    pub fn finish(&mut self, builder: &mut Builder) {
        for runtime in self.runtimes.values_mut().flatten() {
            if runtime.generated.as_ref().is_some_and(|it| !it.waiting.is_empty()) {
                update(runtime, &mut self.entries);
                settle(runtime, &mut self.tickets, builder);
            }
            runtime.generated.iter_mut().for_each(|it| it.functions = Default::default());
        }
        let tickets = std::mem::take(&mut self.tickets);
        let is_anonymous: Vec<_> =
            builder.snapshot.objects.iter().map(|object| object.path == UNNAMED).collect();
        if !tickets.is_empty() {
            builder.move_places(|place| {
                let ticket = tickets.get((place.offset ^ TICKET) as usize);
                *ticket.filter(|_| is_anonymous[place.object as usize]).unwrap_or(&place)
            });
        }
    }
}

/// When the run of a program that `began` was over.
fn ended(pid: u32, began: u64, spaces: &Spaces<Binding>) -> Option<u64> {
    match spaces.ended(pid, began) {
        // Other threads may outlive the main one.
        Some(_) if spaces.began(pid) <= Some(began) && process::directory(pid).is_some() => None,
        // The record may have been lost.
        None if !process::is_alive(pid) => Some(clock::now()),
        ended => ended,
    }
}
