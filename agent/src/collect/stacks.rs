//! Call stacks: the rings that the programs copy them to, from which the resolver reads them in place.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use agent_common::settings::Settings;
use agent_common::stacks::{Head, PAGE, Ring, Summary, page_index};
use anyhow::Result;

use super::plan::Plan;
use crate::cgroup::memory;
use crate::resolve::unwind::Captured;
use crate::sys::maps::{Map, SharedArray};

/// The pages of one CPU's ring: 2 MiB for a low rate, and up to 16 MiB.
const RING_PAGES: std::ops::RangeInclusive<usize> = 512..=4096;
/// What `--map-entries` can give it.
const MOST_PAGES: usize = 16384;
/// With more CPUs than this the rings get smaller, down to 256 KiB.
const FULL_RINGS: usize = 16;
const FEWEST_PAGES: usize = 64;

struct Rings {
    states: SharedArray,
    pages: SharedArray,
    pages_per_cpu: u32,
}

impl Rings {
    fn index(&self, cpu: u32, place: u64) -> u32 {
        page_index(cpu, place, self.pages_per_cpu)
    }
}

pub struct Stacks {
    rings: Arc<Rings>,
    /// For each CPU, the end of what has been lent.
    lent: Vec<u64>,
}

/// Gives one CPU's pages back to the programs when it is dropped.
struct Loan {
    rings: Arc<Rings>,
    cpu: u32,
    end: u64,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.rings.states.field(self.cpu, offset_of!(Ring, released)).fetch_max(self.end, Release);
    }
}

/// One sample's stacks. Those of a drain must be dropped before those of the next.
pub struct Copied {
    summary: Summary,
    loan: Arc<Loan>,
    place: u64,
}

impl Captured for Copied {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn head(&self) -> Head {
        let Loan { rings, cpu, .. } = &*self.loan;
        rings.pages.get(rings.index(*cpu, self.place))
    }

    fn word(&self, address: u64) -> Option<u64> {
        let (Loan { rings, cpu, .. }, distance) =
            (&*self.loan, address.wrapping_sub(self.summary.lowest));
        (distance / PAGE < self.summary.pages && distance.is_multiple_of(8)).then(|| {
            let page = rings.index(*cpu, self.place + 1 + distance / PAGE);
            rings.pages.field(page, (distance % PAGE) as usize).load(Relaxed)
        })
    }
}

impl Stacks {
    pub fn new(plan: &Plan, settings: &mut Settings) -> Result<Self> {
        let (mut cpus, mut pages_per_cpu) = (0, 0);
        if plan.stacks {
            // A virtual machine often has many more possible CPUs than it will ever be given.
            cpus = super::shared::cpus_up_to_last("present")? as usize;
            let by_rate =
                (4 * plan.samples_per_second()).clamp(*RING_PAGES.start(), *RING_PAGES.end());
            let wanted = plan.map_entries.unwrap_or(by_rate).next_power_of_two().min(MOST_PAGES);
            let affordable =
                memory::limit().map_or(usize::MAX, |bytes| (bytes / 8 / PAGE) as usize);
            let share = (affordable.min(wanted * FULL_RINGS) / cpus).max(FEWEST_PAGES).min(wanted);
            pages_per_cpu = 1 << share.ilog2();
        }
        settings.stack_pages_per_cpu = pages_per_cpu as u32;
        let rings = Rings {
            states: SharedArray::new("STACK_RINGS", size_of::<Ring>(), cpus)?,
            pages: SharedArray::new("STACK_PAGES", PAGE as usize, cpus * pages_per_cpu)?,
            pages_per_cpu: settings.stack_pages_per_cpu,
        };
        Ok(Self { rings: rings.into(), lent: vec![0; cpus] })
    }

    pub fn maps(&self) -> [&Map; 2] {
        [&self.rings.states.map, &self.rings.pages.map]
    }

    /// The stacks of the samples of a generation that no CPU is filling.
    pub fn drain(&mut self, generation: u32) -> Vec<Copied> {
        let mut stacks = Vec::new();
        for (lent, cpu) in self.lent.iter_mut().zip(0..) {
            let offset = offset_of!(Ring, ends) + 8 * generation as usize;
            let end = self.rings.states.field(cpu, offset).load(Acquire);
            if end <= *lent {
                continue;
            }
            let loan = Arc::new(Loan { rings: self.rings.clone(), cpu, end });
            while *lent < end {
                let summary: Summary = self.rings.pages.get(self.rings.index(cpu, *lent));
                stacks.push(Copied { summary, loan: loan.clone(), place: *lent });
                *lent += 1 + summary.pages;
            }
        }
        stacks
    }
}
