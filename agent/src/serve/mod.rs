//! The daemon. Its loop moves a recording's updates into the metrics and the history, and touches no disk.

pub mod client;
pub mod connections;
mod cost;
pub mod export;
pub mod history;
mod keeper;
mod routes;
mod scrape;
pub mod series;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore, broadcast, watch};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout, timeout_at};

use self::connections::Gate;
use self::cost::Cost;
use self::history::History;
use self::keeper::Keeper;
use self::series::Series;
use crate::recording::{Recording, Update};
use crate::snapshot::Snapshot;
use crate::sys::clock;

/// The time between drains, each of which costs something for every cgroup that has run.
pub const TICK: Duration = Duration::from_secs(1);
/// A scrape ends the current period, so this only bounds what one period holds.
pub const PERIOD: Duration = Duration::from_secs(5);
pub const DEFAULT_SINCE: Duration = Duration::from_secs(600);
/// Counters that are this new will do for a scrape, so that clients cannot drive the drains.
const FRESH: Duration = Duration::from_millis(100);
/// Collection has stalled when there has been no drain for so long.
const STALL: Duration = Duration::from_secs(10);
/// A cut goes on without its samples once the resolver has kept it so long.
const RESOLVER_PATIENCE: Duration = Duration::from_secs(20);
const CUT_TIMEOUT: Duration = RESOLVER_PATIENCE.saturating_add(STALL);
/// After SIGTERM, for the resolver and then for the disk. The kernel needs the rest of 2 s to detach.
const LAST_WAITS: [Duration; 2] = [Duration::from_millis(1100), Duration::from_millis(1500)];
/// Profiles and snapshots at one time, for each listener.
const TURNS: usize = 4;

#[derive(Clone)]
struct Cut {
    snapshot: Arc<Snapshot>,
    /// By [`clock::now`].
    end: u64,
}

/// What the loop shares with the handlers of requests. They all run on one thread.
struct Daemon {
    state_dir: PathBuf,
    series: Mutex<Series>,
    keeper: Keeper,
    cost: Cost,
    drained: watch::Sender<Instant>,
    counted: watch::Sender<Instant>,
    cuts: broadcast::Sender<Cut>,
    wants_period: Notify,
    wants_cut: Notify,
    /// For the network and for the socket.
    turns: [Arc<Semaphore>; 2],
}

impl Daemon {
    fn series(&self) -> MutexGuard<'_, Series> {
        self.series.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_health(&self) -> Result<()> {
        let silence = self.drained.borrow().elapsed();
        ensure!(silence < STALL, "collection has stalled for {} s", silence.as_secs());
        Ok(())
    }

    /// Brings the counters up to this moment, since Prometheus takes them to be of it.
    async fn freshen(&self) {
        let mut counted = self.counted.subscribe();
        if counted.borrow().elapsed() > FRESH && self.check_health().is_ok() {
            self.wants_period.notify_one();
            let _ = timeout(Duration::from_secs(1), counted.changed()).await;
        }
    }

    /// Returns a time that the cut will reach.
    fn ask_for_cut(&self) -> u64 {
        let now = clock::now();
        self.wants_cut.notify_one();
        now
    }

    /// Waits for a cut up to this moment, and returns the source of those that follow.
    async fn cut(&self) -> Result<broadcast::Receiver<Cut>> {
        self.check_health()?;
        let (mut cuts, asked) = (self.cuts.subscribe(), self.ask_for_cut());
        let arrival = async { while !cuts.recv().await.is_ok_and(|cut| cut.end >= asked) {} };
        timeout(CUT_TIMEOUT, arrival).await.context("collection has stalled")?;
        Ok(cuts)
    }

    async fn unsaved(&self) -> Result<Option<Arc<Snapshot>>> {
        self.cut().await?;
        timeout(STALL, self.keeper.unsaved()).await.context("the history's disk does not answer")?
    }
}

pub struct Server {
    daemon: Arc<Daemon>,
    recording: Recording,
    /// By [`clock::now`], how far the cuts have come, and where the interval is to end.
    reached: u64,
    interval_end: Option<u64>,
}

impl Server {
    /// Starts to answer requests.
    pub fn start(
        recording: Recording,
        series: Series,
        (state_dir, history): (PathBuf, Option<History>),
        (listener, token): (TcpListener, Option<Arc<[u8]>>),
    ) -> Result<Self> {
        let socket = history.as_ref().map(|history| connections::bind_socket(&history.directory));
        let daemon = Arc::new(Daemon {
            state_dir,
            series: series.into(),
            keeper: Keeper::start(history)?,
            cost: Cost::new(),
            drained: watch::Sender::new(Instant::now()),
            counted: watch::Sender::new(Instant::now() - FRESH),
            cuts: broadcast::Sender::new(4 * TURNS),
            wants_period: Notify::new(),
            wants_cut: Notify::new(),
            turns: [(); 2].map(|()| Semaphore::new(TURNS).into()),
        });
        let router = routes::router(daemon.clone());
        tokio::spawn(connections::accept(listener, Gate::Network(token), router.clone()));
        match socket {
            Some(Ok(socket)) => {
                drop(tokio::spawn(connections::accept(socket, Gate::Socket, router)))
            }
            Some(Err(error)) => log::warn!(
                "cannot make the socket, so `agent snapshot` gets only saved intervals: {error}"
            ),
            None => {}
        }
        Ok(Self { daemon, reached: recording.started, recording, interval_end: None })
    }

    /// Serves until `stop` or a failure, and then saves the last interval.
    pub async fn run(mut self, interval: Duration, stop: impl Future) -> Result<()> {
        let daemon = self.daemon.clone();
        let mut intervals = interval_at(Instant::now() + interval, interval);
        intervals.set_missed_tick_behavior(MissedTickBehavior::Skip);
        tokio::pin!(stop);
        let has_failed = loop {
            tokio::select! {
                _ = &mut stop => break false,
                _ = intervals.tick() => self.end_interval()?,
                () = daemon.wants_period.notified() => self.recording.end_period()?,
                () = daemon.wants_cut.notified() => self.recording.cut()?,
                update = self.recording.updates.recv() => match update {
                    Some(update) => self.apply(update),
                    None => break true,
                },
            }
        };

        // The end of the process detaches everything, and sooner than the collector would.
        let [for_resolver, for_disk] = LAST_WAITS.map(|wait| Instant::now() + wait);
        self.end_interval()?;
        while self.interval_end.is_some()
            && let Ok(Some(update)) = timeout_at(for_resolver, self.recording.updates.recv()).await
        {
            self.apply(update);
        }
        self.add_overdue(Duration::ZERO);
        if !timeout_at(for_disk, daemon.keeper.end_interval())
            .await
            .is_ok_and(|saved| saved.is_ok())
        {
            log::warn!("the disk was too slow for the last interval to be saved");
        }
        if has_failed {
            self.recording.finish()?;
            bail!("collection has ended");
        }
        Ok(())
    }

    fn end_interval(&mut self) -> Result<()> {
        self.interval_end = Some(clock::now());
        self.recording.cut()
    }

    fn apply(&mut self, update: Update) {
        match update {
            Update::Cut(snapshot) => return self.add_cut(*snapshot),
            Update::Period { counters, .. } => {
                self.daemon.series().add(*counters, std::time::Instant::now());
                self.daemon.counted.send_replace(Instant::now());
            }
            Update::Progress { .. } => {}
        }
        self.daemon.drained.send_replace(Instant::now());
        if self.recording.updates.is_empty() {
            self.add_overdue(RESOLVER_PATIENCE);
        }
    }

    fn add_overdue(&mut self, patience: Duration) {
        while let Some(mut counters) = self.recording.take_overdue(patience) {
            counters
                .notes
                .push("some samples are late or missing, as reading symbols took too long".into());
            self.daemon.series().add_loss("late_samples", 1);
            self.add_cut(counters);
        }
    }

    fn add_cut(&mut self, snapshot: Snapshot) {
        if snapshot.duration_ns == 0 && snapshot.cgroups.is_empty() {
            return;
        }
        self.reached += snapshot.duration_ns;
        let cut = Cut { snapshot: snapshot.into(), end: self.reached };
        let ends_interval = self.interval_end.take_if(|end| cut.end >= *end).is_some();
        self.daemon.keeper.add(cut.snapshot.clone(), ends_interval);
        let _ = self.daemon.cuts.send(cut);
    }
}
