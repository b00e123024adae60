//! The counters of each cgroup since the daemon's start, as Prometheus sees them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use crate::analysis::counters::not_measured;
use crate::render::metrics::{Family, cgroup_labels, labels, seconds};
use crate::snapshot::{Cgroup, Count, Pod, Snapshot};

/// No path is like it, since each starts with a slash.
const OVERFLOW: &str = "[overflow]";
/// A tenant can nest cgroups without end, and the path is in each of their series.
const LONGEST_PATH: usize = 1024;
/// The scrapes that show the final counts of a removed cgroup.
const LAST_SCRAPES: u64 = 3;
/// When nobody scrapes, a removed cgroup goes after lingering so many times over.
const UNSCRAPED_LINGERS: u32 = 5;

/// With whether each is for the clocks.
pub const FAMILIES: [(Family, bool); 2] = [
    (
        Family {
            name: "agent_cgroup_cpu_seconds_total",
            help: "CPU time of a cgroup's own tasks, without those of its descendants.",
        },
        true,
    ),
    (
        Family {
            name: "agent_cgroup_events_total",
            help: "Events of a cgroup's own tasks, without those of its descendants.",
        },
        false,
    ),
];

struct Row {
    labels: String,
    pod: Option<Pod>,
    /// Each value is the sum of the periods' estimates, so it never decreases.
    counts: Vec<Count>,
    /// The number of the last period that had the cgroup.
    period: u64,
    /// When the cgroup was found to be gone, and the number of scrapes until then.
    removed: Option<(Instant, u64)>,
}

pub struct Series {
    /// The losses so far, and one cgroup with the sum of all.
    totals: Snapshot,
    /// The label of each counter.
    events: Vec<String>,
    rows: BTreeMap<String, Row>,
    most_rows: usize,
    linger: Duration,
    /// The cgroups of the last period that had no row, and how many have joined them.
    overflowing: HashSet<String>,
    overflowed: u64,
    periods: u64,
    pub scrapes: u64,
}

fn add(sums: &mut [Count], counts: &[Count]) {
    sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count.settled());
}

impl Row {
    fn new(cgroup: &Cgroup) -> Self {
        let (labels, counts) = (cgroup_labels(cgroup), vec![Count::default(); cgroup.counts.len()]);
        Self { labels, pod: cgroup.pod.clone(), counts, period: 0, removed: None }
    }
}

impl Series {
    pub fn new(heading: Snapshot, most_series: usize, linger: Duration) -> Self {
        let counts = vec![Count::default(); heading.counters.len()];
        Self {
            events: heading.counters.iter().map(|it| labels(&[("event", &it.name)])).collect(),
            rows: BTreeMap::new(),
            // One row is kept free for the overflow.
            most_rows: (most_series / counts.len().max(1)).saturating_sub(1),
            linger,
            overflowing: HashSet::default(),
            overflowed: 0,
            periods: 0,
            scrapes: 0,
            totals: Snapshot { cgroups: vec![Cgroup { counts, ..Cgroup::default() }], ..heading },
        }
    }

    pub fn add_loss(&mut self, kind: &str, number: u64) {
        *self.totals.lost.entry(kind.into()).or_default() += number;
    }

    /// `period` has every cgroup that exists or ran.
    pub fn add(&mut self, period: Snapshot, now: Instant) {
        self.periods += 1;
        period.lost.iter().for_each(|(kind, number)| self.add_loss(kind, *number));
        let (overflowing, mut cgroups) = (std::mem::take(&mut self.overflowing), period.cgroups);
        // When room is short, those that ran come first.
        cgroups.sort_by_key(|cgroup| cgroup.counts.iter().all(|count| count.enabled_ns == 0));
        let mut rows = self.rows.len() - usize::from(self.rows.contains_key(OVERFLOW));
        for mut cgroup in cgroups {
            add(&mut self.totals.cgroups[0].counts, &cgroup.counts);
            let row = match self.rows.get_mut(&cgroup.path) {
                Some(row) => row,
                None => {
                    if rows < self.most_rows && cgroup.path.len() <= LONGEST_PATH {
                        rows += 1;
                    } else {
                        self.overflowed += u64::from(!overflowing.contains(&cgroup.path));
                        self.overflowing
                            .insert(std::mem::replace(&mut cgroup.path, OVERFLOW.into()));
                        cgroup.pod = None;
                    }
                    self.rows.entry(cgroup.path.clone()).or_insert_with(|| Row::new(&cgroup))
                }
            };
            add(&mut row.counts, &cgroup.counts);
            (row.period, row.removed) = (self.periods, None);
            // The kubelet makes a container's log link after its cgroup.
            if row.pod < cgroup.pod {
                (row.labels, row.pod) = (cgroup_labels(&cgroup), cgroup.pod);
            }
        }
        self.rows.retain(|_, row| {
            if row.period == self.periods {
                return true;
            }
            let (since, scrapes) = *row.removed.get_or_insert((now, self.scrapes));
            let was_seen = self.scrapes - scrapes >= LAST_SCRAPES;
            now - since < self.linger * if was_seen { 1 } else { UNSCRAPED_LINGERS }
        });
    }

    /// Writes the series of the cgroups after the path `after`, until `out` has `size` bytes.
    ///
    /// Returns the path to go on after, unless it has reached the end.
    pub fn write_some(
        &self,
        out: &mut String,
        (family, clocks): (Family, bool),
        after: &str,
        size: usize,
    ) -> Option<String> {
        for (path, row) in self.rows.range::<str, _>((Bound::Excluded(after), Bound::Unbounded)) {
            for ((counter, event), count) in
                self.totals.counters.iter().zip(&self.events).zip(&row.counts)
            {
                // A cgroup that ran, but never while the event held a counter, has no number.
                if counter.is_clock == clocks && count.estimate().is_some() {
                    match clocks {
                        true => {
                            family.write_series(out, &[&row.labels, event], seconds(count.value))
                        }
                        false => family.write_series(out, &[&row.labels, event], count.value),
                    }
                }
            }
            if out.len() >= size {
                return Some(path.clone());
            }
        }
        None
    }

    /// What tells how far the cgroups' series can be trusted.
    pub fn write_summary(&self, out: &mut String) {
        let family = |name, help| Family { name, help };
        let missing = not_measured(&self.totals).into_iter();
        family(
            "agent_event_unavailable",
            "1 for each event that is not measured, with the reason.",
        )
        .write_all(
            out,
            missing.map(|it| (labels(&[("event", &it.event), ("reason", &it.reason)]), 1)),
        );
        let sums = self.events.iter().cloned().zip(&self.totals.cgroups[0].counts);
        family(
            "agent_event_enabled_seconds_total",
            "CPU time in which an event was to be counted.",
        )
        .write_all(out, sums.clone().map(|(event, sum)| (event, seconds(sum.enabled_ns))));
        family("agent_event_running_seconds_total", "CPU time in which an event held a counter.")
            .write_all(out, sums.map(|(event, sum)| (event, seconds(sum.running_ns))));
        // `map_full` is the sum of other kinds.
        let lost = self.totals.lost.iter().filter(|(kind, _)| *kind != "map_full");
        family("agent_lost_total", "What the agent has dropped, by kind.")
            .write_all(out, lost.map(|(kind, number)| (labels(&[("kind", kind)]), number)));
        family("agent_cgroups", "Cgroups that have series.").write_one(out, Some(self.rows.len()));
        family("agent_overflow_cgroups", "Cgroups that are summed under the overflow's label now.")
            .write_one(out, Some(self.overflowing.len()));
        family("agent_overflowed_cgroups_total", "Cgroups that got no series of their own.")
            .write_one(out, Some(self.overflowed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::Counter;

    const LINGER: Duration = Duration::from_secs(60);

    fn series() -> Series {
        let counters = vec![Counter { name: "cycles".into(), ..Counter::default() }];
        Series::new(Snapshot { counters, ..Snapshot::default() }, 10, LINGER)
    }

    fn period(count: Option<Count>) -> Snapshot {
        let cgroup = |count| Cgroup { path: "/a".into(), counts: vec![count], pod: None };
        Snapshot { cgroups: count.into_iter().map(cgroup).collect(), ..Snapshot::default() }
    }

    fn value(series: &Series) -> Option<u64> {
        let mut page = String::new();
        series.write_some(&mut page, FAMILIES[1], "", usize::MAX);
        Some(page.trim().rsplit_once(' ')?.1.parse().unwrap())
    }

    #[test]
    fn a_period_without_a_counter_makes_no_zero_no_spike_and_no_decrease() {
        let (mut series, blind) = (series(), Count::interval(0, 100, 0));
        let periods = [blind, Count::interval(50, 100, 50), blind, Count::interval(1, 100, 100)];
        let values = periods.map(|count| {
            series.add(period(Some(count)), Instant::now());
            value(&series)
        });
        assert_eq!(values, [None, Some(100), Some(100), Some(101)]);
    }

    #[test]
    fn a_removed_cgroup_stays_for_the_time_and_for_the_scrapes() {
        for (scrapes, lingers, stays) in [(9, 0, true), (2, 4, true), (3, 1, false), (0, 5, false)]
        {
            let (mut series, start) = (series(), Instant::now());
            series.add(period(Some(Count::interval(7, 1, 1))), start);
            series.add(period(None), start);
            series.scrapes += scrapes;
            series.add(period(None), start + LINGER * lingers);
            assert_eq!(value(&series), stays.then_some(7), "{scrapes} scrapes, {lingers} lingers");
        }
    }
}
