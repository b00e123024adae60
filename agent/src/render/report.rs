//! The text of `trace` and `report`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use super::table::{self, count, file_name, shorten};
use super::{DIM, HEADING, annotation, branches, breakdowns, stacks};
use crate::analysis::counters::{self, Row};
use crate::analysis::{annotate, functions, losses, percent};
use crate::names::printable;
use crate::snapshot::{Count, Pod, Snapshot};

/// With more counters than this, each gets a line and not a column.
const MOST_COLUMNS: usize = 8;

pub fn write(out: &mut dyn Write, snapshot: &Snapshot, top: usize) -> io::Result<()> {
    if snapshot.counters.is_empty() {
        writeln!(out, "{HEADING}A recording of {}{HEADING:#}", table::time(snapshot.duration_ns))?;
    } else {
        writeln!(out, "{HEADING}Counters over {}{HEADING:#}", table::time(snapshot.duration_ns))?;
        write_counters(out, snapshot, top)?;
    }
    breakdowns::write(out, snapshot, top)?;
    write_functions(out, snapshot, top)?;
    stacks::write(out, snapshot, top)?;
    branches::write(out, snapshot, top)?;
    write_hot_spots(out, snapshot)?;
    write_caveats(out, snapshot)
}

/// One interval of `-I`, which ended `elapsed_ns` into the trace.
pub fn write_interval(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    elapsed_ns: u64,
    top: usize,
) -> io::Result<()> {
    writeln!(out, "{HEADING}At {}{HEADING:#}", table::time(elapsed_ns))?;
    write_counters(out, snapshot, top)?;
    writeln!(out)
}

/// The title of each figure of a cgroup, its text for `counts`, and the number to sort it by.
pub fn figures(snapshot: &Snapshot, counts: &[Count]) -> Vec<(String, String, Option<f64>)> {
    let mut figures = Vec::new();
    for (index, (counter, measured)) in snapshot.counters.iter().zip(counts).enumerate() {
        let value = measured.estimate().map(if counter.is_clock { table::time } else { count });
        let text = match value {
            None => "not counted".into(),
            Some(value) if measured.running() < 0.995 => {
                format!("{value} ({:.0}%)", 100.0 * measured.running())
            }
            Some(value) => value,
        };
        figures.push((counter.name.clone(), text, measured.estimate().map(|value| value as f64)));
        if counter.is_clock && !snapshot.counters[..index].iter().any(|earlier| earlier.is_clock) {
            let cpus = measured.estimate().map(|busy| percent(busy, snapshot.duration_ns) / 100.0);
            figures.push(("CPUs".into(), cpus.map_or("-".into(), |it| format!("{it:.2}")), cpus));
        }
    }
    figures.extend(snapshot.ratios.iter().map(|ratio| {
        let is_rate = ratio.name.contains("-rate");
        let show = |value: f64| {
            if is_rate { format!("{:.2}%", 100.0 * value) } else { format!("{value:.2}") }
        };
        let value = counters::quotient(ratio, counts);
        (ratio.name.clone(), value.map_or("-".into(), show), value)
    }));
    figures
}

pub fn pods_by_path(snapshot: &Snapshot) -> HashMap<&str, &Pod> {
    snapshot.cgroups.iter().filter_map(|it| Some((it.path.as_str(), it.pod.as_ref()?))).collect()
}

pub fn pod_title(Pod { namespace, name, container }: &Pod) -> String {
    format!("{namespace}/{name}/{container}").trim_end_matches('/').into()
}

/// A pod's path is mostly ids, so its names come first. The last step tells its cgroups apart.
pub fn cgroup_title(path: &str, pod: Option<&Pod>, width: usize) -> String {
    let Some(names) = pod.map(pod_title) else { return shorten(path, width) };
    format!("{} ({})", shorten(&names, 100), shorten(file_name(path), 20))
}

/// The busiest cgroups in the order of the tree. A parent's own tasks get a line of their own.
fn busiest<'a>(snapshot: &Snapshot, rows: &'a [Row], top: usize) -> Vec<(String, &'a [Count])> {
    let mut chosen: Vec<_> = (0..rows.len()).collect();
    chosen.sort_by_key(|&index| {
        Reverse(rows[index].total.first().map(|count| (count.value, count.enabled_ns)))
    });
    chosen.truncate(top);
    chosen.sort_unstable();
    let (mut lines, pods) = (Vec::new(), pods_by_path(snapshot));
    for Row { path, own, total, .. } in chosen.into_iter().map(|index| &rows[index]) {
        lines.push((cgroup_title(path, pods.get(path).copied(), 72), total.as_slice()));
        if own
            .iter()
            .zip(total)
            .any(|(own, total)| own.enabled_ns > 0 && own.enabled_ns < total.enabled_ns)
        {
            lines.push(("  its own tasks".into(), own));
        }
    }
    lines
}

fn write_counters(out: &mut dyn Write, snapshot: &Snapshot, top: usize) -> io::Result<()> {
    let rows = counters::rows(snapshot);
    let lines = busiest(snapshot, &rows, top);
    if snapshot.counters.len() <= MOST_COLUMNS {
        let titles = figures(snapshot, &vec![Count::default(); snapshot.counters.len()]);
        let titles: Vec<_> = ["<cgroup".into()]
            .into_iter()
            .chain(titles.into_iter().map(|(title, ..)| title))
            .collect();
        let line = |(path, counts): (String, &[Count])| {
            [path]
                .into_iter()
                .chain(figures(snapshot, counts).into_iter().map(|(_, text, _)| text))
                .collect()
        };
        table::write(out, &titles, lines.into_iter().map(line))?;
    } else {
        let mut zeros = false;
        let long = lines.into_iter().flat_map(|(path, counts)| {
            let mut figures = figures(snapshot, counts);
            let all = figures.len();
            figures.retain(|(_, text, _)| text != "0");
            zeros |= figures.len() < all;
            figures.into_iter().map(move |(title, text, _)| vec![path.clone(), title, text])
        });
        table::write(out, &["<cgroup", "<event", "count"].map(String::from), long)?;
        if zeros {
            writeln!(out, "  {DIM}the other counts are 0{DIM:#}")?;
        }
    }
    table::more(out, rows.len(), top)
}

fn write_functions(out: &mut dyn Write, snapshot: &Snapshot, top: usize) -> io::Result<()> {
    let all = functions::by_cgroup(snapshot);
    for ((event, total), index) in snapshot.events.iter().zip(functions::totals(snapshot)).zip(0..)
    {
        writeln!(
            out,
            "\n{HEADING}Hottest functions by {}{HEADING:#}, {} samples",
            printable(event),
            count(total.hits)
        )?;
        let rows: Vec<_> = all.iter().filter(|row| row.event == index).collect();
        if rows.is_empty() {
            continue;
        }
        let cells = rows.iter().take(top).map(|row| {
            let object = &snapshot.objects[row.object as usize];
            let cgroup = &snapshot.cgroups[row.cgroup as usize];
            vec![
                format!("{:.2}%", percent(row.period, total.period)),
                count(row.hits),
                cgroup_title(&cgroup.path, cgroup.pod.as_ref(), 48),
                shorten(file_name(&object.path), 32),
                match row.function {
                    Some(function) => shorten(&snapshot.functions[function as usize].name, 120),
                    None => format!("[unnamed: {}]", object.why_unnamed),
                },
            ]
        });
        table::write(
            out,
            &["share", "hits", "<cgroup", "<object", "<function"].map(String::from),
            cells,
        )?;
        table::more(out, rows.len(), top)?;
    }
    Ok(())
}

/// For each event the hottest function, and the hottest with code if that is another.
fn write_hot_spots(out: &mut dyn Write, snapshot: &Snapshot) -> io::Result<()> {
    for of_event in annotate::histograms(snapshot).chunk_by(|a, b| a.event == b.event) {
        let with_code = of_event
            .iter()
            .position(|it| !snapshot.functions[it.function as usize].code.is_empty());
        for index in [0].into_iter().chain(with_code.filter(|index| *index > 0)) {
            writeln!(out)?;
            annotation::write_hot_spot(out, snapshot, &of_event[index])?;
        }
    }
    Ok(())
}

/// What was not measured, what was lost, and the notes: a title and its lines for each that has any.
pub fn caveats(snapshot: &Snapshot) -> Vec<(&'static str, Vec<String>)> {
    let mut by_reason: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for missing in counters::not_measured(snapshot) {
        by_reason.entry(missing.reason).or_default().push(missing.event);
    }
    let not_measured =
        by_reason.into_iter().map(|(reason, events)| format!("{}: {reason}", events.join(", ")));
    let lost =
        losses::described(snapshot).map(|(number, what)| format!("{} {what}", count(number)));
    let sections: [(_, Vec<_>); 3] = [
        ("Not measured", not_measured.collect()),
        ("Lost", lost.collect()),
        ("Notes", snapshot.notes.clone()),
    ];
    sections.into_iter().filter(|(_, lines)| !lines.is_empty()).collect()
}

fn write_caveats(out: &mut dyn Write, snapshot: &Snapshot) -> io::Result<()> {
    for (title, lines) in caveats(snapshot) {
        writeln!(out, "\n{HEADING}{title}{HEADING:#}")?;
        lines.iter().try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
    }
    Ok(())
}
