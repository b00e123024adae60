//! Layouts, limits and pure logic that the agent and its BPF programs share.
#![no_std]
#![forbid(unsafe_code)]

pub mod branches;
pub mod counters;
pub mod limits;
pub mod notice;
pub mod probe;
pub mod samples;
pub mod settings;
pub mod stacks;

use bytemuck::{Pod, Zeroable};

/// The kernel's id of a cgroup: the inode number of its directory. It is never reused.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct CgroupId(pub u64);

/// A cgroup, and the selected subtree that holds it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
pub struct Owner {
    pub cgroup: CgroupId,
    /// One more than the subtree's index, or 0 for a cgroup that was not selected.
    pub subtree: u64,
}

impl Owner {
    pub const NOBODY: Self = Self { cgroup: CgroupId(0), subtree: 0 };
}

/// The one value that user space and every program share.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Control {
    /// Which of the two copies of each table is being filled: 0 or 1.
    pub generation: u64,
    /// Keeps `generation`, which every CPU reads, off the cache line that they write.
    _gap: [u64; 7],
    /// Indexed by [`Loss`].
    pub lost: [u64; 16],
}

/// What a program had to drop, mostly because a map was full.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Loss {
    Slices,
    Samples,
    Notices,
    UnseenSwitches,
    Counts,
    Breakdowns,
    UnreadableStrings,
    Branches,
    Stacks,
}

const _: () = assert!(size_of::<Owner>() == 16 && size_of::<Control>() == 192);
