//! What merged snapshots say of themselves: where, when, what they measured, and their caveats.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use rangemap::RangeSet;

use crate::snapshot::{Counter, Ratio, Snapshot, Window};

/// Between the names of several hosts, or of several kernels.
const SEPARATOR: &str = ", ";

#[derive(Default)]
pub struct Heading {
    snapshots: usize,
    hosts: BTreeSet<String>,
    kernels: BTreeSet<String>,
    covered: RangeSet<i64>,
    /// The time of recordings that do not say when they were made.
    undated_ns: u64,
    counters: Names,
    events: Names,
    /// The counters whose breakdowns had different fields.
    mixed: BTreeSet<u32>,
    ratios: HashSet<String>,
    not_measured: HashSet<(String, String)>,
    notes: HashSet<String>,
}

/// Matches by name. A perf.data can have an event twice, and the second matches a second.
#[derive(Default)]
struct Names {
    indices: HashMap<(String, usize), u32>,
    /// By index, how many snapshots had it.
    seen: Vec<usize>,
}

/// Each name, with how often it has come before.
fn keys<'a>(names: impl Iterator<Item = &'a str>) -> impl Iterator<Item = (String, usize)> {
    let mut repeats = HashMap::default();
    names
        .map(move |name| (name.into(), *repeats.entry(name).and_modify(|it| *it += 1).or_insert(0)))
}

impl Names {
    /// Appends to `all` what is new, and returns the index there of each item.
    fn add<T: Clone>(&mut self, all: &mut Vec<T>, items: &[T], name: fn(&T) -> &str) -> Vec<u32> {
        let index = |(key, item): (_, &T)| {
            let index = *self.indices.entry(key).or_insert_with(|| {
                all.push(item.clone());
                self.seen.push(0);
                all.len() as u32 - 1
            });
            self.seen[index as usize] += 1;
            index
        };
        keys(items.iter().map(name)).zip(items).map(index).collect()
    }
}

impl Heading {
    /// Returns the indices in `all` of the snapshot's counters and events.
    pub fn add(&mut self, all: &mut Snapshot, snapshot: &Snapshot) -> (Vec<u32>, Vec<u32>) {
        self.snapshots += 1;
        let names = [(&mut self.hosts, &snapshot.host), (&mut self.kernels, &snapshot.kernel)];
        for (names, list) in names {
            names.extend(list.split(SEPARATOR).filter(|name| !name.is_empty()).map(String::from));
        }
        let mut undated_ns = snapshot.duration_ns;
        for window in snapshot.covered() {
            undated_ns = undated_ns.saturating_sub(window.end.abs_diff(window.start));
            self.covered.insert(window);
        }
        self.undated_ns += undated_ns;

        let counters = self.counters.add(&mut all.counters, &snapshot.counters, |it| &it.name);
        for (counter, &index) in snapshot.counters.iter().zip(&counters) {
            let Counter { by, histogram, .. } = &all.counters[index as usize];
            if (by, histogram) != (&counter.by, &counter.histogram) {
                self.mixed.insert(index);
            }
        }
        for ratio in snapshot.ratios.iter().filter(|ratio| self.ratios.insert(ratio.name.clone())) {
            all.ratios.push(Ratio {
                name: ratio.name.clone(),
                numerator: counters[ratio.numerator as usize],
                denominator: counters[ratio.denominator as usize],
            });
        }
        for (kind, number) in &snapshot.lost {
            let lost = all.lost.entry(kind.clone()).or_default();
            *lost = lost.saturating_add(*number);
        }
        for missing in &snapshot.not_measured {
            if self.not_measured.insert((missing.event.clone(), missing.reason.clone())) {
                all.not_measured.push(missing.clone());
            }
        }
        snapshot.notes.iter().for_each(|note| self.note(&mut all.notes, note.clone()));
        (counters, self.events.add(&mut all.events, &snapshot.events, |name| name))
    }

    /// How many of the snapshot's counters have no match yet.
    pub fn new_counters(&self, snapshot: &Snapshot) -> usize {
        let keys = keys(snapshot.counters.iter().map(|counter| counter.name.as_str()));
        keys.filter(|key| !self.counters.indices.contains_key(key)).count()
    }

    fn note(&mut self, notes: &mut Vec<String>, note: String) {
        if self.notes.insert(note.clone()) {
            notes.push(note);
        }
    }

    pub fn has_one_breakdown(&self, counter: u32) -> bool {
        !self.mixed.contains(&counter)
    }

    pub fn finish(mut self, all: &mut Snapshot) {
        let list = |names: &BTreeSet<String>| Vec::from_iter(names.clone()).join(SEPARATOR);
        (all.host, all.kernel) = (list(&self.hosts), list(&self.kernels));
        all.windows = Vec::from_iter(self.covered.iter().map(|window| Window {
            start_unix_ns: window.start,
            duration_ns: window.end.abs_diff(window.start),
        }));
        all.start_unix_ns = all.windows.first().map_or(0, |first| first.start_unix_ns);
        let dated = all.windows.iter().map(|window| window.duration_ns);
        all.duration_ns = dated.fold(self.undated_ns, u64::saturating_add);

        all.tallies.retain(|tally| self.has_one_breakdown(tally.counter));
        let mut notes = Vec::new();
        for &index in &self.mixed {
            let Counter { name, by, histogram, .. } = &mut all.counters[index as usize];
            (*by, *histogram) = Default::default();
            notes.push(format!(
                "{name} has totals only, as the merged snapshots differ in its --by or --hist"
            ));
        }
        let is_partial = |seen: &usize| *seen < self.snapshots;
        let counters = all.counters.iter().zip(&self.counters.seen);
        notes.extend(counters.filter(|(_, seen)| is_partial(seen)).map(|(counter, _)| {
            let name = &counter.name;
            format!("only some of the merged snapshots counted {name}; a cgroup that ran in the others too has an estimate")
        }));
        let events = all.events.iter().zip(&self.events.seen);
        notes.extend(
            events
                .filter(|(_, seen)| is_partial(seen))
                .map(|(name, _)| format!("only some of the merged snapshots sampled {name}")),
        );
        notes.into_iter().for_each(|note| self.note(&mut all.notes, note));
    }
}
