//! Collects the parts of a snapshot, and stores each of them once.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

use super::{Cgroup, Count, Function, Object, Position, Sample, Snapshot, Source, Tally};

/// A field such as an address has no end of values, and memory has.
const MOST_TALLIES: usize = 500_000;

#[derive(Default)]
pub struct Builder {
    pub snapshot: Snapshot,
    cgroups: HashMap<String, u32>,
    objects: HashMap<Object, u32>,
    /// By object, address, and a hash of the name and code: a build id can be missing or forged.
    functions: HashMap<(u32, u64, u64), u32>,
    sources: HashMap<(u32, String), u32>,
    positions: HashMap<Position, u32>,
    /// By the sample with no hits and no period.
    samples: HashMap<Sample, u32>,
    /// The count of each tally, by the tally with no count.
    tallies: HashMap<Tally, u64>,
    hasher: RandomState,
}

fn intern<K: Eq + Hash, T>(
    known: &mut HashMap<K, u32>,
    list: &mut Vec<T>,
    key: K,
    make: impl FnOnce(&K) -> T,
) -> u32 {
    *known.entry(key).or_insert_with_key(|key| {
        list.push(make(key));
        list.len() as u32 - 1
    })
}

impl Builder {
    /// `heading` has the counters and events, and nothing that refers to them.
    pub fn new(heading: Snapshot) -> Self {
        Self { snapshot: heading, ..Self::default() }
    }

    pub fn cgroup(&mut self, path: &str) -> u32 {
        if let Some(&index) = self.cgroups.get(path) {
            return index;
        }
        let counts = vec![Count::default(); self.snapshot.counters.len()];
        intern(&mut self.cgroups, &mut self.snapshot.cgroups, path.into(), |path| Cgroup {
            path: path.clone(),
            counts,
        })
    }

    pub fn add_counts(&mut self, path: &str, counts: &[Count]) {
        let index = self.cgroup(path) as usize;
        for (sum, count) in self.snapshot.cgroups[index].counts.iter_mut().zip(counts) {
            *sum += *count;
        }
    }

    pub fn object(&mut self, object: Object) -> u32 {
        intern(&mut self.objects, &mut self.snapshot.objects, object, Object::clone)
    }

    pub fn function(&mut self, function: Function) -> u32 {
        let key = (
            function.object,
            function.address,
            self.hasher.hash_one((&function.name, &function.code)),
        );
        intern(&mut self.functions, &mut self.snapshot.functions, key, |_| function)
    }

    /// Two objects can have different files at one path.
    pub fn source(&mut self, object: u32, path: &str) -> u32 {
        let source = |(_, path): &(u32, String)| Source { path: path.clone(), ..Source::default() };
        intern(&mut self.sources, &mut self.snapshot.sources, (object, path.into()), source)
    }

    pub fn position(&mut self, position: Position) -> u32 {
        intern(&mut self.positions, &mut self.snapshot.positions, position, Position::clone)
    }

    pub fn add_sample(&mut self, sample: Sample) {
        let place = Sample { hits: 0, period: 0, ..sample };
        let index = intern(&mut self.samples, &mut self.snapshot.samples, place, |place| *place);
        let sum = &mut self.snapshot.samples[index as usize];
        sum.hits += sample.hits;
        sum.period += sample.period;
    }

    pub fn add_tally(&mut self, path: &str, tally: Tally) {
        let (count, is_full) = (tally.count, self.tallies.len() >= MOST_TALLIES);
        let key = Tally { cgroup: self.cgroup(path), count: 0, ..tally };
        *match is_full && !self.tallies.contains_key(&key) {
            true => self.snapshot.lost.entry("breakdown_rows".into()).or_default(),
            false => self.tallies.entry(key).or_default(),
        } += count;
    }

    pub fn finish(mut self) -> Snapshot {
        self.snapshot.tallies =
            self.tallies.into_iter().map(|(tally, count)| Tally { count, ..tally }).collect();
        // Sorted samples compress better.
        self.snapshot.samples.sort_unstable();
        self.snapshot
    }
}
