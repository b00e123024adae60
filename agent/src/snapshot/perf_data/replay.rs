//! Takes a recording's samples in the order of time, and sums them by offset in the mapped files.

use std::iter::repeat_n;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use agent_common::branches::{self, Entry, Outcomes as Folded, Span};
use agent_common::samples::is_kernel;
use anyhow::Result;
use foldhash::HashMap;

use super::layout::Sample;
use crate::analysis::functions::Weight;
use crate::resolve::records::{Change, Record};
use crate::resolve::spaces::Spaces;
use crate::snapshot::Outcomes;
use crate::sys::perf::abi;

/// Old versions of perf mark no rounds. Past this, their samples are taken as one.
const MOST_HELD: usize = 256 << 20;
/// A chain can end in whatever a register held, so they need not repeat.
const MOST_RECENT: usize = 100_000;

/// A way to fold a stack by its rules, and add its spans to sums.
pub trait Folder {
    fn add(&self, stack: &[Entry], rules: u32, sums: &mut HashMap<Span, Folded>) -> Result<()>;
}

pub struct InProcess;

impl Folder for InProcess {
    fn add(&self, stack: &[Entry], rules: u32, sums: &mut HashMap<Span, Folded>) -> Result<()> {
        let mut newer = Entry::default();
        for entry in stack {
            branches::fold(&mut newer, *entry, rules, |span, flags| {
                let (sum, one) = (sums.entry(span).or_default(), Folded::of(flags));
                sum.merge(&one, |sum, more| *sum += more);
            });
        }
        Ok(())
    }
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
    /// The number of each call chain, whose points are innermost first.
    pub chains: HashMap<Vec<Point>, u32>,
    /// By the number of the chain.
    pub stacks: HashMap<(u32, Context), Weight>,
    /// By the ends and the shape.
    pub spans: HashMap<(Context, Point, Point, u64), Outcomes>,
    /// The address at which the kernel's code started.
    pub kernel_start: Option<u64>,
    pub times: Option<(u64, u64)>,
}

/// A sample that waits for the records that may be older.
struct Held {
    time: u64,
    context: Context,
    /// `None` in a guest, whose addresses are not the host's.
    pid: Option<u32>,
    address: u64,
    /// By event.
    periods: Vec<(u32, u64)>,
    callers: Option<Vec<u64>>,
    rules: u32,
    stack: Vec<Entry>,
}

impl Held {
    fn bytes(&self) -> usize {
        let callers = self.callers.as_deref().map_or(0, size_of_val);
        size_of::<Self>() + size_of_val(&*self.periods) + callers + size_of_val(&*self.stack)
    }
}

/// A sample whose addresses have not been looked up.
#[derive(Eq, Hash, PartialEq)]
struct Unplaced {
    context: Context,
    pid: Option<u32>,
    address: u64,
    callers: Option<Vec<u64>>,
}

pub struct Replay<'a> {
    fold: &'a dyn Folder,
    keeps_chains: bool,
    /// With the index of each mapping's file.
    spaces: Spaces<u32>,
    files: HashMap<(PathBuf, Option<Vec<u8>>), u32>,
    held: Vec<Held>,
    held_bytes: usize,
    /// No sample that is yet to come is older than the newest of the round before the last.
    settled: u64,
    /// Sums by run-time address since the last change of any mapping. Hot code repeats, so this
    /// spares most look-ups of mappings.
    recent_samples: HashMap<Unplaced, Weight>,
    recent_spans: HashMap<(Context, u32), HashMap<Span, Folded>>,
    profile: Profile,
}

impl<'a> Replay<'a> {
    pub fn new(fold: &'a dyn Folder, keeps_chains: bool) -> Self {
        let (spaces, files, recent_samples, recent_spans, profile) = Default::default();
        Self {
            fold,
            keeps_chains,
            spaces,
            files,
            held: Vec::new(),
            held_bytes: 0,
            settled: 0,
            recent_samples,
            recent_spans,
            profile,
        }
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
        event: u32,
        misc: u16,
        sample: &Sample,
        periods: Vec<(u32, u64)>,
        rules: u32,
    ) -> Result<()> {
        let times = &mut self.profile.times;
        *times = sample.time.map(|time| {
            times.map_or((time, time), |(first, last)| (first.min(time), last.max(time)))
        });
        let in_host =
            u32::from(misc) & abi::PERF_RECORD_MISC_CPUMODE_MASK < abi::PERF_RECORD_MISC_HYPERVISOR;
        let held = Held {
            time,
            context: (event, sample.cgroup),
            pid: in_host.then_some(sample.pid),
            address: sample.address,
            periods,
            callers: self.keeps_chains.then(|| sample.callers()).flatten(),
            rules,
            stack: sample.stack(),
        };
        self.held_bytes += held.bytes();
        self.held.push(held);
        if self.held_bytes > MOST_HELD { self.release(u64::MAX) } else { Ok(()) }
    }

    pub fn end_round(&mut self) -> Result<()> {
        self.release(self.settled)?;
        self.settled = self.held.last().map_or(self.settled, |newest| newest.time);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Profile> {
        self.release(u64::MAX)?;
        self.place_recent();
        Ok(self.profile)
    }

    fn point(&self, pid: u32, address: u64) -> Point {
        if is_kernel(address) {
            return Point::Kernel(address);
        }
        let mapping = self.spaces.find(pid, address, u64::MAX);
        mapping.map_or(Point::Unmapped(address), |mapping| {
            Point::File(mapping.attached, mapping.file_offset(address))
        })
    }

    fn point_of(&self, pid: Option<u32>, address: u64) -> Point {
        pid.map_or(Point::Unmapped(address), |pid| self.point(pid, address))
    }

    /// The number of a call chain.
    fn chain(&mut self, pid: Option<u32>, innermost: Point, callers: &[u64]) -> u32 {
        let mut points = Vec::with_capacity(1 + callers.len());
        points.push(innermost);
        let callers = callers.iter().map(|address| self.point_of(pid, *address));
        // Where code has no frame pointer, the kernel follows whatever the register held.
        points.extend(callers.take_while(|point| !matches!(point, Point::Unmapped(_))));
        let next = self.profile.chains.len() as u32;
        *self.profile.chains.entry(points).or_insert(next)
    }

    fn place_recent(&mut self) {
        for (Unplaced { context, pid, address, callers }, weight) in
            std::mem::take(&mut self.recent_samples)
        {
            let at = self.point_of(pid, address);
            *self.profile.samples.entry((context.0, context.1, at)).or_default() += weight;
            if let Some(callers) = callers {
                let chain = self.chain(pid, at, &callers);
                *self.profile.stacks.entry((chain, context)).or_default() += weight;
            }
        }
        for ((context, pid), spans) in std::mem::take(&mut self.recent_spans) {
            for (Span { from, to, shape }, outcomes) in spans {
                let key = (context, self.point(pid, from), self.point(pid, to), shape);
                *self.profile.spans.entry(key).or_default() += outcomes.into();
            }
        }
    }

    fn add_sample(&mut self, sample: Held) -> Result<()> {
        let Held { context, pid, address, periods, callers, rules, stack, .. } = sample;
        let copies = repeat_n(callers, periods.len());
        for ((event, period), callers) in periods.into_iter().zip(copies) {
            let key = Unplaced { context: (event, context.1), pid, address, callers };
            *self.recent_samples.entry(key).or_default() += Weight { hits: 1, period };
        }
        if self.recent_samples.len() > MOST_RECENT {
            self.place_recent();
        }
        match pid.filter(|_| !stack.is_empty()) {
            Some(pid) => {
                self.fold.add(&stack, rules, self.recent_spans.entry((context, pid)).or_default())
            }
            None => Ok(()),
        }
    }

    fn release(&mut self, until: u64) -> Result<()> {
        let mut held = std::mem::take(&mut self.held);
        held.sort_by_key(|held| held.time);
        for sample in held.drain(..held.partition_point(|held| held.time <= until)) {
            self.held_bytes -= sample.bytes();
            if self.spaces.changes_by(sample.time.saturating_add(1)) {
                self.place_recent();
                self.spaces.advance(sample.time.saturating_add(1));
            }
            self.add_sample(sample)?;
        }
        self.held = held;
        Ok(())
    }
}
