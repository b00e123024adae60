//! Lays a call tree out as a flame graph.

use serde::Serialize;

use crate::analysis::calls::Node;
use crate::analysis::functions::Weight;

/// A list for each property of the frames, which packs better and parses faster than a list of
/// frames. The first frame stands for all stacks, and each is followed by those that it calls.
#[derive(Default, Serialize)]
pub struct Flame {
    /// Each but the first has one.
    name: Vec<Option<u32>>,
    function: Vec<Option<u32>>,
    is_inlined: Vec<bool>,
    depth: Vec<u32>,
    /// Both in units of period.
    start: Vec<u64>,
    width: Vec<u64>,
    hits: Vec<u64>,
    own_hits: Vec<u64>,
}

impl Flame {
    pub fn frames(&self) -> usize {
        self.depth.len()
    }

    /// The costliest callee is on the left. There is no recursion, as a stack can be very deep.
    pub fn new(nodes: &[Node]) -> Self {
        // 0 is the first frame, and each node comes one later than in `nodes`.
        let (mut callees, mut all) = (vec![Vec::new(); nodes.len() + 1], Weight::default());
        for (index, node) in nodes.iter().enumerate() {
            callees[node.parent.map_or(0, |parent| parent as usize + 1)].push(index + 1);
            all += node.own;
        }
        let mut flame = Self::default();
        let mut unplaced = Vec::from_iter((!nodes.is_empty()).then_some((0_usize, 0, 0)));
        while let Some((index, depth, start)) = unplaced.pop() {
            let node = index.checked_sub(1).map(|index| &nodes[index]);
            let (total, own) = node.map_or((all, 0), |node| (node.total, node.own.hits));
            flame.name.push(node.map(|node| node.call.label));
            flame.function.push(node.and_then(|node| node.call.function));
            flame.is_inlined.push(node.is_some_and(|node| node.call.is_inlined));
            flame.depth.push(depth);
            flame.start.push(start);
            flame.width.push(total.period);
            flame.hits.push(total.hits);
            flame.own_hits.push(own);

            let width = |callee: &usize| nodes[callee - 1].total.period;
            callees[index].sort_by_key(width);
            let mut end = start + callees[index].iter().map(width).sum::<u64>();
            unplaced.extend(callees[index].iter().map(|callee| {
                end -= width(callee);
                (*callee, depth + 1, end)
            }));
        }
        flame
    }
}
