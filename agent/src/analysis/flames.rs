//! The stacks of one event as a tree of names, which two snapshots can share.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::calls::Calls;
use super::functions::Weight;
use super::profile;
use crate::snapshot::Snapshot;

#[derive(Clone, Copy)]
pub struct Node {
    pub name: u32,
    /// An earlier node.
    pub parent: Option<u32>,
    /// 1 for a root.
    pub depth: u32,
}

/// Cgroups share the nodes, so its size follows the frames and not the frames times the cgroups.
#[derive(Default)]
pub struct Tree {
    pub names: Vec<String>,
    pub nodes: Vec<Node>,
    known_names: HashMap<String, u32>,
    known_nodes: HashMap<(Option<u32>, u32), u32>,
}

/// The samples by the path of their cgroup, and by the node at which their stack ends.
pub type Ends = BTreeMap<String, BTreeMap<u32, Weight>>;

/// The first event that has stacks.
pub fn event(snapshot: &Snapshot) -> Result<&str> {
    let first = snapshot.stacks.iter().map(|stack| stack.event).min();
    let first =
        first.context("it has no call stacks: record with `agent trace -g` or `perf record -g`")?;
    Ok(&snapshot.events[first as usize])
}

impl Tree {
    pub fn name(&mut self, name: String) -> u32 {
        *self.known_names.entry(name).or_insert_with_key(|name| {
            self.names.push(name.clone());
            self.names.len() as u32 - 1
        })
    }

    pub fn child(&mut self, parent: Option<u32>, name: u32) -> u32 {
        *self.known_nodes.entry((parent, name)).or_insert_with(|| {
            let depth = parent.map_or(1, |parent| self.nodes[parent as usize].depth + 1);
            self.nodes.push(Node { name, parent, depth });
            self.nodes.len() as u32 - 1
        })
    }

    /// A node and its ancestors, innermost first.
    pub fn path(&self, node: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(node), |node| self.nodes[*node as usize].parent)
    }

    /// Adds all the samples of an event. Functions that `show` gives one name become one.
    pub fn add(
        &mut self,
        snapshot: &Snapshot,
        event: &str,
        show: impl Fn(&str) -> String,
    ) -> Result<Ends> {
        let snapshot = profile::complete(snapshot)?;
        let calls = Calls::new(&snapshot);
        let names: Vec<_> = calls.labels.iter().map(|label| self.name(show(&label.name))).collect();
        let mut of_frame: Vec<Option<u32>> = Vec::with_capacity(snapshot.frames.len());
        for frame in &snapshot.frames {
            let caller = frame.caller.and_then(|caller| of_frame[caller as usize]);
            of_frame.push(
                calls.at_site[frame.site as usize].iter().fold(caller, |parent, call| {
                    Some(self.child(parent, names[call.label as usize]))
                }),
            );
        }
        let event = snapshot.events.iter().position(|name| name == event);
        let mut by_cgroup = vec![Vec::new(); snapshot.cgroups.len()];
        for stack in snapshot.stacks.iter().filter(|stack| Some(stack.event as usize) == event) {
            by_cgroup[stack.cgroup as usize]
                .extend(of_frame[stack.frame as usize].zip(Some(stack)));
        }
        let mut ends = Ends::new();
        for (cgroup, stacks) in snapshot.cgroups.iter().zip(by_cgroup) {
            let ends = ends.entry(cgroup.path.clone()).or_default();
            stacks.into_iter().for_each(|(node, stack)| *ends.entry(node).or_default() += stack);
        }
        Ok(ends)
    }
}
