//! The table of cgroups that the interactive views show.

use serde::Serialize;

use super::report::{figures, pod_title};
use super::table::count;
use crate::analysis::subtrees::{Extent, Subtree, Subtrees};
use crate::names::printable;
use crate::snapshot::Snapshot;

/// With more columns than this, as from a glob of tracepoints, those that hold only 0 are left out.
const MOST_COLUMNS: usize = 16;

#[derive(Serialize)]
pub struct Column {
    pub title: String,
    /// The text for each subtree, and the number to sort it by.
    pub cells: Vec<(String, Option<f64>)>,
}

/// The counters, and the samples of each event.
pub fn columns(snapshot: &Snapshot, subtrees: &Subtrees) -> Vec<Column> {
    let mut columns = Vec::new();
    for subtree in &subtrees.list {
        let samples = snapshot.events.iter().zip(0..).map(|(name, event)| {
            let hits = subtrees.part(subtree, event).weight().hits;
            let is_only = snapshot.events.len() == 1;
            let title = if is_only { "samples".into() } else { format!("{name} samples") };
            (title, count(hits), Some(hits as f64))
        });
        let figures = figures(snapshot, &subtree.counts).into_iter().chain(samples);
        for (index, (title, text, value)) in figures.enumerate() {
            if index == columns.len() {
                columns.push(Column { title: printable(&title), cells: Vec::new() });
            }
            columns[index].cells.push((text, value));
        }
    }
    if columns.len() > MOST_COLUMNS {
        columns.retain(|column| column.cells.iter().any(|(_, value)| *value != Some(0.0)));
    }
    columns
}

pub fn name(path: &str, extent: Extent) -> String {
    match extent {
        Extent::Everything => "all cgroups".into(),
        Extent::WithDescendants => printable(path),
        Extent::OwnTasks => format!("{} (its own tasks)", printable(path)),
    }
}

/// Empty outside a pod.
pub fn pod(subtree: &Subtree) -> String {
    printable(&subtree.pod.map(pod_title).unwrap_or_default())
}
