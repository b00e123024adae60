//! What changed between two snapshots, as rates, so that their lengths do not matter.

mod cgroups;
mod functions;

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde::Serialize;

pub use self::cgroups::{Cgroup, Column, Kind, Pairing};
pub use self::functions::{Function, plain_name};
use super::{counters, losses};
use crate::snapshot::Snapshot;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Sides<T> {
    pub before: T,
    pub after: T,
}

impl<T> Sides<T> {
    pub fn map<U>(self, mut with: impl FnMut(T) -> U) -> Sides<U> {
        Sides { before: with(self.before), after: with(self.after) }
    }

    pub fn both(self) -> [T; 2] {
        [self.before, self.after]
    }

    pub fn both_mut(&mut self) -> [&mut T; 2] {
        [&mut self.before, &mut self.after]
    }
}

/// A rate or a ratio. It is `None` on a side that did not measure it.
pub type Figure = Sides<Option<f64>>;

impl Figure {
    pub fn change(self) -> Option<f64> {
        Some(self.after? - self.before?)
    }

    /// For ranking, in which what came or went has changed by all that it has.
    fn distance(self) -> f64 {
        (self.after.unwrap_or(0.0) - self.before.unwrap_or(0.0)).abs()
    }
}

pub struct Diff<'a> {
    pub snapshots: Sides<&'a Snapshot>,
    /// What both measured.
    pub columns: Vec<Column<'a>>,
    /// The most changed first, by the first column.
    pub cgroups: Vec<Cgroup<'a>>,
    /// In the order of the events, and then the most changed first.
    pub functions: Vec<Function<'a>>,
    pub notes: Vec<String>,
}

fn per_second(number: u64, snapshot: &Snapshot) -> f64 {
    number as f64 * 1e9 / snapshot.duration_ns as f64
}

/// What bears on how far the comparison can be trusted.
fn notes(snapshots: Sides<&Snapshot>, columns: &[Column]) -> Vec<String> {
    let compared: HashSet<_> = columns.iter().map(|column| (column.kind, column.name)).collect();
    let mut notes = Vec::new();
    for (side, snapshot) in ["before", "after"].into_iter().zip(snapshots.both()) {
        for (kind, verb) in [(Kind::Count, "counted"), (Kind::Samples, "sampled")] {
            let mut alone = kind.names(snapshot);
            alone.retain(|name| !compared.contains(&(kind, name)));
            notes.extend(
                (!alone.is_empty()).then(|| format!("{verb} only {side}: {}", alone.join(", "))),
            );
        }
        let blind = counters::not_measured(snapshot).into_iter();
        let blind = blind.filter(|it| compared.contains(&(Kind::Count, &it.event)));
        notes.extend(blind.map(|it| format!("{side}: {}: {}", it.event, it.reason)));
        let lost = losses::described(snapshot);
        notes.extend(lost.map(|(number, what)| format!("{side}: lost {number} {what}")));
        notes.extend(snapshot.notes.iter().map(|note| format!("{side}: {note}")));
    }
    notes
}

impl<'a> Diff<'a> {
    /// Both snapshots have a duration.
    pub fn new(snapshots: Sides<&'a Snapshot>) -> Result<Self> {
        let columns = cgroups::columns(snapshots);
        let notes = notes(snapshots, &columns);
        ensure!(
            !columns.is_empty(),
            "they have no event in common; record both with the same -e and --sample"
        );
        let cgroups = cgroups::compare(snapshots, &columns);
        let functions = functions::compare(snapshots, &columns);
        Ok(Self { snapshots, columns, cgroups, functions, notes })
    }
}
