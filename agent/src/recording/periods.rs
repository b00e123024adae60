//! Sums the counters of a recording into periods.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::collect::{Collector, Interval};
use crate::snapshot::Snapshot;
use crate::snapshot::builder::Builder;
use crate::sys::clock;

/// The counters since some time, in the form of a snapshot.
pub struct Sums {
    heading: Snapshot,
    pub current: Builder,
    start: u64,
    start_unix_ns: i64,
    /// The running totals of losses at the start.
    lost: BTreeMap<String, u64>,
}

impl Sums {
    pub fn new(heading: Snapshot, start: u64) -> Self {
        let (current, start_unix_ns) = (Builder::new(heading.clone()), clock::to_unix(start));
        Self { heading, current, start, start_unix_ns, lost: BTreeMap::new() }
    }

    pub fn add(&mut self, interval: &Interval) {
        interval.counts.iter().for_each(|(path, counts)| self.current.add_counts(path, counts));
    }

    /// Ends the sums, and starts the next. `lost` has the running totals of losses.
    pub fn take(
        &mut self,
        end: u64,
        collector: &Collector,
        lost: BTreeMap<String, u64>,
    ) -> Snapshot {
        collector.live_cgroups().for_each(|path| self.current.add_counts(path, &[]));
        let next = Builder::new(self.heading.clone());
        let mut done = std::mem::replace(&mut self.current, next).finish();
        done.duration_ns = end - std::mem::replace(&mut self.start, end);
        done.start_unix_ns = self.start_unix_ns;
        // Two readings of the clocks differ a little, which must leave no gap between snapshots.
        let (expected, read) = (done.start_unix_ns + done.duration_ns as i64, clock::to_unix(end));
        let was_set = Duration::from_nanos(read.abs_diff(expected)) > Duration::from_millis(250);
        self.start_unix_ns = if was_set { read } else { expected };

        let before = std::mem::replace(&mut self.lost, lost);
        let gain = |kind, total: u64| total.saturating_sub(before.get(kind).copied().unwrap_or(0));
        done.lost.extend(self.lost.iter().map(|(kind, total)| (kind.clone(), gain(kind, *total))));
        done
    }
}

pub struct Periods {
    pub sums: Sums,
    pub trace_start: u64,
    length: Duration,
    pub due: Instant,
    /// Whether the current one is to end as soon as it can.
    pub is_over: bool,
}

impl Periods {
    pub fn new(heading: Snapshot, start: u64, length: Duration) -> Self {
        let due = Instant::now() + length - Duration::from_nanos(clock::now() - start).min(length);
        Self { sums: Sums::new(heading, start), trace_start: start, length, due, is_over: false }
    }

    pub fn add(&mut self, interval: &Interval) {
        self.sums.add(interval);
        while self.due <= Instant::now() {
            (self.due, self.is_over) = (self.due + self.length, true);
        }
    }
}
