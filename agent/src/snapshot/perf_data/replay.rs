//! Takes a recording's samples in the order of time, and sums them by offset in the mapped files.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use agent_common::branches::{self, Entry, Outcomes as Folded, Span};
use agent_common::samples::is_kernel;
use anyhow::Result;
use foldhash::HashMap;

use super::layout::Layout;
use crate::analysis::functions::Weight;
use crate::resolve::records::{Change, Record};
use crate::resolve::spaces::Spaces;
use crate::snapshot::Outcomes;
use crate::sys::perf::abi;

/// Old versions of perf mark no rounds. Past this, their samples are taken as one.
const MOST_HELD: usize = 256 << 20;

/// Folds one stack by the rules, and passes on each span.
pub type Fold<'a> = &'a mut dyn FnMut(&[Entry], u32, &mut dyn FnMut(Span, Folded)) -> Result<()>;

pub fn fold_here(stack: &[Entry], rules: u32, emit: &mut dyn FnMut(Span, Folded)) -> Result<()> {
    let mut newer = Entry::default();
    stack.iter().for_each(|entry| {
        branches::fold(&mut newer, *entry, rules, |span, flags| emit(span, Folded::of(flags)))
    });
    Ok(())
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Point {
    /// The index of a file, and the offset in it.
    File(u32, u64),
    Kernel(u64),
    Unmapped(u64),
}

/// The event, and the id of the cgroup if the recording has those.
type Context = (u32, Option<u64>);

#[derive(Default)]
pub struct Profile {
    /// Each path, with the build id if its mapping had one.
    pub files: Vec<(PathBuf, Option<Vec<u8>>)>,
    pub samples: HashMap<(u32, Option<u64>, Point), Weight>,
    /// By the ends and the shape.
    pub spans: HashMap<(Context, Point, Point, u64), Outcomes>,
    /// The address at which the kernel's code started.
    pub kernel_start: Option<u64>,
    pub times: Option<(u64, u64)>,
}

struct Held {
    time: u64,
    event: usize,
    misc: u16,
    body: Box<[u8]>,
}

pub struct Replay<'a> {
    fold: Fold<'a>,
    /// With the index of each mapping's file.
    spaces: Spaces<u32>,
    files: HashMap<(PathBuf, Option<Vec<u8>>), u32>,
    held: Vec<Held>,
    held_bytes: usize,
    /// No sample that is yet to come is older than the newest of the round before the last.
    settled: u64,
    profile: Profile,
}

impl<'a> Replay<'a> {
    pub fn new(fold: Fold<'a>) -> Self {
        let (spaces, files, profile) = Default::default();
        Self { fold, spaces, files, held: Vec::new(), held_bytes: 0, settled: 0, profile }
    }

    pub fn add(&mut self, record: Record, build_id: Option<Vec<u8>>) {
        let mut file = 0;
        if let Change::Map(region) = &record.change {
            if region.path.as_os_str().as_bytes().starts_with(b"[kernel.kallsyms]") {
                self.profile.kernel_start = Some(region.offset);
            }
            file = *self.files.entry((region.path.clone(), build_id)).or_insert_with_key(|file| {
                self.profile.files.push(file.clone());
                self.profile.files.len() as u32 - 1
            });
        }
        // What perf found at the start has the time 0, which the spaces keep for what has no record.
        if record.pid != 0 {
            self.spaces.add_with(Record { time: record.time.saturating_add(1), ..record }, file);
        }
    }

    pub fn hold(
        &mut self,
        time: u64,
        event: usize,
        misc: u16,
        body: &[u8],
        layouts: &[Layout],
    ) -> Result<()> {
        self.held.push(Held { time, event, misc, body: body.into() });
        self.held_bytes += body.len() + size_of::<Held>();
        if self.held_bytes > MOST_HELD { self.release(u64::MAX, layouts) } else { Ok(()) }
    }

    pub fn end_round(&mut self, layouts: &[Layout]) -> Result<()> {
        self.release(self.settled, layouts)?;
        self.settled = self.held.last().map_or(self.settled, |newest| newest.time);
        Ok(())
    }

    pub fn finish(mut self, layouts: &[Layout]) -> Result<Profile> {
        self.release(u64::MAX, layouts)?;
        Ok(self.profile)
    }

    fn release(&mut self, until: u64, layouts: &[Layout]) -> Result<()> {
        self.held.sort_by_key(|held| held.time);
        let mut stack = Vec::new();
        for Held { time, event, misc, body } in
            self.held.drain(..self.held.partition_point(|held| held.time <= until))
        {
            self.held_bytes -= body.len() + size_of::<Held>();
            let (layout, Profile { samples, spans, times, .. }) =
                (&layouts[event], &mut self.profile);
            let sample = layout.sample(&body)?;
            *times = sample.time.map(|time| {
                times.map_or((time, time), |(first, last)| (first.min(time), last.max(time)))
            });
            self.spaces.advance(time.saturating_add(1));
            let point = |address: u64| match self.spaces.find(sample.pid, address, u64::MAX) {
                _ if is_kernel(address) => Point::Kernel(address),
                Some(mapping) => Point::File(mapping.attached, mapping.file_offset(address)),
                None => Point::Unmapped(address),
            };
            let in_guest = u32::from(misc) & abi::PERF_RECORD_MISC_CPUMODE_MASK
                >= abi::PERF_RECORD_MISC_HYPERVISOR;
            let at = if in_guest { Point::Unmapped(sample.address) } else { point(sample.address) };
            let weight = samples.entry((event as u32, sample.cgroup, at)).or_default();
            *weight = Weight {
                hits: weight.hits + 1,
                period: weight.period.saturating_add(sample.period),
            };

            stack.clear();
            stack.extend(sample.stack());
            if !stack.is_empty() && !in_guest {
                (self.fold)(
                    &stack,
                    layout.branch_rules,
                    &mut |Span { from, to, shape }, outcomes| {
                        *spans
                            .entry(((event as u32, sample.cgroup), point(from), point(to), shape))
                            .or_default() += outcomes.into();
                    },
                )?;
            }
        }
        Ok(())
    }
}
