//! The table of branches, which branch stacks and branch probes fill.

use std::sync::atomic::Ordering::Relaxed;

use agent_common::branches::{BranchKey, BranchSum, Entry, Outcomes, Span, Stack, rule};
use agent_common::limits::BRANCH_DEPTH;
use agent_common::settings::{Sampler, Settings};
use anyhow::{Result, ensure};
use bytemuck::Zeroable;

use super::events;
use super::plan::Plan;
use super::programs::Object;
use super::shared::Shared;
use crate::snapshot::perf_data::Folder;
use crate::sys::btf;
use crate::sys::loader::Program;
use crate::sys::maps::{Map, SharedArray};

pub struct Branches {
    tables: [Map; 2],
    stacks: SharedArray,
}

impl Branches {
    fn with_room(entries: usize, cpus: usize) -> Result<Self> {
        let table = |name| Map::hash(name, size_of::<BranchKey>(), size_of::<BranchSum>(), entries);
        Ok(Self {
            tables: [table("BRANCHES_0")?, table("BRANCHES_1")?],
            stacks: SharedArray::new("STACKS", size_of::<Stack>(), cpus)?,
        })
    }

    pub fn new(plan: &Plan, cpus: u32, settings: &mut Settings) -> Result<Self> {
        let has_stacks = plan.samplers.iter().any(|sampler| sampler.event.branch_types != 0);
        // One sample can make 64 entries, but hot code repeats.
        let entries = match (has_stacks, plan.probes_branches) {
            (true, _) => (16_384 * plan.cpus.len()).min(1 << 18),
            (false, true) => 4096,
            (false, false) => return Self::with_room(1, 1),
        };
        Self::with_room(
            plan.allow_entries(settings, plan.map_entries.unwrap_or(entries)),
            cpus as usize,
        )
    }

    pub fn maps(&self) -> impl Iterator<Item = &Map> {
        self.tables.iter().chain([&self.stacks.map])
    }

    pub fn drain(&self, generation: u32) -> Result<Vec<(BranchKey, BranchSum)>> {
        self.tables[generation as usize].take_all()
    }
}

/// Folds recorded stacks with the code of the live program, to test it where no hardware can.
pub struct KernelFolder {
    branches: Branches,
    program: Program,
    cpu: u32,
}

impl KernelFolder {
    pub fn new() -> Result<Self> {
        let (shared, branches) = (Shared::new(0)?, Branches::with_room(4 * BRANCH_DEPTH, 1)?);
        let settings = Settings { offsets: btf::read(false)?.offsets, ..Settings::default() };
        let object = Object::new(settings, shared.maps().into_iter().chain(branches.maps()))?;
        // The live program must pass the verifier too.
        object.load_sampler(Sampler {
            branch_rules: rule::RECORDED | rule::COMPLETE,
            ..Sampler::default()
        })?;
        Ok(Self { program: object.load("replay_stack")?, branches, cpu: events::online_cpus()?[0] })
    }
}

impl Folder for KernelFolder {
    fn add(
        &self,
        entries: &[Entry],
        rules: u32,
        sums: &mut foldhash::HashMap<Span, Outcomes>,
    ) -> Result<()> {
        ensure!(entries.len() <= BRANCH_DEPTH, "a stack has more than {BRANCH_DEPTH} entries");
        let mut stack = Stack { depth: entries.len() as u32, rules, ..Stack::zeroed() };
        stack.entries[..entries.len()].copy_from_slice(entries);
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&stack));
        self.branches
            .stacks
            .entry(0)
            .iter()
            .zip(words)
            .for_each(|(to, word)| to.store(*word, Relaxed));
        self.program.run_on(self.cpu)?;
        for (key, sum) in self.branches.drain(0)? {
            sums.entry(key.span).or_default().merge(&sum.outcomes, |sum, more| *sum += more);
        }
        Ok(())
    }
}
