//! Collects the parts of a snapshot, and stores each of them once.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash, RandomState};

use foldhash::HashMap;

use super::{
    Cgroup, Count, Flow, Frame, Function, Object, Outcomes, Place, Position, Sample, Site,
    Snapshot, Source, Span, Stack, TRUNCATED, Tally,
};

/// A field such as an address has no end of values, and memory has.
const MOST_TALLIES: usize = 500_000;

#[derive(Default)]
pub struct Builder {
    pub snapshot: Snapshot,
    cgroups: HashMap<String, u32>,
    objects: HashMap<Object, u32>,
    /// By object, address and a hash of the name. A build id can be missing or forged, so a namesake
    /// with other code has the hash of that too.
    functions: HashMap<(u32, u64, u64), u32>,
    sites: HashMap<Place, u32>,
    frames: HashMap<Frame, u32>,
    /// By the stack with no hits and no period.
    stacks: HashMap<Stack, u32>,
    sources: HashMap<(u32, String), u32>,
    positions: HashMap<Position, u32>,
    /// By the sample with no hits and no period.
    samples: HashMap<Sample, u32>,
    /// The count of each tally, by the tally with no count.
    tallies: HashMap<Tally, u64>,
    /// By event and function.
    periods: HashMap<(u32, u32), u64>,
    edges: HashMap<Span, Outcomes>,
    runs: HashMap<Span, Outcomes>,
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
            pod: None,
        })
    }

    pub fn has_cgroup(&self, path: &str) -> bool {
        self.cgroups.contains_key(path)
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

    /// A function that has only been a caller has no code. It gets it when it is added again with it.
    pub fn function(&mut self, function: Function) -> u32 {
        let mut key = (function.object, function.address, self.hasher.hash_one(&function.name));
        if let Some(&index) = self.functions.get(&key) {
            let known = &mut self.snapshot.functions[index as usize];
            if known.code.is_empty() && (!function.code.is_empty() || known.why_no_code.is_empty())
            {
                (known.size, known.code) = (function.size, function.code);
                known.why_no_code = function.why_no_code;
                return index;
            }
            // The kernel patches its code as it boots and runs, so no two hosts have the same.
            let is_patched = function.size == known.size
                && self.snapshot.objects[function.object as usize].is_kernel;
            if function.code.is_empty() || function.code == known.code || is_patched {
                return index;
            }
            key.2 = self.hasher.hash_one((&function.name, &function.code));
        }
        intern(&mut self.functions, &mut self.snapshot.functions, key, |_| function)
    }

    pub fn site(&mut self, place: Place) -> u32 {
        intern(&mut self.sites, &mut self.snapshot.sites, place, |&place| Site {
            place,
            position: None,
        })
    }

    /// The site at the root of a stack that was cut short.
    pub fn truncated(&mut self) -> u32 {
        let object = self.object(Object { path: TRUNCATED.into(), ..Object::default() });
        self.site(Place { object, function: None, offset: 0 })
    }

    /// Gives the samples whose stacks were lost one that is only a cut, so that both add up alike.
    pub fn mark_lost_stacks(&mut self) {
        let mut lost: BTreeMap<(u32, u32), [u64; 2]> = BTreeMap::new();
        for sample in &self.snapshot.samples {
            let [hits, period] = lost.entry((sample.event, sample.cgroup)).or_default();
            (*hits, *period) = (*hits + sample.hits, period.saturating_add(sample.period));
        }
        for stack in &self.snapshot.stacks {
            let [hits, period] = lost.entry((stack.event, stack.cgroup)).or_default();
            (*hits, *period) =
                (hits.saturating_sub(stack.hits), period.saturating_sub(stack.period));
        }
        for ((event, cgroup), [hits, period]) in lost.into_iter().filter(|(_, [hits, _])| *hits > 0)
        {
            let site = self.truncated();
            let frame = self.frame(Frame { site, caller: None });
            self.add_stack(Stack { event, cgroup, frame, hits, period });
        }
    }

    pub fn frame(&mut self, frame: Frame) -> u32 {
        intern(&mut self.frames, &mut self.snapshot.frames, frame, |frame| *frame)
    }

    pub fn add_stack(&mut self, stack: Stack) {
        let key = Stack { hits: 0, period: 0, ..stack };
        let index = intern(&mut self.stacks, &mut self.snapshot.stacks, key, |key| *key);
        let sum = &mut self.snapshot.stacks[index as usize];
        (sum.hits, sum.period) = (sum.hits + stack.hits, sum.period.saturating_add(stack.period));
    }

    /// Two objects can have different files at one path.
    pub fn source(&mut self, object: u32, path: &str) -> u32 {
        let source = |(_, path): &(u32, String)| Source { path: path.clone(), ..Source::default() };
        intern(&mut self.sources, &mut self.snapshot.sources, (object, path.into()), source)
    }

    pub fn position(&mut self, position: Position) -> u32 {
        intern(&mut self.positions, &mut self.snapshot.positions, position, Position::clone)
    }

    /// Adds the event, cgroup, hits and period of `sample` at a place.
    pub fn add_sample(&mut self, Place { object, function, offset }: Place, sample: Sample) {
        let key = Sample { object, function, offset, hits: 0, period: 0, ..sample };
        let index = intern(&mut self.samples, &mut self.snapshot.samples, key, |key| *key);
        let sum = &mut self.snapshot.samples[index as usize];
        (sum.hits, sum.period) = (sum.hits + sample.hits, sum.period.saturating_add(sample.period));
        if let Some(function) = function {
            let period = self.periods.entry((sample.event, function)).or_default();
            *period = period.saturating_add(sample.period);
        }
    }

    /// Of a function's samples so far.
    pub fn period(&self, event: u32, function: u32) -> u64 {
        self.periods.get(&(event, function)).copied().unwrap_or(0)
    }

    pub fn add_edge(&mut self, span: Span, outcomes: Outcomes) {
        *self.edges.entry(span).or_default() += outcomes;
    }

    pub fn add_run(&mut self, span: Span, outcomes: Outcomes) {
        *self.runs.entry(span).or_default() += outcomes;
    }

    pub fn add_tally(&mut self, path: &str, tally: Tally) {
        let (count, is_full) = (tally.count, self.tallies.len() >= MOST_TALLIES);
        let key = Tally { cgroup: self.cgroup(path), count: 0, ..tally };
        *match is_full && !self.tallies.contains_key(&key) {
            true => self.snapshot.lost.entry("breakdown_rows".into()).or_default(),
            false => self.tallies.entry(key).or_default(),
        } += count;
    }

    /// Changes the place of every sample, site and branch. No site may be added afterwards.
    pub fn move_places(&mut self, to: impl Fn(Place) -> Place) {
        (self.samples, self.periods) = Default::default();
        for sample in std::mem::take(&mut self.snapshot.samples) {
            self.add_sample(to(sample.place()), sample);
        }
        self.snapshot.sites.iter_mut().for_each(|site| site.place = to(site.place));
        for sums in [&mut self.edges, &mut self.runs] {
            for (span, outcomes) in std::mem::take(sums) {
                let span = Span { from: to(span.from), to: to(span.to), ..span };
                *sums.entry(span).or_default() += outcomes;
            }
        }
    }

    pub fn finish(mut self) -> Snapshot {
        self.snapshot.tallies =
            self.tallies.into_iter().map(|(tally, count)| Tally { count, ..tally }).collect();
        for (flows, sums) in
            [(&mut self.snapshot.edges, self.edges), (&mut self.snapshot.runs, self.runs)]
        {
            flows.extend(sums.into_iter().map(|(span, outcomes)| Flow { span, outcomes }));
            flows.sort_unstable_by_key(|flow| flow.span);
        }
        // Sorted samples compress better.
        self.snapshot.samples.sort_unstable();
        self.snapshot.stacks.sort_unstable();
        self.snapshot
    }
}
