//! What call stacks tell: how good they are, each function's inclusive cost, and its callers.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use foldhash::HashMap;

use super::calls::{self, Calls, Node};
use super::functions::Weight;
use crate::names;
use crate::snapshot::{Snapshot, TRUNCATED};

/// Callers with less than this part of a function's cost are left out of its tree.
const SMALLEST_CALLER: u64 = 100;
/// Each level takes time for every way to the function.
const DEEPEST_CALLER: usize = 256;
/// Functions that one part of a name may match.
const MOST_MATCHES: usize = 16;

/// Of the stacks of one event.
#[derive(Clone, Copy, Default)]
pub struct Quality {
    pub weight: Weight,
    /// The hits whose stack reached its root.
    pub complete: u64,
    /// The frames of all hits, and those of them that have a name.
    pub frames: u64,
    pub named: u64,
}

pub fn quality(snapshot: &Snapshot) -> Vec<Quality> {
    // For each frame with its callers: whether it is cut, and how many frames there are and are named.
    let mut chains: Vec<(bool, u64, u64)> = Vec::with_capacity(snapshot.frames.len());
    for frame in &snapshot.frames {
        let (is_cut, frames, named) =
            frame.caller.map_or((false, 0, 0), |caller| chains[caller as usize]);
        let place = snapshot.sites[frame.site as usize].place;
        chains.push(match snapshot.objects[place.object as usize].path == TRUNCATED {
            true => (true, frames, named),
            false => (is_cut, frames + 1, named + u64::from(place.function.is_some())),
        });
    }
    let mut all = vec![Quality::default(); snapshot.events.len()];
    for stack in &snapshot.stacks {
        let (sum, (is_cut, frames, named)) =
            (&mut all[stack.event as usize], chains[stack.frame as usize]);
        sum.weight += stack;
        sum.complete += if is_cut { 0 } else { stack.hits };
        sum.frames = sum.frames.saturating_add(frames.saturating_mul(stack.hits));
        sum.named = sum.named.saturating_add(named.saturating_mul(stack.hits));
    }
    all
}

/// For each node, whether none of its ancestors has its label. Only those count towards a function's
/// total, or recursion would count a sample many times.
pub fn outermost(nodes: &[Node]) -> Vec<bool> {
    // The first child of the roots and of each node, and each node's next sibling.
    let (mut first, mut next) = (vec![None; nodes.len() + 1], vec![None; nodes.len()]);
    for (index, node) in nodes.iter().enumerate() {
        next[index] = first[node.parent.map_or(0, |parent| parent as usize + 1)].replace(index);
    }
    let (mut is_outermost, mut running) =
        (vec![false; nodes.len()], HashMap::<u32, u32>::default());
    let (mut path, mut coming) = (Vec::new(), first[0]);
    loop {
        if let Some(index) = coming {
            let depth = running.entry(nodes[index].call.label).or_default();
            is_outermost[index] = *depth == 0;
            *depth += 1;
            path.push(index);
            coming = first[index + 1];
        } else if let Some(index) = path.pop() {
            *running.entry(nodes[index].call.label).or_default() -= 1;
            coming = next[index];
        } else {
            return is_outermost;
        }
    }
}

/// Each function's own weight, and that with all that it calls.
pub fn by_label(nodes: &[Node], is_outermost: &[bool]) -> HashMap<u32, [Weight; 2]> {
    let mut sums: HashMap<u32, [Weight; 2]> = HashMap::default();
    for (node, &is_outermost) in nodes.iter().zip(is_outermost) {
        let [own, total] = sums.entry(node.call.label).or_default();
        *own += node.own;
        *total += if is_outermost { node.total } else { Weight::default() };
    }
    sums
}

/// For each function, the period of the costliest of the others that it calls.
fn largest_callees(nodes: &[Node], is_outermost: &[bool]) -> HashMap<u32, u64> {
    let mut sums: HashMap<(u32, u32), Weight> = HashMap::default();
    for node in nodes {
        let Some(parent) = node.parent.filter(|it| is_outermost[*it as usize]) else { continue };
        *sums.entry((nodes[parent as usize].call.label, node.call.label)).or_default() +=
            node.total;
    }
    let mut largest: HashMap<u32, u64> = HashMap::default();
    for ((caller, _), sum) in sums.into_iter().filter(|((caller, callee), _)| caller != callee) {
        let known = largest.entry(caller).or_default();
        *known = sum.period.max(*known);
    }
    largest
}

pub struct Cost {
    pub event: u32,
    pub cgroup: u32,
    pub label: u32,
    pub own: Weight,
    /// With all that it calls.
    pub total: Weight,
    /// Whether 99% of that is in one function that it calls, as with a thread's start-up code.
    pub only_leads_on: bool,
}

/// In the order of the events, and then costliest first.
pub fn costs(snapshot: &Snapshot, calls: &Calls) -> Vec<Cost> {
    let mut stacks: Vec<_> = snapshot.stacks.iter().collect();
    stacks.sort_unstable();
    let mut all = Vec::new();
    for group in stacks.chunk_by(|a, b| (a.event, a.cgroup) == (b.event, b.cgroup)) {
        let nodes = calls::tree(snapshot, calls, group.iter().copied());
        let (event, cgroup) = (group[0].event, group[0].cgroup);
        let is_outermost = outermost(&nodes);
        let largest = largest_callees(&nodes, &is_outermost);
        for (label, [own, total]) in by_label(&nodes, &is_outermost) {
            let most = total.period - total.period / 100;
            let only_leads_on = largest.get(&label).is_some_and(|callee| *callee >= most);
            all.push(Cost { event, cgroup, label, own, total, only_leads_on });
        }
    }
    all.sort_unstable_by_key(|it| (it.event, Reverse(it.total.period), it.cgroup, it.label));
    all
}

/// A function, and then the tree of its callers in the order in which it is read.
pub struct Callers {
    pub event: u32,
    /// Of the whole event.
    pub all: Weight,
    pub rows: Vec<Caller>,
}

pub struct Caller {
    /// 0 for the function itself, 1 for what calls it, and so on.
    pub depth: usize,
    pub label: u32,
    pub weight: Weight,
    /// Whether it is the one way in which the row before was called.
    pub is_only: bool,
}

/// The callers of each of `labels` that the event's stacks have, costliest first.
pub fn callers(snapshot: &Snapshot, calls: &Calls, event: u32, labels: &[u32]) -> Vec<Callers> {
    let nodes =
        calls::tree(snapshot, calls, snapshot.stacks.iter().filter(|stack| stack.event == event));
    let (is_outermost, mut all) = (outermost(&nodes), Weight::default());
    nodes.iter().for_each(|node| all += node.own);
    // Each of a function's nodes climbs towards its root, and carries its own weight along.
    let group = |climbers: Vec<(u32, Weight)>| {
        let mut groups: HashMap<u32, (Weight, Vec<_>)> = HashMap::default();
        for (node, weight) in climbers {
            let Node { call, parent, .. } = &nodes[node as usize];
            let (sum, onward) = groups.entry(call.label).or_default();
            *sum += weight;
            onward.extend(parent.map(|parent| (parent, weight)));
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_unstable_by_key(|(label, (sum, _))| (Reverse(sum.period), *label));
        groups
    };
    let starts = nodes
        .iter()
        .zip(0..)
        .filter(|(node, index)| is_outermost[*index as usize] && labels.contains(&node.call.label));
    let tree = |(label, (whole, onward)): (u32, (Weight, _))| {
        let (mut rows, mut unread) =
            (Vec::new(), vec![(Caller { depth: 0, label, weight: whole, is_only: false }, onward)]);
        while let Some((row, onward)) = unread.pop() {
            let large = group(if row.depth < DEEPEST_CALLER { onward } else { Vec::new() })
                .into_iter()
                .filter(|(_, (sum, _))| {
                    sum.period >= whole.period.div_ceil(SMALLEST_CALLER).max(1)
                });
            unread.extend(large.rev().map(|(label, (weight, onward))| {
                (
                    Caller { depth: row.depth + 1, label, weight, is_only: weight == row.weight },
                    onward,
                )
            }));
            rows.push(row);
        }
        Callers { event, all, rows }
    };
    group(starts.map(|(node, index)| (index, node.total)).collect()).into_iter().map(tree).collect()
}

/// For each event, the callers of the functions that have this name, or else this in their name.
pub fn callers_of(snapshot: &Snapshot, calls: &Calls, given: &str) -> Result<Vec<Callers>> {
    ensure!(
        !snapshot.stacks.is_empty(),
        "the snapshot has no call stacks; `agent trace -g` records them"
    );
    let (given, names) = (given.trim(), calls.labels.iter().map(|label| &label.name));
    let matching = |matches: &dyn Fn(&str) -> bool| -> Vec<u32> {
        names.clone().zip(0..).filter(|(name, _)| matches(name)).map(|(_, label)| label).collect()
    };
    let mut labels = matching(&|name| name == given);
    if labels.is_empty() {
        labels = matching(&|name| name.to_lowercase().contains(&given.to_lowercase()));
        ensure!(
            labels.len() <= MOST_MATCHES,
            "{} functions have {given} in their name; give more of it",
            labels.len()
        );
    }
    let events = 0..snapshot.events.len() as u32;
    let trees: Vec<_> = events.flat_map(|event| callers(snapshot, calls, event, &labels)).collect();
    ensure!(
        !trees.is_empty(),
        "no stack has the function {given}{}",
        names::suggestion(given, names)
    );
    Ok(trees)
}
