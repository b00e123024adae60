//! The counts of tracepoints by the values of their fields.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use crate::snapshot::{Snapshot, Value};

/// The events of one counter and cgroup that have the same values of the `--by` fields.
pub struct Breakdown<'a> {
    pub counter: usize,
    pub cgroup: &'a str,
    pub values: &'a [Value],
    pub count: u64,
    /// The counts of the histogram's buckets that are not empty.
    pub buckets: BTreeMap<u32, u64>,
}

/// In the order of the counters, and then largest first.
pub fn all(snapshot: &Snapshot) -> Vec<Breakdown<'_>> {
    let mut rows = HashMap::new();
    for tally in &snapshot.tallies {
        let (counter, values) = (tally.counter as usize, tally.values.as_slice());
        let cgroup = snapshot.cgroups[tally.cgroup as usize].path.as_str();
        let empty = || Breakdown { counter, cgroup, values, count: 0, buckets: BTreeMap::new() };
        let row = rows.entry((counter, tally.cgroup, values)).or_insert_with(empty);
        row.count += tally.count;
        if let Some(bucket) = tally.bucket {
            *row.buckets.entry(bucket).or_default() += tally.count;
        }
    }
    let mut rows: Vec<_> = rows.into_values().collect();
    rows.sort_unstable_by_key(|row| (row.counter, Reverse(row.count), row.cgroup, row.values));
    rows
}
