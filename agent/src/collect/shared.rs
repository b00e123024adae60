//! The maps that every collector uses, and the change of generation.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use agent_common::counters::CpuState;
use agent_common::{CgroupId, Control, Loss};
use anyhow::{Result, anyhow};

use crate::sys::maps::{Map, SharedArray};

pub struct Shared {
    /// One more than the highest number that a CPU can have.
    pub possible_cpus: u32,
    control: SharedArray,
    cpus: SharedArray,
    subtrees: Map,
    tops: Vec<CgroupId>,
}

/// One more than the highest number in one of the kernel's lists of CPUs.
pub fn cpus_up_to_last(list: &str) -> Result<u32> {
    let path = format!("/sys/devices/system/cpu/{list}");
    let cpus = crate::event::pmu::parse_ranges(&std::fs::read_to_string(&path)?);
    Ok(cpus.and_then(|cpus| cpus.last().copied()).ok_or(anyhow!("{path} is empty"))? + 1)
}

impl Shared {
    pub fn new(subtrees: usize) -> Result<Self> {
        let possible_cpus = cpus_up_to_last("possible")?;
        Ok(Self {
            possible_cpus,
            control: SharedArray::new("CONTROL", size_of::<Control>(), 1)?,
            cpus: SharedArray::new("CPUS", size_of::<CpuState>(), possible_cpus as usize)?,
            subtrees: Map::hash("SUBTREES", size_of::<CgroupId>(), size_of::<u64>(), subtrees)?,
            tops: vec![CgroupId(0); subtrees],
        })
    }

    pub fn maps(&self) -> [&Map; 3] {
        [&self.control.map, &self.cpus.map, &self.subtrees]
    }

    /// Makes `top` the top of the subtree with this index. Returns whether it was not already.
    pub fn select(&mut self, index: usize, top: CgroupId) -> Result<bool> {
        let old = std::mem::replace(&mut self.tops[index], top);
        if old != top {
            self.subtrees.remove(old);
            self.subtrees.insert(top, index as u64 + 1)?;
        }
        Ok(old != top)
    }

    /// Turns the programs to the other copy of each table, and returns the one they leave.
    ///
    /// It may be read once each CPU has been flushed and [`Self::await_writers`] has returned.
    pub fn next_generation(&self) -> u32 {
        self.control.field(0, offset_of!(Control, generation)).fetch_xor(1, SeqCst) as u32
    }

    /// Waits until each CPU has been seen with no program in the middle of a write.
    pub fn await_writers(&self) {
        // Only a program that was preempted takes longer than a few microseconds.
        let deadline = Instant::now() + Duration::from_millis(100);
        for cpu in 0..self.possible_cpus {
            while self.cpus.field(cpu, offset_of!(CpuState, writers)).load(SeqCst) != 0
                && Instant::now() < deadline
            {
                std::thread::yield_now();
            }
            self.cpus.field(cpu, offset_of!(CpuState, entries_taken)).store(0, Relaxed);
        }
    }

    /// How many slots a CPU took in a generation. The count starts again.
    pub fn take_slot_count(&self, cpu: u32, generation: u32) -> usize {
        self.cpus
            .field(cpu, offset_of!(CpuState, slots_taken) + 8 * generation as usize)
            .swap(0, SeqCst) as usize
    }

    pub fn states(&self) -> impl Iterator<Item = CpuState> {
        (0..self.possible_cpus).map(|cpu| self.cpus.get(cpu))
    }

    pub fn lost(&self, what: Loss) -> u64 {
        self.control.get::<Control>(0).lost[what as usize]
    }
}
