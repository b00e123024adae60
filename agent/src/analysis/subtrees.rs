//! The parts of a snapshot that belong to each cgroup and its descendants.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use super::counters;
use super::functions::Weight;
use crate::snapshot::{Count, Flow, Place, Pod, Sample, Snapshot, Stack};

/// Some of a snapshot's samples and branches.
#[derive(Clone, Copy, Default)]
pub struct Part<'a> {
    pub samples: &'a [Sample],
    pub stacks: &'a [Stack],
    pub edges: &'a [Flow],
    pub runs: &'a [Flow],
}

impl<'a> Part<'a> {
    pub fn whole(Snapshot { samples, stacks, edges, runs, .. }: &'a Snapshot) -> Self {
        Self { samples, stacks, edges, runs }
    }

    pub fn records(&self) -> usize {
        self.samples.len() + self.stacks.len() + self.edges.len() + self.runs.len()
    }

    pub fn weight(&self) -> Weight {
        let mut sum = Weight::default();
        self.samples.iter().for_each(|sample| sum += sample);
        sum
    }

    /// Each function, or object where there is none, hottest first. The offsets are 0.
    pub fn functions(&self) -> Vec<(Place, Weight)> {
        let mut sums = HashMap::<Place, Weight>::default();
        for sample in self.samples {
            *sums.entry(Place { offset: 0, ..sample.place() }).or_default() += sample;
        }
        // A function can have branches and no sample.
        for edge in self.edges.iter().filter(|edge| edge.span.from.function.is_some()) {
            sums.entry(Place { offset: 0, ..edge.span.from }).or_default();
        }
        let mut rows = Vec::from_iter(sums);
        rows.sort_unstable_by_key(|(place, weight)| (Reverse(weight.period), *place));
        rows
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Extent {
    /// All cgroups, where they have no common ancestor in the snapshot.
    Everything,
    WithDescendants,
    /// The tasks of a cgroup that has descendants too.
    OwnTasks,
}

pub struct Subtree<'a> {
    pub path: &'a str,
    pub extent: Extent,
    pub pod: Option<&'a Pod>,
    /// An earlier subtree.
    pub parent: Option<usize>,
    pub counts: Vec<Count>,
    /// Its cgroups, numbered in the order of the tree.
    cgroups: Range<u32>,
}

pub struct Subtrees<'a> {
    /// The first is the whole, and each is followed by its descendants.
    pub list: Vec<Subtree<'a>>,
    /// The place of each of the snapshot's cgroups in the order of the tree.
    ranks: Vec<u32>,
    /// Each by event and then by rank, so that a subtree's are neighbours.
    samples: Vec<Sample>,
    stacks: Vec<Stack>,
    edges: Vec<Flow>,
    runs: Vec<Flow>,
}

/// Something that has an event and a cgroup.
trait Record: Copy {
    fn owner(&self) -> (u32, u32);

    fn key(&self, ranks: &[u32]) -> (u32, u32) {
        (self.owner().0, ranks[self.owner().1 as usize])
    }
}

impl Record for Sample {
    fn owner(&self) -> (u32, u32) {
        (self.event, self.cgroup)
    }
}

impl Record for Stack {
    fn owner(&self) -> (u32, u32) {
        (self.event, self.cgroup)
    }
}

impl Record for Flow {
    fn owner(&self) -> (u32, u32) {
        (self.span.event, self.span.cgroup)
    }
}

fn sorted<T: Record>(records: &[T], ranks: &[u32]) -> Vec<T> {
    let mut records = records.to_vec();
    records.sort_by_key(|record| record.key(ranks));
    records
}

impl<'a> Subtrees<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let rows = counters::rows(snapshot);
        let rank_of: HashMap<_, _> = rows.iter().map(|row| row.path).zip(0..).collect();
        let ranks: Vec<u32> = snapshot.cgroups.iter().map(|it| rank_of[&*it.path]).collect();
        let (mut pods, mut is_sampled) = (vec![None; rows.len()], vec![false; rows.len()]);
        for (cgroup, rank) in snapshot.cgroups.iter().zip(&ranks) {
            pods[*rank as usize] = cgroup.pod.as_ref();
        }
        for sample in &snapshot.samples {
            is_sampled[ranks[sample.cgroup as usize] as usize] = true;
        }
        let mut ends = Vec::from_iter(1..=rows.len() as u32);
        for (rank, row) in rows.iter().enumerate().rev() {
            row.parent.into_iter().for_each(|parent| ends[parent] = ends[parent].max(ends[rank]));
        }

        let roots = || rows.iter().filter(|row| row.parent.is_none());
        let mut list = Vec::from_iter((roots().count() != 1).then(|| {
            let mut counts = vec![Count::default(); snapshot.counters.len()];
            for root in roots() {
                counts.iter_mut().zip(&root.total).for_each(|(sum, count)| *sum += *count);
            }
            let (extent, cgroups) = (Extent::Everything, 0..rows.len() as u32);
            Subtree { path: "", extent, pod: None, parent: None, counts, cgroups }
        }));
        let (everything, mut indices) = (list.first().map(|_| 0), Vec::new());
        for (rank, counters::Row { path, parent, own, total, .. }) in rows.into_iter().enumerate() {
            let parent = parent.map(|parent| indices[parent]).or(everything);
            let (pod, cgroups) = (pods[rank], rank as u32..ends[rank]);
            let has_run = is_sampled[rank] || own.iter().any(|count| count.enabled_ns > 0);
            let own = (has_run && cgroups.len() > 1).then(|| Subtree {
                path,
                extent: Extent::OwnTasks,
                pod,
                parent: Some(list.len()),
                counts: own.to_vec(),
                cgroups: cgroups.start..cgroups.start + 1,
            });
            indices.push(list.len());
            let extent = Extent::WithDescendants;
            list.push(Subtree { path, extent, pod, parent, counts: total, cgroups });
            list.extend(own);
        }
        Self {
            list,
            samples: sorted(&snapshot.samples, &ranks),
            stacks: sorted(&snapshot.stacks, &ranks),
            edges: sorted(&snapshot.edges, &ranks),
            runs: sorted(&snapshot.runs, &ranks),
            ranks,
        }
    }

    /// What one event has in a subtree.
    pub fn part(&self, subtree: &Subtree, event: u32) -> Part<'_> {
        fn slice<'a, T: Record>(all: &'a [T], ranks: &[u32], ends: [(u32, u32); 2]) -> &'a [T] {
            let [start, end] = ends.map(|end| all.partition_point(|it| it.key(ranks) < end));
            &all[start..end]
        }
        let ends = [(event, subtree.cgroups.start), (event, subtree.cgroups.end)];
        Part {
            samples: slice(&self.samples, &self.ranks, ends),
            stacks: slice(&self.stacks, &self.ranks, ends),
            edges: slice(&self.edges, &self.ranks, ends),
            runs: slice(&self.runs, &self.ranks, ends),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Extent::*;
    use super::*;
    use crate::snapshot::Cgroup;

    #[test]
    fn a_part_has_descendants_and_no_namesakes_or_other_events() {
        let cgroup = |path: &str| Cgroup { path: path.into(), ..Cgroup::default() };
        let sample = |(event, cgroup, hits)| Sample { event, cgroup, hits, ..Sample::default() };
        let snapshot = Snapshot {
            cgroups: ["/a/b/c", "/a-1", "/a", "/a/b"].map(cgroup).into(),
            samples: [(0, 1, 1), (1, 0, 5000), (0, 0, 10), (0, 2, 100)].map(sample).into(),
            ..Snapshot::default()
        };
        let all = Subtrees::new(&snapshot);
        let rows = all
            .list
            .iter()
            .map(|it| (it.path, it.extent, it.parent, all.part(it, 0).weight().hits));
        assert_eq!(
            Vec::from_iter(rows),
            [
                ("", Everything, None, 111),
                ("/a", WithDescendants, Some(0), 110),
                ("/a", OwnTasks, Some(1), 100),
                ("/a/b", WithDescendants, Some(1), 10),
                ("/a/b/c", WithDescendants, Some(3), 10),
                ("/a-1", WithDescendants, Some(0), 1),
            ]
        );
    }
}
