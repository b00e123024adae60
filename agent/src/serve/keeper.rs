//! The thread that joins cuts into intervals and saves them, so that no disk holds up the rest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot};

use super::history::History;
use crate::render::metrics::Family;
use crate::snapshot::Snapshot;
use crate::snapshot::merge::Merger;

/// Orders that may wait for the disk.
const QUEUE: usize = 16;
/// So many cuts of one interval are merged into one, as each profile makes two.
const MOST_CUTS: usize = 4;

enum Order {
    /// With whether it ends the interval.
    Add(Arc<Snapshot>, bool),
    EndInterval,
    Unsaved(oneshot::Sender<Option<Arc<Snapshot>>>),
}

#[derive(Default)]
struct Figures {
    bytes: AtomicU64,
    oldest_seconds: AtomicU64,
    failures: AtomicU64,
}

pub struct Keeper {
    orders: mpsc::Sender<Order>,
    figures: Arc<Figures>,
}

impl Keeper {
    /// With no `history`, each interval is a failure.
    pub fn start(history: Option<History>) -> Result<Self> {
        let ((orders, queue), figures) = (mpsc::channel(QUEUE), Arc::<Figures>::default());
        let shelf =
            Shelf { history, cuts: Vec::new(), is_failing: false, figures: figures.clone() };
        std::thread::Builder::new().name("history".into()).spawn(|| shelf.run(queue))?;
        Ok(Self { orders, figures })
    }

    pub fn add(&self, cut: Arc<Snapshot>, ends_interval: bool) {
        if self.orders.try_send(Order::Add(cut, ends_interval)).is_err() {
            self.figures.failures.fetch_add(1, Relaxed);
        }
    }

    /// What has been added and is in no file. Each interval that has ended has been dealt with.
    pub async fn unsaved(&self) -> Result<Option<Arc<Snapshot>>> {
        let (reply, answer) = oneshot::channel();
        let _ = self.orders.send(Order::Unsaved(reply)).await;
        answer.await.context("the history's thread has ended")
    }

    /// Returns once all that has been added is saved.
    pub async fn end_interval(&self) -> Result<()> {
        let _ = self.orders.send(Order::EndInterval).await;
        self.unsaved().await.map(drop)
    }

    pub fn write_metrics(&self, out: &mut String) {
        let family = |name, help| Family { name, help };
        let Figures { bytes, oldest_seconds, failures } = &*self.figures;
        family("agent_history_bytes", "Size of the history on disk.")
            .write_one(out, Some(bytes.load(Relaxed)));
        family(
            "agent_history_start_time_seconds",
            "When the oldest saved interval began, since 1970.",
        )
        .write_one(out, Some(oldest_seconds.load(Relaxed)).filter(|time| *time > 0));
        family(
            "agent_history_failures_total",
            "Intervals, or parts of them, that could not be saved.",
        )
        .write_one(out, Some(failures.load(Relaxed)));
    }
}

struct Shelf {
    history: Option<History>,
    /// Those of the current interval.
    cuts: Vec<Arc<Snapshot>>,
    is_failing: bool,
    figures: Arc<Figures>,
}

impl Shelf {
    fn run(mut self, mut queue: mpsc::Receiver<Order>) {
        self.history.iter_mut().for_each(|history| history.prune(0));
        self.publish();
        while let Some(order) = queue.blocking_recv() {
            match order {
                Order::Add(cut, ends_interval) => {
                    self.cuts.push(cut);
                    if ends_interval {
                        self.save();
                    } else if self.cuts.len() >= MOST_CUTS {
                        self.join();
                    }
                }
                Order::EndInterval => self.save(),
                Order::Unsaved(reply) => drop(reply.send(self.join())),
            }
        }
    }

    /// Makes one cut of them all, and returns it.
    fn join(&mut self) -> Option<Arc<Snapshot>> {
        if self.cuts.len() > 1 {
            let mut merger = Merger::default();
            let refused = self.cuts.drain(..).filter(|cut| merger.add(cut).is_err()).count();
            self.figures.failures.fetch_add(refused as u64, Relaxed);
            self.cuts.push(merger.finish().into());
        }
        self.cuts.first().cloned()
    }

    fn save(&mut self) {
        let Some(interval) = self.join() else { return };
        self.cuts.clear();
        let history = self.history.as_mut().context("there is no state directory");
        let saved = history.and_then(|history| history.save(&interval));
        self.figures.failures.fetch_add(saved.is_err().into(), Relaxed);
        match (std::mem::replace(&mut self.is_failing, saved.is_err()), saved) {
            (false, Err(error)) => {
                log::warn!("the history has stopped, and the metrics go on: {error:#}")
            }
            (true, Ok(())) => log::warn!("the history is being saved again"),
            _ => {}
        }
        self.publish();
        drop(interval);
        crate::sys::memory::trim();
    }

    fn publish(&self) {
        let Some(History { entries, bytes, .. }) = &self.history else { return };
        let oldest = entries.front().map_or(0, |entry| entry.start / 1_000_000_000);
        self.figures.oldest_seconds.store(oldest as u64, Relaxed);
        self.figures.bytes.store(*bytes, Relaxed);
    }
}
