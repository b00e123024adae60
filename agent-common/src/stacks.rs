//! The rings in which copies of stacks cross to user space, which unwinds them in place.
//!
//! Each CPU has a ring of pages. A sample takes one for its [`Head`], and one for each page of its
//! user stack.

use bytemuck::{Pod, Zeroable};

use crate::limits;
use crate::samples::Origin;

/// The unit of copying, whatever the size of the kernel's own pages.
pub const PAGE: u64 = 4096;

/// Places count pages from the start of the trace, and never wrap.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ring {
    /// Where the next sample goes.
    pub next: u64,
    /// Where the last sample of each generation ends.
    pub ends: [u64; 2],
    /// User space is done with the pages before this one.
    pub released: u64,
    /// A timer can interrupt a tracepoint's program.
    pub writers: u64,
    _gap: [u64; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Summary {
    pub origin: Origin,
    /// The sampled instruction.
    pub address: u64,
    pub period: u64,
    pub time: u64,
    /// How many pages of the user stack follow, and the address of the first.
    pub pages: u64,
    pub lowest: u64,
    /// The stack pointer with which the process started, or 0 for a task that has no user stack.
    pub process_start: u64,
    pub kernel_depth: u64,
    pub link_count: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Head {
    pub summary: Summary,
    /// The start of the task's user `pt_regs`.
    pub registers: [u64; register::COUNT],
    /// Innermost first.
    pub kernel: [u64; limits::KERNEL_DEPTH],
    /// The two words at the frame pointer, and at each that they lead to. They reach other stacks
    /// than the one that was copied: a goroutine's from its thread's, or one that a signal left.
    pub links: [[u64; 2]; limits::FRAME_LINKS],
}

/// Indices into [`Head::registers`].
pub mod register {
    const X86: bool = cfg!(any(target_arch = "x86_64", bpf_target_arch = "x86_64"));

    pub const COUNT: usize = if X86 { 21 } else { 33 };
    pub const STACK: usize = if X86 { 19 } else { 31 };
    pub const FRAME: usize = if X86 { 4 } else { 29 };
    /// Go keeps the running goroutine in `r14` or `x28`.
    pub const GOROUTINE: usize = if X86 { 1 } else { 28 };
}

/// The index of a page in the array of all rings.
#[inline(always)]
pub const fn page_index(cpu: u32, place: u64, pages_per_cpu: u32) -> u32 {
    cpu * pages_per_cpu + (place as u32 & (pages_per_cpu - 1))
}

const _: () = assert!(size_of::<Ring>() == 64 && size_of::<Head>() <= PAGE as usize);
