//! One binary's branches, in the text that the tools of profile-guided optimisation read.
//!
//! Each tool counts addresses from another base, and makes an empty profile from the wrong one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};

use super::table::file_name;
use crate::snapshot::{Flow, Outcomes, Place, Snapshot};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Format {
    /// For `create_gcov --profiler=text`
    Autofdo,
    /// For `llvm-profgen --unsymbolized-profile`
    Llvm,
    /// For `perf2bolt --pa`
    Bolt,
}

/// The object with this path or file name, or else the only one that has runs.
fn choose(snapshot: &Snapshot, given: Option<&str>) -> Result<u32> {
    ensure!(
        !snapshot.runs.is_empty(),
        "it has no stacks of every taken branch, which this format needs: record with `agent trace -b` or `perf record -b`"
    );
    let path = |object: &u32| snapshot.objects[*object as usize].path.as_str();
    let all: BTreeSet<_> = snapshot.runs.iter().map(|run| run.span.from.object).collect();
    let is_it = |object: &&u32| {
        given
            .map(str::trim)
            .is_none_or(|given| given == path(object) || given == file_name(path(object)))
    };
    match all.iter().filter(is_it).collect::<Vec<_>>()[..] {
        [only] => Ok(*only),
        _ => bail!(
            "--object must name one of these, and only one: {}",
            all.iter().map(path).collect::<Vec<_>>().join(", ")
        ),
    }
}

/// Sums flows by the addresses of their ends. `None` is outside the object.
fn sum(
    flows: &[Flow],
    address: impl Fn(Place) -> Option<u64>,
) -> BTreeMap<(Option<u64>, Option<u64>), Outcomes> {
    let mut sums: BTreeMap<_, Outcomes> = BTreeMap::new();
    flows.iter().for_each(|flow| {
        *sums.entry((address(flow.span.from), address(flow.span.to))).or_default() += flow.outcomes
    });
    sums.remove(&(None, None));
    sums
}

fn section(text: &mut String, lines: impl Iterator<Item = String>) {
    let lines: Vec<_> = lines.collect();
    let _ = writeln!(text, "{}", lines.len());
    lines.iter().for_each(|line| _ = writeln!(text, "{line}"));
}

pub fn export(snapshot: &Snapshot, given: Option<&str>, format: Format) -> Result<String> {
    let index = choose(snapshot, given)?;
    let object = &snapshot.objects[index as usize];
    let first_code = object.segments.iter().find(|segment| segment.executable);
    let first_code = first_code.with_context(|| {
        format!("this format needs the file {}, and {}", object.path, object.why_unnamed)
    });
    let base = if format == Format::Autofdo { 0 } else { first_code?.address & !0xfff };
    let address = |place: Place| match format {
        _ if place.object != index => None,
        Format::Autofdo => snapshot.file_offset(place).map(|offset| offset.0),
        Format::Llvm => snapshot.address(place)?.checked_sub(base),
        Format::Bolt => snapshot.address(place),
    };
    let (runs, edges) = (sum(&snapshot.runs, address), sum(&snapshot.edges, address));
    let runs = runs
        .iter()
        .filter_map(|(ends, sum)| Some((ends.0?, ends.1?, sum.taken)))
        .filter(|(start, end, _)| start <= end);

    let mut text = String::new();
    if format == Format::Bolt {
        let end =
            |address: &Option<u64>| address.map_or("X:0".into(), |address| format!("{address:x}"));
        edges.iter().for_each(|((from, to), sum)| {
            _ = writeln!(text, "B {} {} {} {}", end(from), end(to), sum.taken, sum.mispredicted)
        });
        runs.for_each(|(start, end, count)| _ = writeln!(text, "F {start:x} {end:x} {count}"));
        return Ok(text);
    }
    section(&mut text, runs.map(|(start, end, count)| format!("{start:x}-{end:x}:{count}")));
    if format == Format::Autofdo {
        let mut hits: BTreeMap<u64, u64> = BTreeMap::new();
        let inside = snapshot
            .samples
            .iter()
            .filter_map(|sample| Some((address(sample.place())?, sample.hits)));
        inside.for_each(|(address, count)| *hits.entry(address).or_default() += count);
        section(&mut text, hits.iter().map(|(address, count)| format!("{address:x}:{count}")));
    }
    // llvm-profgen counts calls from outside, whose source it takes to be at the address 1.
    let outside = (format == Format::Llvm).then_some(1_u64.wrapping_sub(base));
    let edges = edges.iter().filter_map(|((from, to), sum)| {
        Some(format!("{:x}->{:x}:{}", from.or(outside)?, (*to)?, sum.taken))
    });
    section(&mut text, edges);
    Ok(text)
}
