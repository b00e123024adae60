//! An interactive SVG, which inferno draws.
//!
//! inferno takes every stack as a line of text, so it is given only the boxes that can be seen.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use inferno::flamegraph::{Options, TextTruncateDirection, from_lines};

use super::folded;
use super::table::{self, shorten};
use crate::analysis::diff::{self, Sides};
use crate::analysis::flames::{Ends, Tree};
use crate::analysis::functions::Measure;
use crate::analysis::{percent, profile};
use crate::snapshot::Snapshot;

/// Of a deeper stack, the outermost and the innermost frames are drawn.
const OUTER_FRAMES: u32 = 384;
const INNER_FRAMES: u32 = 32;
const LEFT_OUT: &str = "[frames left out]";
/// A box needs one part in this many of the width.
const NARROWEST: u64 = 10_000;
/// The widest boxes are drawn, until there are this many or their lines come to this many bytes.
const MOST_BOXES: usize = 20_000;
const MOST_TEXT: usize = 64 << 20;

/// The width, and for a differential graph what it was before.
type Widths = [u64; 2];

/// A cgroup, or a function in its stacks.
struct Flame {
    name: u32,
    /// An earlier one.
    parent: Option<usize>,
    /// With its descendants.
    widths: Widths,
}

fn add(sum: &mut Widths, more: Widths) {
    *sum = [sum[0] + more[0], sum[1] + more[1]];
}

fn frame(name: &str) -> String {
    folded::frame(&shorten(name, 400))
}

/// For each node, the innermost of its outer frames.
fn outer_frames(tree: &Tree) -> Vec<u32> {
    let mut outer = Vec::with_capacity(tree.nodes.len());
    for (node, index) in tree.nodes.iter().zip(0..) {
        let above = node.parent.filter(|_| node.depth > OUTER_FRAMES);
        outer.push(above.map_or(index, |parent| outer[parent as usize]));
    }
    outer
}

/// The node that stands for `end` once the middle of a deep stack is left out.
fn shallow(tree: &mut Tree, end: u32, outer: u32) -> u32 {
    if tree.nodes[end as usize].depth <= OUTER_FRAMES + 1 + INNER_FRAMES {
        return end;
    }
    let inner = tree.path(end).take(INNER_FRAMES as usize);
    let inner: Vec<_> = inner.map(|node| tree.nodes[node as usize].name).collect();
    let gap = tree.name(LEFT_OUT.into());
    let gap = tree.child(Some(outer), gap);
    inner.into_iter().rev().fold(gap, |parent, name| tree.child(Some(parent), name))
}

/// The boxes of at least the width `least`, each after its parent.
fn flames(
    tree: &mut Tree,
    cgroups: BTreeMap<String, Vec<(u32, Widths)>>,
    least: u64,
) -> Vec<Flame> {
    let (mut flames, mut sums, outer) = (Vec::new(), Vec::new(), outer_frames(tree));
    for (cgroup, ends) in cgroups {
        let (mut widths, mut reached) = ([0; 2], Vec::new());
        for (end, own) in ends.into_iter().filter(|(_, own)| *own != [0; 2]) {
            let end = shallow(tree, end, outer[end as usize]);
            sums.resize(tree.nodes.len(), [0; 2]);
            for node in tree.path(end) {
                reached.extend((sums[node as usize] == [0; 2]).then_some(node));
                add(&mut sums[node as usize], own);
            }
            add(&mut widths, own);
        }
        let mut drawn = HashMap::from_iter([(None, flames.len())]);
        flames.push(Flame { name: tree.name(frame(&cgroup)), parent: None, widths });
        let reached = reached.into_iter().map(|it| (it, std::mem::take(&mut sums[it as usize])));
        let mut wide: Vec<_> = reached.filter(|(_, widths)| widths[0] >= least).collect();
        wide.sort_unstable();
        for (index, widths) in wide {
            let node = tree.nodes[index as usize];
            drawn.insert(Some(index), flames.len());
            flames.push(Flame {
                name: node.name,
                parent: drawn.get(&node.parent).copied(),
                widths,
            });
        }
    }
    flames
}

/// The names that lead to each of the widest boxes, with what its drawn children leave of it, in
/// the order of the names. Also the width of the widest box that there was no room for.
fn widest<'a>(tree: &'a Tree, flames: &[Flame]) -> (Vec<(Vec<&'a str>, Widths)>, Option<u64>) {
    let mut order: Vec<_> =
        (0..flames.len()).filter(|index| flames[*index].widths[0] > 0).collect();
    order.sort_by_key(|index| Reverse(flames[*index].widths[0]));
    let mut lines: Vec<(Vec<&str>, Widths)> = Vec::new();
    let (mut line_of, mut text, mut left_out) = (HashMap::<usize, usize>::default(), 0, None);
    for index in order {
        let Flame { name, parent, widths } = flames[index];
        if lines.len() == MOST_BOXES || text > MOST_TEXT {
            left_out = Some(widths[0]);
            break;
        }
        let mut names = Vec::new();
        if let Some(parent) = parent {
            let (above, rest) = &mut lines[line_of[&parent]];
            *rest = [rest[0] - widths[0], rest[1] - widths[1]];
            names.clone_from(above);
        }
        names.push(&tree.names[name as usize]);
        text += names.iter().map(|name| name.len() + size_of::<&str>()).sum::<usize>();
        line_of.insert(index, lines.len());
        lines.push((names, widths));
    }
    lines.retain(|(_, rest)| *rest != [0; 2]);
    lines.sort_unstable();
    (lines, left_out)
}

/// `before` has the samples to compare with, and the factor that puts them on the same scale.
fn draw(
    out: &mut dyn Write,
    mut tree: Tree,
    (ends, before): (Ends, Option<(Ends, f64)>),
    (event, measure): (&str, Measure),
    subtitle: String,
) -> Result<()> {
    let (mut cgroups, scale) = (BTreeMap::<_, Vec<_>>::new(), before.as_ref().map(|it| it.1));
    let mut all = [0; 2];
    for (side, ends) in [ends].into_iter().chain(before.map(|it| it.0)).enumerate() {
        for (cgroup, ends) in ends {
            cgroups.entry(cgroup).or_default().extend(ends.into_iter().map(|(end, weight)| {
                let mut widths = [0; 2];
                widths[side] = measure.of(weight);
                add(&mut all, widths);
                (end, widths)
            }));
        }
    }
    ensure!(all[0] > 0, "it has no samples of {event} to draw");
    // inferno multiplies a difference by 150 in an `isize`.
    let fits = |scale| (all[0] as f64).max(all[1] as f64 * scale) < (isize::MAX / 256) as f64;
    ensure!(scale.is_none_or(fits), "the samples add up to too much; use --weight hits");
    let flames = flames(&mut tree, cgroups, all[0].div_ceil(NARROWEST));
    let (lines, left_out) = widest(&tree, &flames);
    // A cgroup that has no box still has its part of the width.
    let rest = all[0] - lines.iter().map(|(_, widths)| widths[0]).sum::<u64>();
    let rest = (rest > 0).then(|| format!("[other cgroups] {rest}"));
    let lines = lines.into_iter().map(|(names, [width, before])| match scale {
        Some(scale) => format!("{} {:.0} {width}", names.join(";"), before as f64 * scale),
        None => format!("{} {width}", names.join(";")),
    });
    let lines: Vec<_> = lines.chain(rest).collect();

    let mut options = Options::default();
    options.title = frame(event);
    options.subtitle = Some(left_out.map_or(subtitle.clone(), |width| {
        format!("{subtitle}; no room for boxes of {:.2}% or less", percent(width, all[0]))
    }));
    options.count_name = match measure {
        Measure::Hits => "samples",
        Measure::Period if profile::is_clock(event) => "ns",
        Measure::Period => "events",
    }
    .into();
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.deterministic = true;
    // inferno's own order puts `a::b` between `a` and `a;c`, which splits the box of `a`. For a
    // chart it keeps ours, and draws the last line first.
    options.flame_chart = true;
    Ok(from_lines(&mut options, lines.iter().rev().map(String::as_str), out)?)
}

pub fn write(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    event: &str,
    measure: Measure,
) -> Result<()> {
    let mut tree = Tree::default();
    let ends = tree.add(snapshot, event, frame)?;
    let place = if snapshot.host.is_empty() { "" } else { " on " };
    let host = shorten(&snapshot.host, 60);
    let subtitle = frame(&format!("{}{place}{host}", table::time(snapshot.duration_ns)));
    draw(out, tree, (ends, None), (event, measure), subtitle)
}

/// The widths are those after. A box is red if its own rate has risen, and blue if it has fallen.
pub fn write_diff(
    out: &mut dyn Write,
    sides: Sides<&Snapshot>,
    event: &str,
    measure: Measure,
) -> Result<()> {
    let (mut tree, show) = (Tree::default(), |name: &str| frame(diff::plain_name(name)));
    let pairing = diff::Pairing::new(sides);
    let before = tree.add(sides.before, event, show)?;
    let before = before.into_iter().map(|(path, ends)| (pairing.after(&path), ends)).collect();
    let after = tree.add(sides.after, event, show)?;
    let scale = sides.after.duration_ns as f64 / sides.before.duration_ns as f64;
    let subtitle = "widths are those after; red costs more each second than before, and blue less";
    draw(out, tree, (after, Some((before, scale))), (event, measure), subtitle.into())
}
