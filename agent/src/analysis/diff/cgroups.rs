//! The rates of each subtree, before and after.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::{Figure, Sides, per_second};
use crate::analysis::{counters, profile};
use crate::cgroup::{is_within, join};
use crate::snapshot::Snapshot;

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Kind {
    Count,
    Ratio,
    /// The summed periods of a sampled event.
    Samples,
}

impl Kind {
    pub fn names(self, snapshot: &Snapshot) -> Vec<&str> {
        match self {
            Self::Count => snapshot.counters.iter().map(|it| it.name.as_str()).collect(),
            Self::Ratio => snapshot.ratios.iter().map(|it| it.name.as_str()).collect(),
            Self::Samples => snapshot.events.iter().map(String::as_str).collect(),
        }
    }
}

pub struct Column<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub is_clock: bool,
    /// Among each snapshot's counters, ratios or events.
    pub index: Sides<usize>,
}

pub struct Cgroup<'a> {
    /// `None` on a side that lacks it.
    pub paths: Sides<Option<&'a str>>,
    /// With its descendants, one for each column.
    pub figures: Vec<Figure>,
}

impl<'a> Cgroup<'a> {
    pub fn path(&self) -> &'a str {
        self.paths.after.or(self.paths.before).unwrap_or_default()
    }
}

/// Cgroups are matched by path. But each traced command has a new one, so two snapshots of one
/// subtree each, neither within the other, are matched by the paths below their tops.
pub struct Pairing<'a>(Option<(&'a str, &'a str)>);

fn only_top(snapshot: &Snapshot) -> Option<&str> {
    let paths = snapshot.cgroups.iter().map(|cgroup| cgroup.path.as_str());
    let top = paths.clone().min_by_key(|path| path.len())?;
    paths.into_iter().all(|path| is_within(path, top)).then_some(top)
}

impl<'a> Pairing<'a> {
    pub fn new(snapshots: Sides<&'a Snapshot>) -> Self {
        let tops = only_top(snapshots.before).zip(only_top(snapshots.after));
        Self(tops.filter(|(before, after)| !is_within(before, after) && !is_within(after, before)))
    }

    /// The path after, of a cgroup from before.
    pub fn after(&self, path: &str) -> String {
        match self.0.and_then(|(before, after)| Some((after, path.strip_prefix(before)?))) {
            Some((top, "")) => top.into(),
            Some((top, rest)) => join(top, rest.trim_start_matches('/')),
            None => path.into(),
        }
    }
}

pub fn columns(snapshots: Sides<&Snapshot>) -> Vec<Column<'_>> {
    let mut columns = Vec::new();
    for kind in [Kind::Count, Kind::Ratio, Kind::Samples] {
        let names = snapshots.map(|snapshot| kind.names(snapshot).into_iter().enumerate());
        let mut earlier: HashMap<_, _> = names.before.rev().map(|(at, name)| (name, at)).collect();
        columns.extend(names.after.filter_map(|(after, name)| {
            let is_clock = match kind {
                Kind::Count => snapshots.after.counters[after].is_clock,
                Kind::Ratio => false,
                Kind::Samples => profile::is_clock(name),
            };
            Some(Column {
                kind,
                name,
                is_clock,
                index: Sides { before: earlier.remove(name)?, after },
            })
        }));
    }
    columns
}

/// By row and event, the periods of a subtree's samples.
fn periods(snapshot: &Snapshot, rows: &[counters::Row]) -> Vec<Vec<u64>> {
    let by_path: HashMap<_, _> = rows.iter().enumerate().map(|(at, row)| (row.path, at)).collect();
    let row_of: Vec<_> = snapshot.cgroups.iter().map(|it| by_path[it.path.as_str()]).collect();
    let mut periods = vec![vec![0; snapshot.events.len()]; rows.len()];
    for sample in &snapshot.samples {
        periods[row_of[sample.cgroup as usize]][sample.event as usize] += sample.period;
    }
    for (index, row) in rows.iter().enumerate().rev() {
        let (above, rest) = periods.split_at_mut(index);
        if let Some(parent) = row.parent {
            above[parent].iter_mut().zip(&rest[0]).for_each(|(sum, period)| *sum += period);
        }
    }
    periods
}

pub fn compare<'a>(snapshots: Sides<&'a Snapshot>, columns: &[Column]) -> Vec<Cgroup<'a>> {
    let (pairing, mut cgroups) = (Pairing::new(snapshots), BTreeMap::new());
    for (side, snapshot) in snapshots.both().into_iter().enumerate() {
        let rows = counters::rows(snapshot);
        for (row, periods) in rows.iter().zip(periods(snapshot, &rows)) {
            let path = if side == 0 { pairing.after(row.path) } else { row.path.into() };
            let cgroup = cgroups.entry(path).or_insert_with(|| Cgroup {
                paths: Sides::default(),
                figures: vec![Figure::default(); columns.len()],
            });
            *cgroup.paths.both_mut()[side] = Some(row.path);
            for (figure, column) in cgroup.figures.iter_mut().zip(columns) {
                let index = column.index.both()[side];
                *figure.both_mut()[side] = match column.kind {
                    Kind::Count => row.total[index].estimate().map(|it| per_second(it, snapshot)),
                    Kind::Ratio => counters::quotient(&snapshot.ratios[index], &row.total),
                    Kind::Samples => Some(per_second(periods[index], snapshot)),
                };
            }
        }
    }
    let mut cgroups: Vec<_> = cgroups.into_values().collect();
    cgroups.sort_by(|a, b| b.figures[0].distance().total_cmp(&a.figures[0].distance()));
    cgroups
}
