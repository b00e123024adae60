//! Runs a collector and a resolver, each on a thread of its own, and makes a snapshot of their work.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::collect::plan::Plan;
use crate::collect::probes::Prober;
use crate::collect::{Collector, Interval};
use crate::event::branches;
use crate::resolve::records::RecordSource;
use crate::resolve::{Detail, Resolver};
use crate::snapshot::Snapshot;
use crate::snapshot::builder::Builder;
use crate::sys::clock;

/// The time between drains. Multiplexed counts are scaled over intervals of this length.
const TICK: Duration = Duration::from_millis(250);

pub enum Update {
    Progress {
        samples: u64,
    },
    /// The counters of one period, and when in the trace it ended.
    Period {
        counters: Box<Snapshot>,
        elapsed_ns: u64,
    },
}

enum Work {
    FirstSight(u32),
    Interval(Interval),
}

pub struct Recording {
    /// Closes when the snapshot is ready, or when collection has failed.
    pub updates: UnboundedReceiver<Update>,
    stop: Arc<OwnedFd>,
    thread: JoinHandle<Result<Snapshot>>,
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

impl Recording {
    /// Returns once everything is attached. With a `period`, the counters of each are an update.
    pub fn start(plan: Plan, detail: Detail, period: Option<Duration>) -> Result<Self> {
        let mut heading = plan.heading.clone();
        let implied_kinds = plan
            .samplers
            .iter()
            .map(|sampler| branches::only_kind(sampler.event.branch_types))
            .collect();
        let (mut collector, start) = Collector::start(plan)
            .map_err(|error| anyhow!("{error:#}; `agent doctor` shows what this host lacks"))?;
        let system = rustix::system::uname();
        heading.host = system.nodename().to_string_lossy().into();
        heading.kernel = system.release().to_string_lossy().into();
        heading.start_unix_ns = clock::to_unix(start);

        let ((work, queue), prober) = (mpsc::channel(), collector.prober.take());
        let (mappings, builder) = (collector.mappings(), Builder::new(heading.clone()));
        let resolver = thread::Builder::new().name("resolver".into());
        let resolver = resolver.spawn(move || {
            resolve(Resolver::new(builder, mappings, detail, implied_kinds), prober, queue)
        })?;

        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let (sender, updates) = unbounded_channel();
        let stopped = stop.clone();
        let thread = thread::Builder::new().name("collector".into()).spawn(move || {
            let periods = period.map(|length| Periods::new(heading, start, length));
            let (end, lost) = collect(collector, stopped.as_fd(), work, &sender, periods)?;
            let mut snapshot = Snapshot { duration_ns: end - start, ..join(resolver) };
            snapshot.lost.extend(lost);
            Ok(snapshot)
        })?;
        Ok(Self { updates, stop, thread })
    }

    pub fn stop(&self) -> Result<()> {
        rustix::io::write(&self.stop, &1_u64.to_ne_bytes())?;
        Ok(())
    }

    /// Waits for the snapshot, which follows [`Self::stop`].
    pub fn finish(self) -> Result<Snapshot> {
        join(self.thread)
    }
}

/// Returns the end of the last interval, and what was lost.
fn collect(
    mut collector: Collector,
    stop: BorrowedFd,
    work: mpsc::Sender<Work>,
    updates: &UnboundedSender<Update>,
    mut periods: Option<Periods>,
) -> Result<(u64, std::collections::BTreeMap<String, u64>)> {
    // A send fails only after a panic at the other end, which `join` passes on.
    let sampled = |pid| drop(work.send(Work::FirstSight(pid)));
    let mut samples = 0;
    loop {
        let due =
            periods.iter().map(|periods| periods.due).fold(Instant::now() + TICK, Instant::min);
        let stopped = collector.wait(due, stop, sampled)?;
        if stopped {
            collector.stop_sampling();
        }
        let interval = collector.drain(sampled)?;
        samples += interval.samples.iter().map(|(_, _, sum)| sum.hits).sum::<u64>();
        let period =
            periods.as_mut().and_then(|periods| periods.add(&interval, &collector, stopped));
        let _ = updates.send(period.unwrap_or(Update::Progress { samples }));
        let end = interval.end;
        let _ = work.send(Work::Interval(interval));
        if stopped {
            // The resolver can finish while the programs are detached.
            drop(work);
            return Ok((end, collector.lost()));
        }
    }
}

fn resolve(
    mut resolver: Resolver<impl RecordSource>,
    mut prober: Option<Prober>,
    queue: mpsc::Receiver<Work>,
) -> Snapshot {
    for work in queue {
        match work {
            Work::FirstSight(pid) => resolver.first_sight(pid),
            Work::Interval(Interval { end, counts, samples, branches, tallies }) => {
                tallies
                    .into_iter()
                    .for_each(|(path, tally)| resolver.builder.add_tally(&path, tally));
                counts.iter().for_each(|(path, counts)| resolver.builder.add_counts(path, counts));
                let targets = resolver.add(samples, branches, end);
                prober
                    .iter_mut()
                    .zip([targets])
                    .for_each(|(prober, targets)| prober.burst(targets));
            }
        }
    }
    resolver.finish().finish()
}

/// Sums intervals into the periods of `-I`.
struct Periods {
    heading: Snapshot,
    current: Builder,
    trace_start: u64,
    start: u64,
    length: Duration,
    due: Instant,
}

impl Periods {
    fn new(heading: Snapshot, start: u64, length: Duration) -> Self {
        let due = Instant::now() + length - Duration::from_nanos(clock::now() - start).min(length);
        Self {
            current: Builder::new(heading.clone()),
            heading,
            trace_start: start,
            start,
            length,
            due,
        }
    }

    fn add(&mut self, interval: &Interval, collector: &Collector, is_last: bool) -> Option<Update> {
        interval.counts.iter().for_each(|(path, counts)| self.current.add_counts(path, counts));
        if Instant::now() < self.due && !is_last {
            return None;
        }
        while self.due <= Instant::now() {
            self.due += self.length;
        }
        let mut done = std::mem::replace(&mut self.current, Builder::new(self.heading.clone()));
        collector.live_cgroups().for_each(|path| done.add_counts(path, &[]));
        let duration_ns = interval.end - std::mem::replace(&mut self.start, interval.end);
        let counters = Box::new(Snapshot { duration_ns, ..done.finish() });
        Some(Update::Period { counters, elapsed_ns: interval.end - self.trace_start })
    }
}
