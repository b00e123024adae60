//! A part of a snapshot, taken as the whole.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use crate::cgroup::is_within;
use crate::event::branches::Filter;
use crate::names;
use crate::snapshot::{BranchKind, Cgroup, Flow, Snapshot};

/// Where hierarchies are usually mounted. A snapshot may be read far from its host.
const MOUNT_POINTS: [&str; 4] =
    ["", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/perf_event", "/sys/fs/cgroup"];

fn tidy(given: &str) -> String {
    let names: Vec<_> = given.trim().split('/').filter(|name| !name.is_empty()).collect();
    format!("/{}", names.join("/"))
}

/// The path that `given` means, if the snapshot has that cgroup or one below it.
pub fn find_cgroup(snapshot: &Snapshot, given: &str) -> Option<String> {
    let path = tidy(given);
    let readings = MOUNT_POINTS.iter().filter_map(|mount| path.strip_prefix(mount));
    readings
        .map(|path| if path.is_empty() { "/" } else { path })
        .find(|top| snapshot.cgroups.iter().any(|cgroup| is_within(&cgroup.path, top)))
        .map(String::from)
}

/// Keeps one cgroup and its descendants.
pub fn to_cgroup(snapshot: &mut Snapshot, given: &str) -> Result<()> {
    let top = find_cgroup(snapshot, given).with_context(|| {
        let path = tidy(given);
        let hint = names::suggestion(&path, snapshot.cgroups.iter().map(|cgroup| &cgroup.path));
        format!("the snapshot has no cgroup {path}{hint}")
    })?;
    keep_cgroups(snapshot, |cgroup| is_within(&cgroup.path, &top));
    Ok(())
}

/// Keeps the cgroups of one pod, given as `NAMESPACE/NAME`.
pub fn to_pod(snapshot: &mut Snapshot, given: &str) -> Result<()> {
    let parts: Vec<_> = given.split('/').map(str::trim).filter(|part| !part.is_empty()).collect();
    let given = parts.join("/");
    let name =
        |cgroup: &Cgroup| cgroup.pod.as_ref().map(|pod| format!("{}/{}", pod.namespace, pod.name));
    let is_it = |cgroup: &Cgroup| name(cgroup).is_some_and(|it| it.eq_ignore_ascii_case(&given));
    if !snapshot.cgroups.iter().any(is_it) {
        let pods: BTreeSet<_> = snapshot.cgroups.iter().filter_map(name).collect();
        ensure!(!pods.is_empty(), "the snapshot names no pods; choose a cgroup with --cgroup");
        let form = if parts.len() == 2 { "" } else { " (expected NAMESPACE/NAME)" };
        bail!("the snapshot has no pod {given}{form}{}", names::suggestion(&given, pods));
    }
    keep_cgroups(snapshot, is_it);
    Ok(())
}

fn keep_cgroups(snapshot: &mut Snapshot, is_kept: impl Fn(&Cgroup) -> bool) {
    let kept = renumber(&mut snapshot.cgroups, is_kept);
    let keep = |cgroup: &mut u32| kept[*cgroup as usize].map(|index| *cgroup = index).is_some();
    snapshot.samples.retain_mut(|sample| keep(&mut sample.cgroup));
    snapshot.stacks.retain_mut(|stack| keep(&mut stack.cgroup));
    snapshot.tallies.retain_mut(|tally| keep(&mut tally.cgroup));
    for flows in [&mut snapshot.edges, &mut snapshot.runs] {
        flows.retain_mut(|flow| keep(&mut flow.span.cgroup));
    }
}

/// Keeps the samples of one event.
pub fn to_event(snapshot: &mut Snapshot, given: &str) -> Result<()> {
    let event =
        snapshot.events.iter().find(|event| event.eq_ignore_ascii_case(given.trim())).cloned();
    let event = event.with_context(|| {
        let sampled =
            if snapshot.events.is_empty() { "none".into() } else { snapshot.events.join(", ") };
        format!("{given} was not sampled (see `agent trace --sample`); the snapshot's sampled events: {sampled}")
    })?;
    let kept = renumber(&mut snapshot.events, |other| *other == event);
    let keep = |event: &mut u32| kept[*event as usize].map(|index| *event = index).is_some();
    snapshot.samples.retain_mut(|sample| keep(&mut sample.event));
    snapshot.stacks.retain_mut(|stack| keep(&mut stack.event));
    for flows in [&mut snapshot.edges, &mut snapshot.runs] {
        flows.retain_mut(|flow| keep(&mut flow.span.event));
    }
    Ok(())
}

/// Keeps the counts of one event, without its breakdowns.
pub fn to_counter(snapshot: &mut Snapshot, given: &str) -> Result<()> {
    let names = || snapshot.counters.iter().map(|counter| &counter.name);
    let index = names().position(|name| name.eq_ignore_ascii_case(given.trim()));
    let index = index.with_context(|| {
        let hint = names::suggestion(given, names());
        format!("{given} was not counted, as `agent trace -e {given}` would have done{hint}")
    })?;
    snapshot.counters = vec![snapshot.counters.swap_remove(index)];
    snapshot.cgroups.iter_mut().for_each(|cgroup| cgroup.counts = vec![cgroup.counts[index]]);
    (snapshot.ratios, snapshot.tallies) = Default::default();
    Ok(())
}

/// Keeps the chosen kinds of branch. The runs between all of them stay as true as they were.
pub fn to_branches(snapshot: &mut Snapshot, filter: Filter) {
    let unknown =
        snapshot.edges.iter().filter(|edge| edge.span.kind() == BranchKind::Unknown).count();
    if unknown > 0 && !filter.wants_every_kind() {
        snapshot.notes.push(format!(
            "{unknown} branches are left out, as neither their records nor any code tell their kind"
        ));
    }
    // x86 judges the level by the target.
    let in_kernel = |flow: &Flow| snapshot.objects[flow.span.to.object as usize].is_kernel;
    snapshot.edges.retain(|edge| {
        filter.accepts_kind(edge.span.kind()) && filter.accepts_level(in_kernel(edge))
    });
    snapshot.runs.retain(|run| filter.accepts_level(in_kernel(run)));
}

/// Removes items, and returns the new index of each old one.
fn renumber<T>(items: &mut Vec<T>, keep: impl Fn(&T) -> bool) -> Vec<Option<u32>> {
    let mut next = 0..;
    let indices = items.iter().map(|item| if keep(item) { next.next() } else { None }).collect();
    items.retain(keep);
    indices
}
