//! The counters as a table, with a row for each cgroup and event.

use std::io::Write;

use ::csv::{ErrorKind, QuoteStyle, WriterBuilder};
use anyhow::{Result, anyhow, ensure};
use foldhash::HashMap;
use serde::Serialize;

use crate::analysis::counters;
use crate::names::printable;
use crate::snapshot::Snapshot;

#[derive(Serialize)]
struct Row<'a> {
    cgroup: &'a str,
    event: &'a str,
    #[serde(rename = "self")]
    own: Option<u64>,
    total: Option<u64>,
    running: f64,
    duration_ns: u64,
    namespace: &'a str,
    pod: &'a str,
    container: &'a str,
}

/// A spreadsheet would run a cell that starts like a formula, even one in quotes.
fn cell(name: &str) -> String {
    let name = printable(name);
    if name.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name }
}

pub fn write(out: &mut dyn Write, snapshot: &Snapshot) -> Result<()> {
    ensure!(!snapshot.counters.is_empty(), "it has no counters: record them with `agent trace -e`");
    // In quotes, a `;` is safe from the spreadsheets that split at it.
    let mut table = WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(out);
    let events: Vec<_> = snapshot.counters.iter().map(|counter| cell(&counter.name)).collect();
    let pods = snapshot.cgroups.iter().filter_map(|it| Some((it.path.as_str(), it.pod.as_ref()?)));
    let pods: HashMap<_, _> = pods.collect();
    for row in counters::rows(snapshot) {
        let cgroup = &cell(row.path);
        let pod = pods.get(row.path).map(|pod| [&pod.namespace, &pod.name, &pod.container]);
        let [namespace, pod, container] =
            &pod.map(|pod| pod.map(|it| cell(it))).unwrap_or_default();
        for (event, (own, total)) in events.iter().zip(row.own.iter().zip(&row.total)) {
            let written = table.serialize(Row {
                cgroup,
                event,
                own: own.estimate(),
                total: total.estimate(),
                running: total.running(),
                duration_ns: snapshot.duration_ns,
                namespace,
                pod,
                container,
            });
            // The caller looks for a closed pipe.
            written.map_err(|error| match error.into_kind() {
                ErrorKind::Io(error) => error.into(),
                other => anyhow!("{other:?}"),
            })?;
        }
    }
    Ok(table.flush()?)
}
