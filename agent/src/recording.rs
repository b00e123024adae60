//! Runs a collector and a resolver, each on a thread of its own, and makes a snapshot of their work.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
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
    Cut(Cut),
}

/// What the collector knows of a snapshot that ends.
struct Cut {
    start: u64,
    end: u64,
    lost: BTreeMap<String, u64>,
    /// The cgroups that exist, which the next snapshot starts with.
    live: Vec<Arc<str>>,
    is_last: bool,
}

/// What the collector's thread has been asked for. A write to `wake` makes it look.
struct Orders {
    wake: OwnedFd,
    stop: AtomicBool,
    cut: AtomicBool,
}

pub struct Recording {
    /// Closes when the snapshot is ready, or when collection has failed.
    pub updates: UnboundedReceiver<Update>,
    orders: Arc<Orders>,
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
        let (mut collector, start) = Collector::start(plan)?;
        let system = rustix::system::uname();
        heading.host = system.nodename().to_string_lossy().into();
        heading.kernel = system.release().to_string_lossy().into();

        let (sender, updates) = unbounded_channel();
        let ((work, queue), prober) = (mpsc::channel(), collector.prober.take());
        let (mappings, empty, cuts) = (collector.mappings(), heading.clone(), sender.clone());
        let resolver = thread::Builder::new().name("resolver".into()).spawn(move || {
            let builder = Builder::new(empty.clone());
            let resolver = Resolver::new(builder, mappings, detail, implied_kinds);
            resolve(resolver, prober, queue, &empty, &cuts)
        })?;

        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let orders = Arc::new(Orders { wake, stop: false.into(), cut: false.into() });
        let given = orders.clone();
        let thread = thread::Builder::new().name("collector".into()).spawn(move || {
            let periods = period.map(|length| Periods::new(heading, start, length));
            collect(collector, start, &given, work, &sender, periods)?;
            Ok(join(resolver))
        })?;
        Ok(Self { updates, orders, thread })
    }

    fn order(&self, flag: &AtomicBool) -> Result<()> {
        flag.store(true, SeqCst);
        rustix::io::write(&self.orders.wake, &1_u64.to_ne_bytes())?;
        Ok(())
    }

    /// Asks for an [`Update::Cut`] up to this moment. Requests that come together get one answer.
    pub fn cut(&self) -> Result<()> {
        self.order(&self.orders.cut)
    }

    pub fn stop(&self) -> Result<()> {
        self.order(&self.orders.stop)
    }

    /// Waits for what has happened since the last cut, which follows [`Self::stop`].
    pub fn finish(self) -> Result<Snapshot> {
        join(self.thread)
    }
}

/// Turns the collector's running totals of losses into what is new.
#[derive(Default)]
struct Losses(BTreeMap<String, u64>);

impl Losses {
    fn take(&mut self, collector: &Collector) -> BTreeMap<String, u64> {
        let before = std::mem::replace(&mut self.0, collector.lost());
        let gain = |kind, total: u64| total.saturating_sub(before.get(kind).copied().unwrap_or(0));
        self.0.iter().map(|(kind, total)| (kind.clone(), gain(kind, *total))).collect()
    }
}

fn collect(
    mut collector: Collector,
    mut start: u64,
    orders: &Orders,
    work: mpsc::Sender<Work>,
    updates: &UnboundedSender<Update>,
    mut periods: Option<Periods>,
) -> Result<()> {
    // A send fails only after a panic at the other end, which `join` passes on.
    let sampled = |pid| drop(work.send(Work::FirstSight(pid)));
    let (mut samples, mut losses) = (0, Losses::default());
    loop {
        let due =
            periods.iter().map(|periods| periods.due).fold(Instant::now() + TICK, Instant::min);
        if collector.wait(due, orders.wake.as_fd(), sampled)? {
            rustix::io::read(&orders.wake, &mut [0; 8])?;
        }
        let (is_last, is_cut) = (orders.stop.load(SeqCst), orders.cut.swap(false, SeqCst));
        if is_last {
            collector.stop_sampling();
        }
        let interval = collector.drain(sampled)?;
        samples += interval.samples.iter().map(|(_, _, sum)| sum.hits).sum::<u64>();
        let period =
            periods.as_mut().and_then(|periods| periods.add(&interval, &collector, is_last));
        let _ = updates.send(period.unwrap_or(Update::Progress { samples }));
        let end = interval.end;
        let _ = work.send(Work::Interval(interval));
        if is_last || is_cut {
            let (start, lost) = (std::mem::replace(&mut start, end), losses.take(&collector));
            let live = collector.live_cgroups().cloned().collect();
            let _ = work.send(Work::Cut(Cut { start, end, lost, live, is_last }));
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
    heading: &Snapshot,
    cuts: &UnboundedSender<Update>,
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
                if let Some(prober) = &mut prober {
                    prober.burst(targets);
                }
            }
            Work::Cut(Cut { start, end, lost, live, is_last }) => {
                let mut snapshot = resolver.cut(Builder::new(heading.clone())).finish();
                (snapshot.start_unix_ns, snapshot.duration_ns) =
                    (clock::to_unix(start), end - start);
                snapshot.lost.extend(lost);
                if is_last {
                    return snapshot;
                }
                let _ = cuts.send(Update::Cut(snapshot.into()));
                live.iter().for_each(|path| resolver.builder.add_counts(path, &[]));
            }
        }
    }
    // Collection has failed, and says why.
    Snapshot::default()
}

/// Sums intervals into the periods of `-I`.
struct Periods {
    heading: Snapshot,
    current: Builder,
    trace_start: u64,
    start: u64,
    length: Duration,
    due: Instant,
    losses: Losses,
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
            losses: Losses::default(),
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
        let counters =
            Box::new(Snapshot { duration_ns, lost: self.losses.take(collector), ..done.finish() });
        Some(Update::Period { counters, elapsed_ns: interval.end - self.trace_start })
    }
}
