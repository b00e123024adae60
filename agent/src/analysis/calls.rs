//! Stacks by the names of their functions, with inlined ones expanded.

use std::borrow::Cow;

use foldhash::HashMap;

use super::functions::Weight;
use crate::snapshot::{Site, Snapshot, Stack};

/// A function as a stack shows it.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Label<'a> {
    /// For code that has no symbol, its file's name in brackets.
    pub name: Cow<'a, str>,
    /// The path of the object.
    pub object: &'a str,
    pub is_named: bool,
}

/// One of the functions that are running at a site.
#[derive(Clone, Copy)]
pub struct Call {
    pub label: u32,
    /// The function whose code holds the site.
    pub function: Option<u32>,
    pub is_inlined: bool,
    /// The line of this function that the site is in.
    pub position: Option<u32>,
}

/// What each of a snapshot's sites is called.
pub struct Calls<'a> {
    pub labels: Vec<Label<'a>>,
    /// By site, outermost first.
    pub at_site: Vec<Vec<Call>>,
}

impl<'a> Calls<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let (mut labels, mut known) = (Vec::new(), HashMap::default());
        let mut intern = |label: Label<'a>| {
            *known.entry(label).or_insert_with_key(|label| {
                labels.push(label.clone());
                labels.len() as u32 - 1
            })
        };
        let calls = |&Site { place, position }: &Site| {
            let (object, function) =
                (&*snapshot.objects[place.object as usize].path, place.function);
            let own = match function {
                Some(function) => snapshot.functions[function as usize].name.as_str().into(),
                None if object.starts_with('[') => object.into(),
                None => format!("[{}]", object.rsplit('/').next().unwrap_or(object)).into(),
            };
            let at = |position: u32| &snapshot.positions[position as usize];
            let chain =
                std::iter::successors(Some(position), |inner| at((*inner)?).caller.map(Some));
            let mut calls: Vec<_> = chain
                .map(|position| {
                    let inlined = position.map(at).filter(|position| position.caller.is_some());
                    let name =
                        inlined.map_or_else(|| Cow::clone(&own), |it| it.inlined.as_str().into());
                    let is_named = function.is_some() || inlined.is_some();
                    let label = intern(Label { name, object, is_named });
                    Call { label, function, is_inlined: inlined.is_some(), position }
                })
                .collect();
            calls.reverse();
            calls
        };
        Self { at_site: snapshot.sites.iter().map(calls).collect(), labels }
    }
}

/// The stacks that lead to one function by the same names.
pub struct Node {
    /// The first of the calls that were merged into it.
    pub call: Call,
    /// An earlier node.
    pub parent: Option<u32>,
    pub own: Weight,
    /// With its descendants.
    pub total: Weight,
}

/// Merges stacks into a tree. It takes time for the frames that they have, not for their depth.
pub fn tree<'a>(
    snapshot: &Snapshot,
    calls: &Calls,
    stacks: impl IntoIterator<Item = &'a Stack>,
) -> Vec<Node> {
    let mut nodes: Vec<Node> = Vec::new();
    let mut children: HashMap<(Option<u32>, u32), u32> = HashMap::default();
    let (mut of_frame, mut unseen) = (HashMap::<u32, u32>::default(), Vec::new());
    for stack in stacks {
        let (mut next, mut node) = (Some(stack.frame), None);
        while let Some(frame) = next.filter(|_| node.is_none()) {
            node = of_frame.get(&frame).copied();
            unseen.extend(node.is_none().then_some(frame));
            next = snapshot.frames[frame as usize].caller;
        }
        while let Some(frame) = unseen.pop() {
            for &call in &calls.at_site[snapshot.frames[frame as usize].site as usize] {
                let parent = node;
                node = Some(*children.entry((parent, call.label)).or_insert_with(|| {
                    nodes.push(Node {
                        call,
                        parent,
                        own: Weight::default(),
                        total: Weight::default(),
                    });
                    nodes.len() as u32 - 1
                }));
            }
            of_frame.extend(node.map(|node| (frame, node)));
        }
        node.into_iter().for_each(|node| nodes[node as usize].own += stack);
    }
    for index in (0..nodes.len()).rev() {
        let Node { own, parent, total, .. } = &mut nodes[index];
        *total += *own;
        let (total, parent) = (*total, *parent);
        parent.into_iter().for_each(|parent| nodes[parent as usize].total += total);
    }
    nodes
}
