//! What waits for the resolver, which a file system that hangs can hold up for ever.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::collect::Interval;
use crate::snapshot::Snapshot;

/// Samples, branches and processes that may wait.
const MOST_WAITING: usize = 1 << 20;
/// What an interval weighs at least, so that an hour of nearly empty ones is enough.
const LIGHTEST_INTERVAL: usize = 64;

#[derive(Default)]
pub struct Backlog {
    waiting: AtomicUsize,
    /// The counters of each cut that has not been answered, with the time of its end.
    cuts: Mutex<VecDeque<(u64, Snapshot)>>,
}

pub fn weight(interval: &Interval) -> usize {
    (interval.samples.len() + interval.stacks.len() + interval.branches.len())
        .max(LIGHTEST_INTERVAL)
}

impl Backlog {
    /// Returns whether there was room.
    pub fn enter(&self, weight: usize) -> bool {
        let add = |waiting| (waiting < MOST_WAITING).then_some(waiting + weight);
        self.waiting.fetch_update(SeqCst, SeqCst, add).is_ok()
    }

    pub fn leave(&self, weight: usize) {
        self.waiting.fetch_sub(weight, SeqCst);
    }

    fn cuts(&self) -> MutexGuard<'_, VecDeque<(u64, Snapshot)>> {
        self.cuts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add_cut(&self, end: u64, counters: Snapshot) {
        self.cuts().push_back((end, counters));
    }

    /// The counters of the oldest cut, if it ended by `time`.
    pub fn take_cut(&self, time: u64) -> Option<Snapshot> {
        self.cuts().pop_front_if(|(end, _)| *end <= time).map(|(_, counters)| counters)
    }
}
