//! What one event has in one subtree of cgroups: functions, a flame graph and annotations.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use foldhash::HashMap;
use serde::Serialize;

use super::code::{Annotation, Code, Layout};
use super::flame::Flame;
use crate::analysis::calls::{self, Calls, Label, Node};
use crate::analysis::functions::Weight;
use crate::analysis::subtrees::Part;
use crate::analysis::{annotate, percent, stacks};
use crate::names::printable;
use crate::render::annotation;
use crate::render::table::count;
use crate::snapshot::{Place, Snapshot, TRUNCATED};

/// What decides a frame's colour.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    User,
    Kernel,
    Unnamed,
    Truncated,
}

#[derive(Serialize)]
pub struct Name {
    text: String,
    object: String,
    kind: Kind,
}

#[derive(Serialize)]
struct Row {
    name: u32,
    /// The function whose code holds it.
    function: Option<u32>,
    share: String,
    hits: String,
}

#[derive(Serialize)]
pub struct Profile {
    samples: String,
    own: Vec<Row>,
    /// Functions with all that they call. Empty without stacks.
    inclusive: Vec<Row>,
    pub flame: Flame,
    annotations: BTreeMap<u32, Annotation>,
}

/// Makes profiles, and keeps what they share.
pub struct Profiles<'a> {
    snapshot: &'a Snapshot,
    calls: Calls<'a>,
    /// Those of the labels of stacks come first.
    pub names: Vec<Name>,
    name_of: HashMap<Place, u32>,
    layouts: HashMap<u32, Layout>,
}

impl<'a> Profiles<'a> {
    /// `write` is given the code of each function, all of which would be too much to hold.
    pub fn new(
        snapshot: &'a Snapshot,
        mut write: impl FnMut(u32, &Code) -> Result<()>,
    ) -> Result<Self> {
        let in_kernel = snapshot.objects.iter().filter(|object| object.is_kernel);
        let in_kernel: HashSet<_> = in_kernel.map(|object| object.path.as_str()).collect();
        let name = |Label { name, object, is_named }: &Label| Name {
            text: printable(name),
            object: printable(object),
            kind: match *object {
                TRUNCATED => Kind::Truncated,
                _ if in_kernel.contains(object) => Kind::Kernel,
                _ if *is_named => Kind::User,
                _ => Kind::Unnamed,
            },
        };
        let calls = Calls::new(snapshot);
        let (mut names, mut name_of) =
            (Vec::from_iter(calls.labels.iter().map(name)), HashMap::default());
        for (place, _) in Part::whole(snapshot).functions() {
            name_of.insert(place, names.len() as u32);
            names.push(name(&Label {
                name: annotation::name(snapshot, place).into(),
                object: &snapshot.objects[place.object as usize].path,
                is_named: place.function.is_some(),
            }));
        }
        let mut sampled = BTreeMap::<u32, BTreeSet<u64>>::new();
        for histogram in annotate::histograms(snapshot) {
            sampled.entry(histogram.function).or_default().extend(histogram.offsets());
        }
        let mut layouts = HashMap::default();
        for (function, offsets) in sampled {
            let (code, layout) = Code::new(snapshot, function, offsets);
            write(function, &code)?;
            layouts.insert(function, layout);
        }
        Ok(Self { snapshot, calls, names, name_of, layouts })
    }

    pub fn of(&self, part: Part) -> Profile {
        let all = part.weight();
        let own =
            |(place, weight): (Place, _)| row(self.name_of[&place], place.function, weight, all);
        let nodes = calls::tree(self.snapshot, &self.calls, part.stacks);
        let annotations = annotate::histograms_in(self.snapshot, part).into_iter();
        Profile {
            samples: count(all.hits),
            own: part.functions().into_iter().map(own).collect(),
            inclusive: inclusive(&nodes),
            flame: Flame::new(&nodes),
            annotations: annotations
                .map(|it| (it.function, self.layouts[&it.function].annotate(self.snapshot, &it)))
                .collect(),
        }
    }
}

fn row(name: u32, function: Option<u32>, weight: Weight, all: Weight) -> Row {
    let share = format!("{:.2}", percent(weight.period, all.period));
    Row { name, function, share, hits: count(weight.hits) }
}

fn inclusive(nodes: &[Node]) -> Vec<Row> {
    // An inlined function can be in the code of many, and leads to the one where it cost the most.
    let (mut all, mut homes) = (Weight::default(), HashMap::default());
    for Node { call, own, total, .. } in nodes {
        all += *own;
        let here = (own.period, total.period, call.function);
        homes.entry(call.label).and_modify(|home| *home = here.max(*home)).or_insert(here);
    }
    let mut costs = Vec::from_iter(stacks::by_label(nodes, &stacks::outermost(nodes)));
    costs.sort_unstable_by_key(|(label, [_, total])| (Reverse(total.period), *label));
    costs.into_iter().map(|(label, [_, total])| row(label, homes[&label].2, total, all)).collect()
}
