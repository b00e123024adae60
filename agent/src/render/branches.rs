//! The text of a report's branches.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::HEADING;
use super::table::{self, count, file_name, shorten};
use crate::analysis::{branches, percent};
use crate::names::printable;
use crate::snapshot::{Flow, Place, Snapshot};

pub fn write(out: &mut dyn Write, snapshot: &Snapshot, top: usize) -> io::Result<()> {
    for edges in branches::hottest(snapshot).chunk_by(|a, b| a.span.event == b.span.event) {
        if edges[0].outcomes.probed > 0 {
            let share =
                |edge: &Flow| format!("{:.1}%", percent(edge.outcomes.taken, edge.outcomes.probed));
            let figures = |edge: &Flow| [count(edge.outcomes.probed), share(edge)];
            write_table(
                out,
                snapshot,
                "Branches, probed with breakpoints",
                ["hits", "taken"],
                edges,
                top,
                &figures,
            )?;
            continue;
        }
        let figures = |Flow { outcomes, .. }: &Flow| {
            let show =
                |missed| format!("{} ({:.1}%)", count(missed), percent(missed, outcomes.taken));
            [count(outcomes.taken), outcomes.known_mispredicted().map_or("-".into(), show)]
        };
        let (event, columns) =
            (printable(&snapshot.events[edges[0].span.event as usize]), ["taken", "mispredicted"]);
        write_table(
            out,
            snapshot,
            &format!("Hottest branches in the samples of {event}"),
            columns,
            edges,
            top,
            &figures,
        )?;
        let mut missed: Vec<_> =
            edges.iter().copied().filter(|edge| edge.outcomes.mispredicted > 0).collect();
        missed.sort_by_key(|edge| Reverse(edge.outcomes.mispredicted));
        if !missed.is_empty() {
            write_table(
                out,
                snapshot,
                "Most mispredicted branches",
                columns,
                &missed,
                top,
                &figures,
            )?;
        }
    }
    Ok(())
}

fn write_table(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    title: &str,
    columns: [&str; 2],
    edges: &[&Flow],
    top: usize,
    figures: &dyn Fn(&Flow) -> [String; 2],
) -> io::Result<()> {
    let name = |Place { object, function, offset }| {
        let function = function.map(|function| snapshot.functions[function as usize].name.as_str());
        format!(
            "{}+{offset:#x}",
            shorten(function.unwrap_or(file_name(&snapshot.objects[object as usize].path)), 48)
        )
    };
    let row = |edge: &&Flow| {
        let kind = serde_json::json!(edge.span.kind()).as_str().unwrap_or_default().into();
        let cgroup = shorten(&snapshot.cgroups[edge.span.cgroup as usize].path, 48);
        figures(edge)
            .into_iter()
            .chain([cgroup, kind, name(edge.span.from), name(edge.span.to)])
            .collect()
    };
    writeln!(out, "\n{HEADING}{title}{HEADING:#}")?;
    table::write(
        out,
        &[columns[0], columns[1], "<cgroup", "<kind", "<from", "<to"].map(String::from),
        edges.iter().take(top).map(row),
    )?;
    table::more(out, edges.len(), top)
}
