//! What the page shows at once: the cgroups, and what is said of the whole snapshot.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use serde::Serialize;

use super::profile::Name;
use crate::analysis::annotate::PercentType;
use crate::analysis::subtrees::{Extent, Subtree, Subtrees};
use crate::analysis::{percent, stacks};
use crate::names::printable;
use crate::render::annotation::{HOT, WARM};
use crate::render::cgroups::{self, Column};
use crate::render::table::{count, time};
use crate::render::{branches, breakdowns, report};
use crate::snapshot::Snapshot;

/// Of each table of breakdowns and branches.
const TABLE_ROWS: usize = 30;

#[derive(Serialize)]
struct Cgroup {
    path: String,
    /// What it adds to its parent's path.
    name: String,
    is_real: bool,
    pod: String,
    parent: Option<usize>,
    /// By event.
    profiles: Vec<Option<usize>>,
}

#[derive(Serialize)]
pub struct Overview {
    host: String,
    facts: Vec<(&'static str, String)>,
    events: Vec<String>,
    columns: Vec<Column>,
    cgroups: Vec<Cgroup>,
    names: Vec<Name>,
    percent_types: [String; 4],
    hot: f64,
    warm: f64,
    caveats: Vec<(&'static str, Vec<String>)>,
    /// The report's text of the breakdowns and branches.
    tables: String,
}

fn facts(snapshot: &Snapshot) -> Vec<(&'static str, String)> {
    let start = u64::try_from(snapshot.start_unix_ns).ok().filter(|start| *start > 0);
    let start = start.map(|start| UNIX_EPOCH + Duration::from_nanos(start));
    let start = start.map(|start| humantime::format_rfc3339_seconds(start).to_string());
    let qualities = stacks::quality(snapshot);
    let stacks: u64 = qualities.iter().map(|quality| quality.weight.hits).sum();
    let complete = percent(qualities.iter().map(|quality| quality.complete).sum(), stacks);
    let facts = [
        ("start", start.unwrap_or_default().replace('T', " ").replace('Z', " UTC")),
        ("duration", time(snapshot.duration_ns)),
        ("cgroups", count(snapshot.cgroups.len() as u64)),
        ("complete stacks", if stacks > 0 { format!("{complete:.1}%") } else { String::new() }),
        ("kernel", printable(&snapshot.kernel)),
    ];
    facts.into_iter().filter(|(_, text)| !text.is_empty()).collect()
}

impl Overview {
    pub fn new(
        snapshot: &Snapshot,
        subtrees: &Subtrees,
        profiles: Vec<Vec<Option<usize>>>,
        names: Vec<Name>,
    ) -> Result<Self> {
        let cgroup = |(subtree, profiles): (&Subtree, _)| {
            let above = subtree.parent.map_or("", |parent| subtrees.list[parent].path);
            let path = cgroups::name(subtree.path, subtree.extent);
            let name = match subtree.path.strip_prefix(above) {
                _ if subtree.extent == Extent::OwnTasks => "its own tasks".into(),
                Some(rest) if !above.is_empty() => printable(rest.trim_start_matches('/')),
                _ => path.clone(),
            };
            let is_real = subtree.extent == Extent::WithDescendants;
            Cgroup {
                path,
                name,
                is_real,
                pod: cgroups::pod(subtree),
                parent: subtree.parent,
                profiles,
            }
        };
        let mut tables = Vec::new();
        breakdowns::write(&mut tables, snapshot, TABLE_ROWS)?;
        branches::write(&mut tables, snapshot, TABLE_ROWS)?;
        let tables = anstream::adapter::strip_str(str::from_utf8(&tables)?).to_string();
        let all_printable = |lines: &[String]| lines.iter().map(|line| printable(line)).collect();
        let caveats = report::caveats(snapshot).into_iter();
        Ok(Self {
            host: printable(&snapshot.host),
            facts: facts(snapshot),
            events: all_printable(&snapshot.events),
            columns: cgroups::columns(snapshot, subtrees),
            cgroups: subtrees.list.iter().zip(profiles).map(cgroup).collect(),
            names,
            percent_types: PercentType::ALL.map(|kind| kind.to_string()),
            hot: HOT,
            warm: WARM,
            caveats: caveats.map(|(title, lines)| (title, all_printable(&lines))).collect(),
            tables: tables.trim_matches('\n').into(),
        })
    }
}
