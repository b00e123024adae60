//! How counts reach cgroups.
//!
//! Each CPU knows who owns its current slice of time. When the owner changes, what every counter
//! gained goes to the old owner's *slot*. Each CPU has two tables of slots, one being filled and
//! one being read, so a context switch takes no lock and makes no atomic operation.

use bytemuck::{Pod, Zeroable};

use crate::{CgroupId, Owner, limits};

/// The start of a slot. One `u64` for each column follows it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Slot {
    /// An empty slot has cgroup 0.
    pub owner: Owner,
    pub nanoseconds: u64,
    pub switches: u64,
    /// The kernel's tick-based user and system time, whose ratio splits `nanoseconds`.
    pub ticks: [u64; 2],
}

/// What kind of task holds a CPU.
pub mod role {
    pub const IDLE: u64 = 0;
    pub const WATCHED: u64 = 1;
    /// Left out by `--pid` or `--exclude-pid`.
    pub const EXCLUDED: u64 = 2;
    /// The agent itself, which is counted and sampled but feeds no tracepoint.
    pub const AGENT: u64 = 3;
}

/// What one CPU remembers between context switches.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CpuState {
    /// The address of the running task.
    pub task: u64,
    /// The running task's `css_set`. While it and `role` stay the same, so does the owner.
    pub css_set: u64,
    pub role: u64,
    /// Switches since the slice began.
    pub switches: u64,
    /// Not 0 if perf may have counted a migration since that counter was last read.
    pub migrated: u64,
    pub owner: Owner,
    /// One more than the index of the slot that the slice goes to, or 0.
    pub slot: u64,
    /// When the slice began.
    pub since: u64,
    /// Programs that are writing to a table on this CPU at this moment.
    pub writers: u64,
    /// User and system time in this slice, and the running task's when it got the CPU.
    pub ticks: [u64; 2],
    pub ticks_at_switch: [u64; 2],
    /// Slots taken in each of the two tables.
    pub slots_taken: [u64; 2],
    /// Hash entries made since the last drain.
    pub entries_taken: u64,
    /// For the context switch to pass a pointer through.
    pub scratch: u64,
    _gap: [u64; 6],
    /// The events of each sampled tracepoint since its last sample.
    pub tracepoint_hits: [u64; limits::SAMPLED_EVENTS],
    /// Hits and summed period of every overflow that a program saw, selected or not.
    pub overflows: [[u64; 2]; limits::SAMPLED_EVENTS],
}

/// The index of the first slot of one table.
#[inline(always)]
pub const fn table_start(cpu: u32, generation: u32, slots_per_cpu: u32) -> u32 {
    (cpu * 2 + generation) * slots_per_cpu
}

/// Where in a table to look for a cgroup at the given try.
///
/// Ids grow in even steps, one for each file of a cgroup, so their low bits alone would collide.
#[inline(always)]
pub const fn probe(cgroup: CgroupId, attempt: u32, slots_per_cpu: u32) -> u32 {
    let hash = cgroup.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let step = (hash >> 16) as u32 | 1;
    ((hash >> 40) as u32).wrapping_add(attempt.wrapping_mul(step)) & (slots_per_cpu - 1)
}

/// What a counter gained since `last`, which then moves up to `reading`.
///
/// A negative reading is an error number: the event is not open on this CPU.
#[inline(always)]
pub const fn advance(last: &mut u64, reading: u64) -> u64 {
    if (reading as i64) < 0 {
        return 0;
    }
    let gain = reading.saturating_sub(*last);
    *last = reading;
    gain
}

const _: () = assert!(size_of::<Slot>() == 48 && size_of::<CpuState>() == 384);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_read_neither_counts_nor_moves_the_baseline() {
        let mut last = 10;
        let gains = [15, -2_i64 as u64, 18, 18].map(|reading| advance(&mut last, reading));
        assert_eq!(gains, [5, 0, 3, 0]);
    }

    #[test]
    fn evenly_spaced_ids_find_slots_in_a_quarter_full_table() {
        for step in 1..200 {
            let mut taken = [false; 1024];
            for id in (0..256).map(|n| CgroupId(5000 + n * step)) {
                let free = (0..limits::SLOT_PROBES)
                    .map(|attempt| probe(id, attempt, 1024) as usize)
                    .find(|&slot| !taken[slot]);
                taken[free.unwrap_or_else(|| panic!("no slot at step {step}"))] = true;
            }
        }
    }
}
