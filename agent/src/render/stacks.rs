//! The text of inclusive costs and of callers.

use std::io::{self, Write};

use super::table::{self, file_name, shorten};
use super::{DIM, HEADING};
use crate::analysis::calls::Calls;
use crate::analysis::percent;
use crate::analysis::stacks::{self, Callers, Cost};
use crate::names::printable;
use crate::snapshot::Snapshot;

/// A report follows the hottest function's callers this far, and shows at most twice as many rows.
const DEPTH_IN_REPORT: usize = 6;

/// For each event with stacks: the costliest functions, and what calls the hottest.
pub fn write(out: &mut dyn Write, snapshot: &Snapshot, top: usize) -> io::Result<()> {
    let calls = Calls::new(snapshot);
    let (costs, qualities) = (stacks::costs(snapshot, &calls), stacks::quality(snapshot));
    for of_event in costs.chunk_by(|a, b| a.event == b.event) {
        let (event, quality) = (of_event[0].event, qualities[of_event[0].event as usize]);
        writeln!(
            out,
            "\n{HEADING}Functions with all that they call, by {}{HEADING:#}; {:.1}% of stacks are complete, and {:.1}% of frames named",
            printable(&snapshot.events[event as usize]),
            percent(quality.complete, quality.weight.hits),
            percent(quality.named, quality.frames),
        )?;
        let share = |period| format!("{:.2}%", percent(period, quality.weight.period));
        let is_shown = |cost: &&Cost| of_event.len() <= top || !cost.only_leads_on;
        let shown = Vec::from_iter(of_event.iter().filter(is_shown).take(top));
        let cells = shown.iter().map(|cost| {
            let label = &calls.labels[cost.label as usize];
            vec![
                share(cost.total.period),
                share(cost.own.period),
                shorten(&snapshot.cgroups[cost.cgroup as usize].path, 48),
                shorten(file_name(label.object), 32),
                shorten(&label.name, 120),
            ]
        });
        table::write(
            out,
            &["total", "self", "<cgroup", "<object", "<function"].map(String::from),
            cells,
        )?;
        if of_event.iter().take(top).any(|cost| !is_shown(&cost)) {
            writeln!(out, "  {DIM}those that only lead to one other are left out{DIM:#}")?;
        }
        table::more(out, of_event.len(), shown.len())?;
        let named = of_event
            .iter()
            .filter(|cost| calls.labels[cost.label as usize].is_named && cost.own.hits > 0);
        let hottest =
            Vec::from_iter(named.max_by_key(|cost| cost.own.period).map(|cost| cost.label));
        for mut tree in stacks::callers(snapshot, &calls, event, &hottest) {
            let all = tree.rows.len();
            let mut depth = DEPTH_IN_REPORT;
            while depth > 0 && (depth == DEPTH_IN_REPORT || tree.rows.len() > 2 * DEPTH_IN_REPORT) {
                tree.rows.retain(|row| row.depth <= depth);
                depth -= 1;
            }
            writeln!(out)?;
            write_tree(out, snapshot, &calls, &tree, usize::MAX)?;
            if tree.rows.len() < all {
                writeln!(out, "  {DIM}`agent report FILE --callers SYMBOL` goes further{DIM:#}")?;
            }
        }
    }
    Ok(())
}

/// `top` is how many callers deep each tree goes.
pub fn write_callers(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    calls: &Calls,
    trees: &[Callers],
    top: usize,
) -> io::Result<()> {
    for (index, tree) in trees.iter().enumerate() {
        write!(out, "{}", if index == 0 { "" } else { "\n" })?;
        write_tree(out, snapshot, calls, tree, top)?;
    }
    if trees.iter().flat_map(|tree| &tree.rows).any(|row| row.depth > top) {
        writeln!(out, "  {DIM}callers go further: see --top or --format json{DIM:#}")?;
    }
    Ok(())
}

/// A caller stands below its callee, and further right only where the ways part.
fn write_tree(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    calls: &Calls,
    tree: &Callers,
    deepest: usize,
) -> io::Result<()> {
    let name = |label: u32| printable(&shorten(&calls.labels[label as usize].name, 120));
    let (function, event) =
        (name(tree.rows[0].label), printable(&snapshot.events[tree.event as usize]));
    writeln!(out, "{HEADING}Callers of {function}{HEADING:#}, in percent of all {event}")?;
    let mut indents: Vec<usize> = Vec::new();
    for row in tree.rows.iter().filter(|row| row.depth <= deepest) {
        indents.truncate(row.depth);
        let indent = indents.last().map_or(0, |callee| callee + 2 * usize::from(!row.is_only));
        indents.push(indent);
        let share = format!("{:.2}%", percent(row.weight.period, tree.all.period));
        let (share, arrow) =
            (if row.is_only { "" } else { &share }, if row.depth == 0 { ' ' } else { '←' });
        writeln!(out, "  {share:>7} {:indent$}{DIM}{arrow}{DIM:#} {}", "", name(row.label))?;
    }
    Ok(())
}
