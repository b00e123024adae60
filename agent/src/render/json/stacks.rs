//! The JSON of call stacks.

use std::io::{self, Write};

use serde::Serialize;

use super::write_line;
use crate::analysis::calls::Calls;
use crate::analysis::functions::Weight;
use crate::analysis::stacks::{self, Callers};
use crate::snapshot::Snapshot;

#[derive(Serialize)]
struct Function<'a> {
    object: &'a str,
    symbol: Option<&'a str>,
}

fn function<'a>(calls: &'a Calls, label: u32) -> Function<'a> {
    let label = &calls.labels[label as usize];
    Function { object: label.object, symbol: label.is_named.then_some(&label.name) }
}

#[derive(Serialize)]
struct Quality<'a> {
    event: &'a str,
    hits: u64,
    complete: u64,
    frames: u64,
    named: u64,
}

#[derive(Serialize)]
struct Cost<'a> {
    cgroup: &'a str,
    event: &'a str,
    #[serde(flatten)]
    function: Function<'a>,
    #[serde(rename = "self")]
    own: Weight,
    total: Weight,
}

#[derive(Serialize)]
pub struct Stacks<'a> {
    stacks: Vec<Quality<'a>>,
    inclusive: Vec<Cost<'a>>,
}

/// `None` for a snapshot without stacks.
pub fn summary<'a>(snapshot: &'a Snapshot, calls: &'a Calls) -> Option<Stacks<'a>> {
    let qualities = snapshot.events.iter().zip(stacks::quality(snapshot));
    let qualities =
        qualities.map(|(event, stacks::Quality { weight, complete, frames, named })| Quality {
            event,
            hits: weight.hits,
            complete,
            frames,
            named,
        });
    let costs = stacks::costs(snapshot, calls).into_iter().map(|cost| Cost {
        cgroup: &snapshot.cgroups[cost.cgroup as usize].path,
        event: &snapshot.events[cost.event as usize],
        function: function(calls, cost.label),
        own: cost.own,
        total: cost.total,
    });
    (!snapshot.stacks.is_empty())
        .then(|| Stacks { stacks: qualities.collect(), inclusive: costs.collect() })
}

#[derive(Serialize)]
struct Caller<'a> {
    event: &'a str,
    depth: usize,
    #[serde(flatten)]
    function: Function<'a>,
    #[serde(flatten)]
    weight: Weight,
}

pub fn callers(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    calls: &Calls,
    trees: &[Callers],
) -> io::Result<()> {
    let rows = trees.iter().flat_map(|tree| {
        let event = &snapshot.events[tree.event as usize];
        tree.rows.iter().map(move |row| Caller {
            event,
            depth: row.depth,
            function: function(calls, row.label),
            weight: row.weight,
        })
    });
    write_line(out, &serde_json::json!({ "callers": rows.collect::<Vec<_>>() }))
}
