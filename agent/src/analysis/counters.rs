//! Counts by cgroup, with each subtree summed.

use crate::cgroup::is_within;
use crate::snapshot::{Count, NotMeasured, Ratio, Snapshot};

pub struct Row<'a> {
    pub path: &'a str,
    /// The row of the nearest ancestor that the snapshot has.
    pub parent: Option<usize>,
    pub own: &'a [Count],
    pub total: Vec<Count>,
}

/// Each cgroup, followed by its descendants.
pub fn rows(snapshot: &Snapshot) -> Vec<Row<'_>> {
    let mut cgroups: Vec<_> = snapshot.cgroups.iter().collect();
    cgroups.sort_unstable_by(|a, b| a.path.split('/').cmp(b.path.split('/')));
    let mut rows: Vec<Row> = Vec::with_capacity(cgroups.len());
    for cgroup in cgroups {
        let mut candidates =
            std::iter::successors(rows.len().checked_sub(1), |index| rows[*index].parent);
        let parent = candidates.find(|index| is_within(&cgroup.path, rows[*index].path));
        let total = cgroup.counts.iter().map(|count| count.settled()).collect();
        rows.push(Row { path: &cgroup.path, parent, own: &cgroup.counts, total });
    }
    for index in (0..rows.len()).rev() {
        let (before, rest) = rows.split_at_mut(index);
        if let Some(parent) = rest[0].parent {
            before[parent]
                .total
                .iter_mut()
                .zip(&rest[0].total)
                .for_each(|(sum, count)| *sum += *count);
        }
    }
    rows
}

/// `None` unless both halves were counted.
pub fn quotient(ratio: &Ratio, counts: &[Count]) -> Option<f64> {
    let above = counts[ratio.numerator as usize].estimate()?;
    let below = counts[ratio.denominator as usize].estimate().filter(|below| *below > 0)?;
    Some(above as f64 / below as f64)
}

/// The events that could not be opened, and those that opened and never ran.
pub fn not_measured(snapshot: &Snapshot) -> Vec<NotMeasured> {
    let never_ran = snapshot.counters.iter().enumerate().filter(|(index, _)| {
        let mut sum = Count::default();
        snapshot.cgroups.iter().for_each(|cgroup| sum += cgroup.counts[*index]);
        sum.estimate().is_none()
    });
    let never_ran = never_ran.map(|(_, counter)| NotMeasured {
        event: counter.name.clone(),
        reason: match counter.is_clock {
            true => "not counted: no timer tick found the cgroup running, so user and system time cannot be told apart",
            false => "not counted: it never got a counter; others hold them, or its group needs more than are free",
        }
        .into(),
    });
    snapshot.not_measured.iter().cloned().chain(never_ran).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::Cgroup;

    #[test]
    fn a_total_adds_descendants_and_no_namesakes() {
        let cgroup = |(path, value): (&str, u64)| Cgroup {
            path: path.into(),
            counts: vec![Count::interval(value, 1, 1)],
            pod: None,
        };
        let cgroups = [("/a/b/c", 100), ("/a-1", 1000), ("/a", 1), ("/", 10_000), ("/a/d", 10)]
            .map(cgroup)
            .into();
        let snapshot = Snapshot { cgroups, ..Snapshot::default() };
        let totals: Vec<_> =
            rows(&snapshot).iter().map(|row| (row.path, row.total[0].value)).collect();
        assert_eq!(
            totals,
            [("/", 11_111), ("/a", 111), ("/a/b/c", 100), ("/a/d", 10), ("/a-1", 1000)]
        );
    }
}
