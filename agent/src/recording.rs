//! Runs a collector and a resolver, each on a thread of its own, and makes a snapshot of their work.
//!
//! Counters stay with the collector, so nothing that happens to the resolver can cost any of them.

mod backlog;
mod periods;

use std::os::fd::{AsFd, OwnedFd};
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use self::backlog::Backlog;
use self::periods::{Periods, Sums};
use crate::cgroup::pods::Pods;
use crate::collect::plan::Plan;
use crate::collect::probes::Prober;
use crate::collect::{Collector, Interval};
use crate::event::branches;
use crate::resolve::reader::Reader;
use crate::resolve::records::RecordSource;
use crate::resolve::{Detail, Resolver};
use crate::snapshot::Snapshot;
use crate::snapshot::builder::Builder;
use crate::sys::clock;

/// The usual time between drains. Multiplexed counts are scaled over each.
pub const TICK: Duration = Duration::from_millis(250);
/// While so many updates are unread, the current period goes on.
const MOST_UPDATES: usize = 256;

pub enum Update {
    Progress {
        samples: u64,
    },
    /// The counters and losses of one period, and when in the trace it ended. It has every cgroup
    /// that exists or ran, and does not wait for the resolver.
    Period {
        counters: Box<Snapshot>,
        elapsed_ns: u64,
    },
    /// All that has happened since the last one, in answer to [`Recording::cut`].
    Cut(Box<Snapshot>),
}

enum Work {
    FirstSight(u32),
    Interval(Interval),
    /// Its counters are in the backlog.
    Cut {
        end: u64,
        is_last: bool,
        detail: Option<Detail>,
    },
}

/// What the threads share. A write to `wake` makes the collector's look at what it is asked for.
struct Shared {
    wake: OwnedFd,
    stop: AtomicBool,
    cut: AtomicBool,
    end_period: AtomicBool,
    detail: Mutex<Option<Detail>>,
    heading: Snapshot,
    has_stacks: bool,
    tick: Duration,
    backlog: Backlog,
    pods: Arc<Pods>,
}

pub struct Recording {
    /// Closes when the snapshot is ready, or when collection has failed.
    pub updates: Receiver<Update>,
    /// By [`clock::now`]. Each cut starts where the last one ended.
    pub started: u64,
    shared: Arc<Shared>,
    thread: JoinHandle<Result<Snapshot>>,
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

impl Recording {
    /// Returns once everything is attached. With a `period`, the counters of each are an update.
    pub fn start(
        plan: Plan,
        detail: Detail,
        tick: Duration,
        period: Option<Duration>,
    ) -> Result<Self> {
        let (mut heading, has_stacks) = (plan.heading.clone(), plan.stacks);
        let implied_kinds = plan
            .samplers
            .iter()
            .map(|sampler| branches::only_kind(sampler.event.branch_types))
            .collect();
        let pods = Pods::follow(&plan.selection.pod_logs)?;
        // Its process starts while the programs are loaded.
        let reader = Reader::with_process(!heading.events.is_empty());
        let (mut collector, start) = Collector::start(plan)?;
        let system = rustix::system::uname();
        heading.host = system.nodename().to_string_lossy().into();
        heading.kernel = system.release().to_string_lossy().into();
        let shared = Arc::new(Shared {
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            stop: false.into(),
            cut: false.into(),
            end_period: false.into(),
            detail: None.into(),
            heading,
            has_stacks,
            tick,
            backlog: Backlog::default(),
            pods,
        });

        let (sender, updates) = channel(MOST_UPDATES);
        let ((work, queue), prober) = (mpsc::channel(), collector.prober.take());
        let (mappings, given, cuts) = (collector.mappings(), shared.clone(), sender.clone());
        let resolver = thread::Builder::new().name("resolver".into()).spawn(move || {
            let builder = Builder::new(given.heading.clone());
            let resolver = Resolver::new(builder, mappings, reader, detail, implied_kinds);
            resolve(resolver, prober, queue, &given, &cuts)
        })?;

        let given = shared.clone();
        let thread = thread::Builder::new().name("collector".into()).spawn(move || {
            let periods = period.map(|length| Periods::new(given.heading.clone(), start, length));
            collect(collector, start, &given, work, &sender, periods)?;
            Ok(join(resolver))
        })?;
        Ok(Self { updates, started: start, shared, thread })
    }

    fn order(&self, flag: &AtomicBool) -> Result<()> {
        flag.store(true, SeqCst);
        rustix::io::write(&self.shared.wake, &1_u64.to_ne_bytes())?;
        Ok(())
    }

    /// Asks for an [`Update::Cut`] up to this moment. Requests that come together get one answer.
    pub fn cut(&self) -> Result<()> {
        self.order(&self.shared.cut)
    }

    /// The counters of a cut that has waited this long for the resolver. If the resolver ever gets
    /// to that cut, it answers with the samples alone, in a snapshot that has no duration.
    pub fn take_overdue(&self, patience: Duration) -> Option<Snapshot> {
        let time = clock::now().saturating_sub(patience.as_nanos() as u64);
        let mut counters = self.shared.backlog.take_cut(time)?;
        self.shared.pods.name(&mut counters);
        Some(counters)
    }

    /// Asks for an [`Update::Period`] up to this moment.
    pub fn end_period(&self) -> Result<()> {
        self.order(&self.shared.end_period)
    }

    /// Changes which functions get their lines, from the next cut on.
    pub fn set_detail(&self, detail: Detail) {
        *self.shared.detail.lock().expect("no holder panics") = Some(detail);
    }

    pub fn stop(&self) -> Result<()> {
        self.order(&self.shared.stop)
    }

    /// Waits for what has happened since the last cut, which follows [`Self::stop`].
    pub fn finish(self) -> Result<Snapshot> {
        drop(self.updates);
        join(self.thread)
    }
}

fn collect(
    mut collector: Collector,
    start: u64,
    shared: &Shared,
    work: mpsc::Sender<Work>,
    updates: &Sender<Update>,
    mut periods: Option<Periods>,
) -> Result<()> {
    let sampled = |pid| {
        if shared.backlog.enter(1) {
            let _ = work.send(Work::FirstSight(pid));
        }
    };
    let (mut sums, mut samples, mut dropped) = (Sums::new(shared.heading.clone(), start), 0, 0);
    loop {
        let due = periods
            .iter()
            .map(|periods| periods.due)
            .fold(Instant::now() + shared.tick, Instant::min);
        if collector.wait(due, shared.wake.as_fd(), sampled)? {
            rustix::io::read(&shared.wake, &mut [0; 8])?;
        }
        let (is_last, is_cut) = (shared.stop.load(SeqCst), shared.cut.swap(false, SeqCst));
        let ends_period = shared.end_period.swap(false, SeqCst) || is_last;
        if is_last {
            collector.stop_sampling();
        }
        let mut interval = collector.drain(sampled)?;
        let end = interval.end;
        let hits = interval.samples.iter().map(|(_, _, sum)| sum.hits).sum::<u64>();
        samples += hits;
        sums.add(&interval);
        periods.iter_mut().for_each(|periods| periods.add(&interval));
        for (path, tally) in std::mem::take(&mut interval.tallies) {
            sums.current.add_tally(&path, tally);
        }
        interval.counts = Vec::new();
        if !shared.backlog.enter(backlog::weight(&interval)) {
            dropped += hits;
        } else if work.send(Work::Interval(interval)).is_err() {
            // The resolver has panicked, which `join` passes on.
            return Ok(());
        }

        let lost = || collector.lost().into_iter().chain([("backlog".into(), dropped)]).collect();
        if is_last || is_cut {
            shared.backlog.add_cut(end, sums.take(end, &collector, lost()));
            let detail = shared.detail.lock().expect("no holder panics").take();
            let _ = work.send(Work::Cut { end, is_last, detail });
        }
        periods.iter_mut().for_each(|periods| periods.is_over |= ends_period);
        let room = updates.try_reserve().ok();
        let over = periods.as_mut().filter(|it| it.is_over && (room.is_some() || is_last));
        let update = over.map_or(Update::Progress { samples }, |periods| {
            periods.is_over = false;
            let mut counters = Box::new(periods.sums.take(end, &collector, lost()));
            shared.pods.name(&mut counters);
            Update::Period { counters, elapsed_ns: end - periods.trace_start }
        });
        match room {
            Some(room) => room.send(update),
            None if is_last => drop(updates.blocking_send(update)),
            None => {}
        }
        if is_last {
            // The resolver can finish while the programs are detached.
            return Ok(());
        }
    }
}

fn resolve(
    mut resolver: Resolver<impl RecordSource>,
    mut prober: Option<Prober>,
    queue: mpsc::Receiver<Work>,
    shared: &Shared,
    cuts: &Sender<Update>,
) -> Snapshot {
    for work in queue {
        match work {
            Work::FirstSight(pid) => {
                shared.backlog.leave(1);
                resolver.first_sight(pid);
            }
            Work::Interval(interval) => {
                shared.backlog.leave(backlog::weight(&interval));
                let Interval { end, samples, stacks, branches, .. } = interval;
                let targets = resolver.add(samples, stacks, branches, end);
                if let Some(prober) = &mut prober {
                    prober.burst(targets);
                }
            }
            Work::Cut { end, is_last, detail } => {
                detail.into_iter().for_each(|detail| resolver.detail = detail);
                let mut samples = resolver.cut(Builder::new(shared.heading.clone()));
                if shared.has_stacks {
                    samples.mark_lost_stacks();
                }
                shared.pods.refresh();
                let counters = shared.backlog.take_cut(end).unwrap_or_else(|| Snapshot {
                    start_unix_ns: clock::to_unix(end),
                    ..Snapshot::default()
                });
                let mut snapshot = with_counters(samples, counters);
                shared.pods.name(&mut snapshot);
                shared.pods.forget(end);
                if is_last {
                    return snapshot;
                }
                let _ = cuts.blocking_send(Update::Cut(snapshot.into()));
            }
        }
    }
    // Collection has failed, and says why.
    Snapshot::default()
}

fn with_counters(mut samples: Builder, counters: Snapshot) -> Snapshot {
    let Snapshot { start_unix_ns, duration_ns, cgroups, tallies, lost, .. } = counters;
    cgroups.iter().for_each(|cgroup| samples.add_counts(&cgroup.path, &cgroup.counts));
    for tally in tallies {
        samples.add_tally(&cgroups[tally.cgroup as usize].path, tally);
    }
    samples.snapshot.lost.extend(lost);
    Snapshot { start_unix_ns, duration_ns, ..samples.finish() }
}
