//! One line for each stack: the cgroup and the functions, outermost first, and then a number.

use std::io::Write;

use anyhow::{Result, ensure};

use crate::analysis::flames::Tree;
use crate::analysis::functions::Measure;
use crate::names::printable;
use crate::snapshot::Snapshot;

/// Every line spells out its whole stack, so a small snapshot can make a very large text.
const LIMIT: usize = 4 << 30;

/// A name that stays one frame for whatever reads the line, and that XML can hold.
pub fn frame(name: &str) -> String {
    let mut name = printable(name).trim().replace(';', ":").replace(['\u{fffe}', '\u{ffff}'], "�");
    // A number after a blank would be taken for the first count of a differential line.
    if let Some(blank) = name.rfind(' ')
        && name[blank + 1..].bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
    {
        name.replace_range(blank..=blank, "_");
    }
    if name.is_empty() { "[unnamed]".into() } else { name }
}

pub fn write(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    event: &str,
    measure: Measure,
) -> Result<()> {
    let mut tree = Tree::default();
    let ends = tree.add(snapshot, event, frame)?;
    let name = |node: u32| tree.names[tree.nodes[node as usize].name as usize].as_str();
    let mut lengths: Vec<usize> = Vec::with_capacity(tree.nodes.len());
    for (node, index) in tree.nodes.iter().zip(0..) {
        lengths.push(node.parent.map_or(0, |it| lengths[it as usize]) + 1 + name(index).len());
    }
    let size = ends
        .iter()
        .flat_map(|(cgroup, ends)| ends.keys().map(|node| cgroup.len() + lengths[*node as usize]));
    ensure!(
        size.sum::<usize>() <= LIMIT,
        "its stacks come to more than the limit of {} GiB of text; choose a part with --cgroup",
        LIMIT >> 30
    );

    let (mut names, mut line) = (Vec::new(), String::new());
    for (cgroup, ends) in &ends {
        let cgroup = frame(cgroup);
        for (node, weight) in ends {
            names.extend(tree.path(*node).map(name));
            line.clone_from(&cgroup);
            names.drain(..).rev().for_each(|name| line.extend([";", name]));
            writeln!(out, "{line} {}", measure.of(*weight))?;
        }
    }
    Ok(())
}
