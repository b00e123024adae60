//! The stored messages. A tag is never reused and never changes its meaning: old files must open.
//!
//! An index refers to the list in [`Snapshot`] that has the field's name.

use std::collections::BTreeMap;
use std::ops::Range;

use prost::{Enumeration, Message, Oneof};

use super::{Flow, Frame, Place, Segment, Site, Stack};

#[derive(Clone, PartialEq, Message)]
pub struct Snapshot {
    #[prost(int64, tag = "1")]
    pub start_unix_ns: i64,
    #[prost(uint64, tag = "2")]
    pub duration_ns: u64,
    #[prost(string, tag = "3")]
    pub host: String,
    #[prost(string, tag = "4")]
    pub kernel: String,
    #[prost(message, repeated, tag = "5")]
    pub counters: Vec<Counter>,
    #[prost(message, repeated, tag = "6")]
    pub ratios: Vec<Ratio>,
    #[prost(message, repeated, tag = "7")]
    pub cgroups: Vec<Cgroup>,
    /// The names of the sampled events.
    #[prost(string, repeated, tag = "8")]
    pub events: Vec<String>,
    #[prost(message, repeated, tag = "9")]
    pub objects: Vec<Object>,
    #[prost(message, repeated, tag = "10")]
    pub functions: Vec<Function>,
    #[prost(message, repeated, tag = "11")]
    pub samples: Vec<Sample>,
    #[prost(message, repeated, tag = "12")]
    pub sources: Vec<Source>,
    #[prost(message, repeated, tag = "13")]
    pub positions: Vec<Position>,
    #[prost(message, repeated, tag = "14")]
    pub not_measured: Vec<NotMeasured>,
    /// How many things of each kind were dropped.
    #[prost(btree_map = "string, uint64", tag = "15")]
    pub lost: BTreeMap<String, u64>,
    #[prost(string, repeated, tag = "16")]
    pub notes: Vec<String>,
    #[prost(message, repeated, tag = "17")]
    pub tallies: Vec<Tally>,
    #[prost(message, repeated, tag = "18")]
    pub edges: Vec<Flow>,
    /// Only from stacks that had every taken branch.
    #[prost(message, repeated, tag = "19")]
    pub runs: Vec<Flow>,
    #[prost(message, repeated, tag = "20")]
    pub sites: Vec<Site>,
    #[prost(message, repeated, tag = "21")]
    pub frames: Vec<Frame>,
    #[prost(message, repeated, tag = "22")]
    pub stacks: Vec<Stack>,
    /// The times that a merged snapshot covers. Its duration is theirs, plus that of recordings
    /// without a date.
    #[prost(message, repeated, tag = "23")]
    pub windows: Vec<Window>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Window {
    #[prost(int64, tag = "1")]
    pub start_unix_ns: i64,
    #[prost(uint64, tag = "2")]
    pub duration_ns: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Counter {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Whether it counts nanoseconds.
    #[prost(bool, tag = "2")]
    pub is_clock: bool,
    /// The fields of a tracepoint's breakdown, and that of its histogram.
    #[prost(string, repeated, tag = "3")]
    pub by: Vec<String>,
    #[prost(string, tag = "4")]
    pub histogram: String,
}

/// The events of a tracepoint that had the same values.
#[derive(Clone, Eq, Hash, PartialEq, Message)]
pub struct Tally {
    #[prost(uint32, tag = "1")]
    pub cgroup: u32,
    #[prost(uint32, tag = "2")]
    pub counter: u32,
    /// One for each of the counter's `by`.
    #[prost(message, repeated, tag = "3")]
    pub values: Vec<Value>,
    /// 0 holds the negative numbers, 1 holds zero, and `2 + k` those from 2^k to 2^(k+1) - 1.
    #[prost(uint32, optional, tag = "4")]
    pub bucket: Option<u32>,
    #[prost(uint64, tag = "5")]
    pub count: u64,
}

#[derive(Clone, Eq, Hash, Ord, PartialEq, PartialOrd, Message)]
pub struct Value {
    /// `None` for text that could not be read.
    #[prost(oneof = "Datum", tags = "1, 2, 3")]
    pub datum: Option<Datum>,
    /// What people call the number, such as `openat` or `ENOENT`.
    #[prost(string, tag = "4")]
    pub label: String,
}

#[derive(Clone, Eq, Hash, Ord, PartialEq, PartialOrd, Oneof, serde::Serialize)]
#[serde(untagged)]
pub enum Datum {
    #[prost(sint64, tag = "1")]
    Signed(i64),
    #[prost(uint64, tag = "2")]
    Unsigned(u64),
    #[prost(string, tag = "3")]
    Text(String),
}

/// The quotient of two counters that were scheduled together.
#[derive(Clone, PartialEq, Message)]
pub struct Ratio {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint32, tag = "2")]
    pub numerator: u32,
    #[prost(uint32, tag = "3")]
    pub denominator: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Cgroup {
    #[prost(string, tag = "1")]
    pub path: String,
    /// For its own tasks, one for each counter.
    #[prost(message, repeated, tag = "2")]
    pub counts: Vec<Count>,
    /// For a pod's own cgroup and those below it.
    #[prost(message, optional, tag = "3")]
    pub pod: Option<Pod>,
}

#[derive(Clone, Eq, Hash, Ord, PartialEq, PartialOrd, Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub name: String,
    /// Empty for the pod's own cgroup and for its sandbox.
    #[prost(string, tag = "3")]
    pub container: String,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Count {
    /// The sum over intervals, each scaled for multiplexing.
    #[prost(uint64, tag = "1")]
    pub value: u64,
    /// The time for which the cgroup ran.
    #[prost(uint64, tag = "2")]
    pub enabled_ns: u64,
    /// The part of it in which the event held a counter.
    #[prost(uint64, tag = "3")]
    pub running_ns: u64,
    /// The part of it that fell in intervals in which the event never held one.
    #[prost(uint64, tag = "4")]
    pub blind_ns: u64,
}

/// A program, a library, the kernel, or a kind of memory that has no file.
#[derive(Clone, Eq, Hash, PartialEq, Message)]
pub struct Object {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(bytes, tag = "2")]
    pub build_id: Vec<u8>,
    #[prost(enumeration = "Architecture", tag = "3")]
    pub architecture: i32,
    /// Why samples in it may have no function.
    #[prost(string, tag = "4")]
    pub why_unnamed: String,
    /// Tells apart the files at one path that have no build id.
    #[prost(uint32, tag = "5")]
    pub fingerprint: u32,
    #[prost(message, repeated, tag = "6")]
    pub segments: Vec<Segment>,
    #[prost(bool, tag = "7")]
    pub is_kernel: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Enumeration)]
pub enum Architecture {
    Other = 0,
    X86_64 = 1,
    Arm64 = 2,
    X86 = 3,
}

#[derive(Clone, PartialEq, Message)]
pub struct Function {
    #[prost(uint32, tag = "1")]
    pub object: u32,
    /// Demangled.
    #[prost(string, tag = "2")]
    pub name: String,
    /// The address in the object's own terms, never the one at run time.
    #[prost(uint64, tag = "3")]
    pub address: u64,
    #[prost(uint64, tag = "4")]
    pub size: u64,
    #[prost(bytes, tag = "5")]
    pub code: Vec<u8>,
    #[prost(string, tag = "6")]
    pub why_no_code: String,
    /// By offset. Each holds until the next.
    #[prost(message, repeated, tag = "7")]
    pub lines: Vec<Line>,
    /// The names of what its instructions refer to, by distance from the function's start. They may
    /// be mangled, since few are ever shown.
    #[prost(btree_map = "sint64, string", tag = "8")]
    pub references: BTreeMap<i64, String>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Line {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(uint32, optional, tag = "2")]
    pub position: Option<u32>,
}

/// A place in the source.
#[derive(Clone, Eq, Hash, PartialEq, Message)]
pub struct Position {
    #[prost(uint32, tag = "1")]
    pub source: u32,
    /// 0 for code that belongs to no one line.
    #[prost(uint32, tag = "2")]
    pub line: u32,
    /// In inlined code, the function that it came from, and the earlier position of the call.
    #[prost(string, tag = "3")]
    pub inlined: String,
    #[prost(uint32, optional, tag = "4")]
    pub caller: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Source {
    #[prost(string, tag = "1")]
    pub path: String,
    /// The text of the lines that sampled functions came from.
    #[prost(btree_map = "uint32, string", tag = "2")]
    pub lines: BTreeMap<u32, String>,
}

/// All the samples at one place.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd, Message)]
pub struct Sample {
    #[prost(uint32, tag = "1")]
    pub event: u32,
    #[prost(uint32, tag = "2")]
    pub cgroup: u32,
    #[prost(uint32, tag = "3")]
    pub object: u32,
    #[prost(uint32, optional, tag = "4")]
    pub function: Option<u32>,
    /// From the function's start, or else the offset in the file.
    #[prost(uint64, tag = "5")]
    pub offset: u64,
    #[prost(uint64, tag = "6")]
    pub hits: u64,
    #[prost(uint64, tag = "7")]
    pub period: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct NotMeasured {
    #[prost(string, tag = "1")]
    pub event: String,
    #[prost(string, tag = "2")]
    pub reason: String,
}

impl Sample {
    pub fn place(&self) -> Place {
        Place { object: self.object, function: self.function, offset: self.offset }
    }
}

impl Snapshot {
    /// The times that it is known to cover, in nanoseconds since 1970. A perf.data has no date.
    pub fn covered(&self) -> impl Iterator<Item = Range<i64>> {
        let whole = Window { start_unix_ns: self.start_unix_ns, duration_ns: self.duration_ns };
        let whole = (self.windows.is_empty() && self.start_unix_ns != 0).then_some(whole);
        let windows = self.windows.iter().copied().chain(whole);
        windows
            .map(|it| it.start_unix_ns..it.start_unix_ns.saturating_add_unsigned(it.duration_ns))
            .filter(|window| !window.is_empty())
    }

    /// Each inlined function at a position, innermost first, with the position of its call.
    pub fn inlining<'a>(
        &'a self,
        position: &'a Position,
    ) -> impl Iterator<Item = (&'a str, &'a Position)> {
        let step = |inner: &'a Position| {
            Some((inner.inlined.as_str(), &self.positions[inner.caller? as usize]))
        };
        std::iter::successors(step(position), move |(_, call)| step(call))
    }
}
