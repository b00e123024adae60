//! The stored messages of call stacks. Stacks that start alike share their frames.

use prost::Message;

use super::{Place, Snapshot};

/// The path of the object whose one site stands at the root of each stack that was cut short.
pub const TRUNCATED: &str = "[truncated]";

/// A place that a stack passes through. In a caller, it is the last byte of the call.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Site {
    #[prost(message, required, tag = "1")]
    pub place: Place,
    #[prost(uint32, optional, tag = "2")]
    pub position: Option<u32>,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq, Message)]
pub struct Frame {
    #[prost(uint32, tag = "1")]
    pub site: u32,
    /// An earlier frame.
    #[prost(uint32, optional, tag = "2")]
    pub caller: Option<u32>,
}

/// The samples that had one stack. Each of them is among the snapshot's `samples` too.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd, Message)]
pub struct Stack {
    #[prost(uint32, tag = "1")]
    pub event: u32,
    #[prost(uint32, tag = "2")]
    pub cgroup: u32,
    /// The innermost.
    #[prost(uint32, tag = "3")]
    pub frame: u32,
    #[prost(uint64, tag = "4")]
    pub hits: u64,
    #[prost(uint64, tag = "5")]
    pub period: u64,
}

impl Snapshot {
    /// The sites of a frame and of its callers, innermost first.
    pub fn sites_from(&self, frame: u32) -> impl Iterator<Item = u32> {
        let at = |frame: u32| &self.frames[frame as usize];
        std::iter::successors(Some(at(frame)), move |frame| frame.caller.map(at))
            .map(|frame| frame.site)
    }
}
