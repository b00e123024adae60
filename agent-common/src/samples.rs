//! The histogram of sampled addresses.

use bytemuck::{Pod, Zeroable};

use crate::Owner;

/// The cgroup, address space and event of a sample.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Origin {
    pub owner: Owner,
    /// Differs for each process that had this pid and for each program that it ran.
    pub image: u64,
    /// In the agent's pid namespace. 0 for a kernel address, or a process that has no pid there.
    pub pid: u32,
    pub event: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampleKey {
    pub origin: Origin,
    pub address: u64,
}

/// Times are `CLOCK_MONOTONIC`, as in the mapping records that give the address its meaning.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampleSum {
    pub hits: u64,
    pub period: u64,
    pub first: u64,
    pub last: u64,
    /// That of the last sample, where branches are probed.
    pub thread: u64,
}

/// Entries of the table that remembers which processes user space has been told of.
pub const ANNOUNCED: u32 = 8192;

/// On x86-64 and arm64 the kernel has the upper half of the address space.
#[inline(always)]
pub const fn is_kernel(address: u64) -> bool {
    (address as i64) < 0
}

const _: () = assert!(size_of::<SampleKey>() == 40 && size_of::<SampleSum>() == 40);
