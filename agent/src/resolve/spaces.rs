//! The address space of each process, replayed in time from the kernel's records.
//!
//! Records wait as *pending* until the replay reaches their time, so that a sample is looked up in
//! the space as it was. `B` is what the caller attaches to each mapping.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::rc::Rc;

use foldhash::HashMap;
use rangemap::RangeMap;

use super::records::{Change, Record, Region};

/// No process has this id, so gaps are queued under it.
const EVERY_PROCESS: u32 = 0;
/// Forks followed back from a process to the program that it runs.
const ANCESTORS: usize = 64;

pub struct Mapping<B> {
    pub region: Region,
    /// When it was mapped. `None` if that was before the trace.
    pub time: Option<u64>,
    pub attached: B,
}

impl<B> Mapping<B> {
    pub fn file_offset(&self, address: u64) -> u64 {
        address.wrapping_sub(self.region.addresses.start).wrapping_add(self.region.offset)
    }
}

/// A mapping, and since when its addresses have meant what they mean.
struct Placed<B>(Rc<Mapping<B>>, u64);

impl<B> Clone for Placed<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<B> PartialEq for Placed<B> {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl<B> Eq for Placed<B> {}

#[derive(Default)]
struct Space<B> {
    /// Shared with the parent after a fork, until one of them maps something.
    ranges: Rc<RangeMap<u64, Placed<B>>>,
    /// Whether `ranges` is all of the process's code: it was seen from its exec, or listed.
    complete: bool,
    parent: u32,
    /// The times of its latest exec or fork, and of the exit of its main thread.
    began: Option<u64>,
    exited: Option<u64>,
}

enum Step<B> {
    Map(Rc<Mapping<B>>),
    Other(Change),
}

/// What is known of a process, with the pending records taken into account.
pub struct Lineage<B> {
    pub mappings: Vec<Rc<Mapping<B>>>,
    /// The process, or the ancestor that it was forked from, whose older mappings are not known.
    pub unlisted: Option<u32>,
}

#[derive(Default)]
pub struct Spaces<B> {
    spaces: HashMap<u32, Space<B>>,
    pending: HashMap<u32, VecDeque<(u64, Step<B>)>>,
    order: BinaryHeap<Reverse<(u64, u32)>>,
    blind_until: u64,
    /// Processes whose main thread has exited, and when they were found to be gone.
    exited: HashMap<u32, Option<u64>>,
}

impl<B: Default> Spaces<B> {
    pub fn add(&mut self, record: Record) {
        self.add_with(record, B::default());
    }

    pub fn add_with(&mut self, Record { time, pid, change }: Record, attached: B) {
        let (pid, step) = match change {
            Change::Map(region) if region.addresses.is_empty() => return,
            Change::Map(region) => {
                (pid, Step::Map(Rc::new(Mapping { region, time: Some(time), attached })))
            }
            gap @ Change::Gap { .. } => (EVERY_PROCESS, Step::Other(gap)),
            other => (pid, Step::Other(other)),
        };
        let steps = self.pending.entry(pid).or_default();
        steps.insert(steps.partition_point(|(other, _)| *other <= time), (time, step));
        self.order.push(Reverse((time, pid)));
    }

    /// Whether [`Self::advance`] would apply anything.
    pub fn changes_by(&self, time: u64) -> bool {
        self.order.peek().is_some_and(|Reverse((next, _))| *next <= time)
    }

    /// Applies the records up to `time`.
    pub fn advance(&mut self, time: u64) {
        while self.changes_by(time)
            && let Some(Reverse((_, pid))) = self.order.pop()
        {
            let steps = self.pending.entry(pid).or_default();
            let step = steps.pop_front();
            if steps.is_empty() {
                self.pending.remove(&pid);
            }
            step.into_iter().for_each(|(time, step)| self.apply(time, pid, step));
        }
    }

    fn apply(&mut self, time: u64, pid: u32, step: Step<B>) {
        match step {
            Step::Other(Change::Gap { until }) => {
                self.spaces.clear();
                self.blind_until = self.blind_until.max(until);
            }
            _ if time <= self.blind_until => {}
            Step::Map(mapping) => {
                let ranges = Rc::make_mut(&mut self.spaces.entry(pid).or_default().ranges);
                let addresses = mapping.region.addresses.clone();
                // `mprotect` reports a mapping again without changing what its addresses mean.
                let same =
                    ranges.get_key_value(&addresses.start).filter(|(range, Placed(old, _))| {
                        range.end >= addresses.end
                            && old.region.file == mapping.region.file
                            && old.file_offset(addresses.start) == mapping.region.offset
                    });
                let since = same.map_or(time, |(_, Placed(_, since))| *since);
                ranges.insert(addresses, Placed(mapping, since));
            }
            Step::Other(Change::Exec) => {
                self.exited.remove(&pid);
                let space = self.spaces.entry(pid).or_default();
                (space.ranges, space.complete) = (Rc::default(), true);
                (space.began, space.exited) = (Some(time), None);
            }
            Step::Other(Change::Fork { parent }) => {
                self.exited.remove(&pid);
                let inherited =
                    self.spaces.get(&parent).map(|space| (space.ranges.clone(), space.complete));
                let (ranges, complete) = inherited.unwrap_or_default();
                let (began, exited) = (Some(time), None);
                self.spaces.insert(pid, Space { ranges, complete, parent, began, exited });
            }
            Step::Other(_) => {
                self.spaces.entry(pid).and_modify(|space| space.exited = Some(time));
                self.exited.insert(pid, None);
            }
        }
    }

    /// The mapping at `address`, if it has been the same since `first`.
    pub fn find(&self, pid: u32, address: u64, first: u64) -> Option<Rc<Mapping<B>>> {
        let Placed(mapping, since) = self.spaces.get(&pid)?.ranges.get(&address)?;
        (*since <= first && self.blind_until < first).then(|| mapping.clone())
    }

    fn steps(&self, pid: u32) -> impl DoubleEndedIterator<Item = &(u64, Step<B>)> {
        self.pending.get(&pid).into_iter().flatten()
    }

    pub fn is_complete(&self, pid: u32) -> bool {
        self.spaces.get(&pid).is_some_and(|space| space.complete)
    }

    pub fn parent(&self, pid: u32) -> Option<u32> {
        let forked = self.steps(pid).rev().find_map(|(_, step)| match step {
            Step::Other(Change::Fork { parent }) => Some(*parent),
            _ => None,
        });
        forked.or_else(|| Some(self.spaces.get(&pid)?.parent)).filter(|parent| *parent != 0)
    }

    /// The time of the latest exec or fork, if that was during the trace.
    pub fn began(&self, pid: u32) -> Option<u64> {
        let pending = self.steps(pid).rev().find_map(|(time, step)| {
            matches!(step, Step::Other(Change::Exec | Change::Fork { .. })).then_some(*time)
        });
        pending.or_else(|| self.spaces.get(&pid)?.began)
    }

    /// The first exec, fork or exit after `began`.
    pub fn ended(&self, pid: u32, began: u64) -> Option<u64> {
        let applied = self.spaces.get(&pid).into_iter().flat_map(|it| [it.began, it.exited]);
        let pending = self.steps(pid).filter(|(_, step)| matches!(step, Step::Other(_)));
        applied.flatten().chain(pending.map(|(time, _)| *time)).find(|time| *time > began)
    }

    pub fn lineage(&self, mut pid: u32) -> Lineage<B> {
        let (mut mappings, mut before) = (Vec::new(), u64::MAX);
        'ancestors: for _ in 0..ANCESTORS {
            for (time, step) in self.steps(pid).rev().filter(move |(time, _)| *time < before) {
                match step {
                    Step::Map(mapping) => mappings.push(mapping.clone()),
                    Step::Other(Change::Exec) => break 'ancestors,
                    Step::Other(Change::Fork { parent }) => {
                        (pid, before) = (*parent, *time);
                        continue 'ancestors;
                    }
                    Step::Other(_) => {}
                }
            }
            let ranges = self.spaces.get(&pid).into_iter().flat_map(|space| space.ranges.iter());
            mappings.extend(ranges.map(|(_, Placed(mapping, _))| mapping.clone()));
            return Lineage { mappings, unlisted: (!self.is_complete(pid)).then_some(pid) };
        }
        Lineage { mappings, unlisted: None }
    }

    /// Takes the mappings that a process has now for those that it had before the trace.
    ///
    /// Every record up to the end of the listing must have been added: they tell which parts of it
    /// are newer than the replay.
    pub fn add_listing(&mut self, pid: u32, regions: Vec<Region>, listed_at: u64) {
        let replaced = |(_, step): &(u64, Step<B>)| {
            matches!(step, Step::Other(Change::Exec | Change::Fork { .. }))
        };
        if self.steps(pid).any(replaced)
            || self.pending.contains_key(&EVERY_PROCESS)
            || listed_at <= self.blind_until
        {
            return;
        }
        let mut ranges = RangeMap::new();
        for region in regions.into_iter().filter(|region| !region.addresses.is_empty()) {
            ranges.insert(
                region.addresses.clone(),
                Placed(Rc::new(Mapping { region, time: None, attached: B::default() }), 0),
            );
        }
        for (_, step) in self.steps(pid) {
            if let Step::Map(newer) = step {
                ranges.remove(newer.region.addresses.clone());
            }
        }
        let space = self.spaces.entry(pid).or_default();
        ranges.extend(space.ranges.iter().map(|(range, placed)| (range.clone(), placed.clone())));
        (space.ranges, space.complete) = (Rc::new(ranges), true);
    }

    /// Drops the processes that were gone by `resolved`, the time up to which samples are done with.
    pub fn forget_exited(&mut self, resolved: u64, now: u64, is_alive: impl Fn(u32) -> bool) {
        self.exited.retain(|pid, gone_at| {
            *gone_at = gone_at.or_else(|| (!is_alive(*pid)).then_some(now));
            let done = gone_at.is_some_and(|gone_at| gone_at < resolved);
            if done {
                self.spaces.remove(pid);
            }
            !done
        });
    }
}

#[cfg(test)]
mod tests {
    use super::super::records::FileId;
    use super::*;

    fn region(inode: u64) -> Region {
        Region {
            addresses: 0x1000..0x2000,
            file: FileId { inode, ..FileId::default() },
            ..Region::default()
        }
    }

    fn replay(records: Vec<(u64, u32, Change)>) -> Spaces<()> {
        let mut spaces = Spaces::default();
        records
            .into_iter()
            .rev()
            .for_each(|(time, pid, change)| spaces.add(Record { time, pid, change }));
        spaces
    }

    fn inode(spaces: &mut Spaces<()>, pid: u32, first: u64, last: u64) -> Option<u64> {
        spaces.advance(last);
        spaces.find(pid, 0x1800, first).map(|mapping| mapping.region.file.inode)
    }

    #[test]
    fn an_address_that_was_remapped_between_its_samples_has_no_name() {
        let maps =
            [(10, 1), (20, 2), (30, 2)].map(|(time, inode)| (time, 7, Change::Map(region(inode))));
        let mut spaces = replay(maps.into());
        assert_eq!(inode(&mut spaces, 7, 11, 19), Some(1));
        assert_eq!(inode(&mut spaces, 7, 19, 21), None);
        assert_eq!(inode(&mut spaces, 7, 21, 35), Some(2));
    }

    #[test]
    fn a_child_keeps_what_its_parent_had_at_the_fork() {
        let mut spaces = replay(vec![
            (10, 7, Change::Map(region(1))),
            (20, 8, Change::Fork { parent: 7 }),
            (30, 7, Change::Map(region(2))),
            (50, 8, Change::Exec),
        ]);
        assert_eq!(inode(&mut spaces, 8, 40, 40), Some(1));
        assert_eq!(inode(&mut spaces, 8, 60, 60), None);
    }

    #[test]
    fn a_listing_does_not_name_samples_from_before_a_change() {
        for change in [Change::Exec, Change::Map(region(2)), Change::Gap { until: 21 }] {
            let mut spaces = replay(vec![(20, 7, change)]);
            spaces.add_listing(7, vec![region(2)], 30);
            assert_eq!(inode(&mut spaces, 7, 10, 10), None);
        }
    }

    #[test]
    fn after_a_gap_only_a_new_listing_names_samples() {
        let mut spaces =
            replay(vec![(10, 7, Change::Map(region(1))), (20, 0, Change::Gap { until: 30 })]);
        assert_eq!(inode(&mut spaces, 7, 35, 35), None);
        spaces.add_listing(7, vec![region(2)], 40);
        assert_eq!(inode(&mut spaces, 7, 25, 36), None);
        assert_eq!(inode(&mut spaces, 7, 35, 37), Some(2));
    }
}
