//! Which fields an event's records have, and how to read them.

use agent_common::branches::Entry;
use agent_common::samples::is_kernel;
use anyhow::{Context, Result};
use bytes::Buf;

use crate::event::branches;
use crate::event::catalogue;
use crate::sys::perf::abi;

/// What matters of a `perf_event_attr`, of any size.
#[derive(Clone, Debug)]
pub struct Layout {
    pub name: String,
    pub is_dummy: bool,
    pub branch_types: u64,
    pub branch_rules: u32,
    /// Whether each thread has a count of its own behind the id that they share.
    pub is_inherited: bool,
    defers_callers: bool,
    sample_type: u64,
    read_format: u64,
    period: u64,
    has_trailer: bool,
    user_registers: u32,
    interrupt_registers: u32,
}

pub struct Sample<'a> {
    pub address: u64,
    pub pid: u32,
    pub thread: u32,
    pub time: Option<u64>,
    pub period: u64,
    pub cgroup: Option<u64>,
    /// With `:S`, the id of each event of the group and its count so far.
    pub readings: Vec<(u64, u64)>,
    chain: Option<&'a [u8]>,
    stack: &'a [u8],
}

impl Sample<'_> {
    /// An address in each caller, innermost first. `None` if the event has no call chains.
    pub fn callers(&self) -> Option<Vec<u64>> {
        let entries = self.chain?.as_chunks().0;
        let mut callers = Vec::with_capacity(entries.len());
        let (mut was_interrupted, mut is_first, mut in_user) = (true, true, false);
        for entry in entries.iter().map(|entry| u64::from_le_bytes(*entry)) {
            match entry {
                // Code without frame pointers can make the walk find any number.
                _ if in_user && is_kernel(entry) => break,
                // The entry after a marker is where that level stopped, and no return address.
                abi::PERF_CONTEXT_KERNEL => was_interrupted = true,
                abi::PERF_CONTEXT_USER => (was_interrupted, in_user) = (true, true),
                // What follows is a guest's, or stands for a chain in another record.
                abi::PERF_CONTEXT_MAX.. => break,
                _ => {
                    // The sample's own address is the better one, where the event is precise.
                    let is_leaf = is_first && is_kernel(entry) == is_kernel(self.address);
                    let address = entry.saturating_sub((!was_interrupted).into());
                    callers.extend((!is_leaf).then_some(address));
                    (was_interrupted, is_first) = (false, false);
                }
            }
        }
        Some(callers)
    }

    pub fn stack(&self) -> Vec<Entry> {
        bytemuck::pod_collect_to_vec(self.stack)
    }
}

fn take<'a>(body: &mut &'a [u8], count: u64, size: u64) -> Result<&'a [u8]> {
    count
        .checked_mul(size)
        .and_then(|bytes| body.split_off(..bytes as usize))
        .context("it is too short")
}

impl Layout {
    pub fn new(attr: &[u8]) -> Self {
        let word =
            |index: usize| attr.get(8 * index..).unwrap_or_default().try_get_u64_le().unwrap_or(0);
        let (kind, config, flag) = (word(0) as u32, word(1), |bit: u32| word(5) >> bit & 1 == 1);
        let generic = catalogue::all()
            .into_iter()
            .find(|generic| (generic.kind, generic.config) == (kind, config));
        let name = generic.map_or(format!("type {kind}, config {config:#x}"), |it| {
            it.alias.filter(|_| kind == 0).map_or(it.name, String::from)
        });
        let (excludes_kernel, is_frequency, has_trailer) = (flag(5), flag(10), flag(18));
        let has_stacks = word(3) & u64::from(abi::PERF_SAMPLE_BRANCH_STACK) != 0;
        Self {
            name,
            is_dummy: (kind, config) == (abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_DUMMY.into()),
            branch_types: word(9),
            branch_rules: if has_stacks { branches::rules(word(9), excludes_kernel) } else { 0 },
            is_inherited: flag(1),
            defers_callers: flag(38),
            sample_type: word(3),
            read_format: word(4),
            period: if is_frequency { 1 } else { word(2) },
            has_trailer,
            user_registers: word(10).count_ones(),
            interrupt_registers: word(12).count_ones(),
        }
    }

    fn has(&self, field: u32) -> bool {
        self.sample_type & u64::from(field) != 0
    }

    /// Where the callers in user code are, if they were recorded but not in the call chains.
    pub fn other_callers(&self) -> Option<&'static str> {
        let places = [
            (self.has(abi::PERF_SAMPLE_STACK_USER), "copies of the stack (--call-graph dwarf)"),
            (
                self.branch_types & u64::from(abi::PERF_SAMPLE_BRANCH_CALL_STACK) != 0,
                "branch records (--call-graph lbr)",
            ),
            (self.defers_callers, "records of their own (--call-graph fp,defer)"),
        ];
        let (_, place) = places.into_iter().find(|(is_used, _)| *is_used)?;
        self.has(abi::PERF_SAMPLE_CALLCHAIN).then_some(place)
    }

    fn words(&self, fields: &[u32]) -> usize {
        fields.iter().filter(|field| self.has(**field)).count()
    }

    /// The id of a record's event. perf gives it the same place in the records of all events.
    pub fn id(&self, is_sample: bool, body: &[u8]) -> Option<u64> {
        use abi::*;
        let index = match (self.has(PERF_SAMPLE_IDENTIFIER), is_sample) {
            (_, false) if !self.has_trailer => return None,
            (true, true) => 0,
            (true, false) => (body.len() / 8).checked_sub(1)?,
            _ if !self.has(PERF_SAMPLE_ID) => return None,
            (false, true) => {
                self.words(&[PERF_SAMPLE_IP, PERF_SAMPLE_TID, PERF_SAMPLE_TIME, PERF_SAMPLE_ADDR])
            }
            (false, false) => (body.len() / 8)
                .checked_sub(1 + self.words(&[PERF_SAMPLE_STREAM_ID, PERF_SAMPLE_CPU]))?,
        };
        body.get(8 * index..)?.try_get_u64_le().ok()
    }

    /// The time of a record that is not a sample.
    pub fn trailer_time(&self, body: &[u8]) -> Option<u64> {
        use abi::*;
        let after = self.words(&[
            PERF_SAMPLE_ID,
            PERF_SAMPLE_STREAM_ID,
            PERF_SAMPLE_CPU,
            PERF_SAMPLE_IDENTIFIER,
        ]);
        let start = body
            .len()
            .checked_sub(8 * (after + 1))
            .filter(|_| self.has_trailer && self.has(PERF_SAMPLE_TIME))?;
        Some((&body[start..]).get_u64_le())
    }

    /// The fields are in the order of the kernel's `perf_output_sample`.
    pub fn sample<'a>(&self, mut body: &'a [u8]) -> Result<Sample<'a>> {
        use abi::*;
        let body = &mut body;
        let word =
            |body: &mut &[u8], field| self.has(field).then(|| body.try_get_u64_le()).transpose();
        let skip =
            |body: &mut &[u8], fields: &[u32]| take(body, self.words(fields) as u64, 8).map(drop);
        skip(body, &[PERF_SAMPLE_IDENTIFIER])?;
        let address = word(body, PERF_SAMPLE_IP)?.unwrap_or(0);
        let task = word(body, PERF_SAMPLE_TID)?.unwrap_or(0);
        let (pid, thread) = (task as u32, (task >> 32) as u32);
        let time = word(body, PERF_SAMPLE_TIME)?;
        skip(body, &[PERF_SAMPLE_ADDR, PERF_SAMPLE_ID, PERF_SAMPLE_STREAM_ID, PERF_SAMPLE_CPU])?;
        let period = word(body, PERF_SAMPLE_PERIOD)?.unwrap_or(self.period);
        let readings = if self.has(PERF_SAMPLE_READ) { self.readings(body)? } else { Vec::new() };
        let chain =
            word(body, PERF_SAMPLE_CALLCHAIN)?.map(|depth| take(body, depth, 8)).transpose()?;
        if self.has(PERF_SAMPLE_RAW) {
            let size = body.try_get_u32_le()?;
            take(body, size.into(), 1)?;
        }
        let mut stack = &[][..];
        if let Some(depth) = word(body, PERF_SAMPLE_BRANCH_STACK)? {
            let has = |flag: u32| u64::from(self.branch_types & u64::from(flag) != 0);
            take(body, has(PERF_SAMPLE_BRANCH_HW_INDEX), 8)?;
            stack = take(body, depth, size_of::<Entry>() as u64)?;
            take(body, depth, 8 * has(PERF_SAMPLE_BRANCH_COUNTERS))?;
        }
        let cgroup = self.has(PERF_SAMPLE_CGROUP).then(|| self.cgroup(body)).transpose()?;
        Ok(Sample { address, pid, thread, time, period, cgroup, readings, chain, stack })
    }

    /// Counts without ids cannot be told apart, and are passed over.
    fn readings(&self, body: &mut &[u8]) -> Result<Vec<(u64, u64)>> {
        use abi::*;
        let count = |bits: u32| u64::from((self.read_format & u64::from(bits)).count_ones());
        let times = count(PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING);
        // A group has its times before its counts, and a lone event after its count.
        let (events, before, after) = match count(PERF_FORMAT_GROUP) {
            0 => (1, 0, times),
            _ => (body.try_get_u64_le()?, times, 0),
        };
        take(body, before, 8)?;
        let mut readings = Vec::new();
        for _ in 0..events {
            let value = body.try_get_u64_le()?;
            take(body, after, 8)?;
            let id = take(body, count(PERF_FORMAT_ID), 8)?.try_get_u64_le();
            take(body, count(PERF_FORMAT_LOST), 8)?;
            readings.extend(id.map(|id| (id, value)));
        }
        Ok(readings)
    }

    /// Passes what lies between the branch stack and the cgroup.
    fn cgroup(&self, body: &mut &[u8]) -> Result<u64> {
        use abi::*;
        // A first word of 0 means that the rest of the field is missing.
        let first =
            |body: &mut &[u8], field| if self.has(field) { body.try_get_u64_le() } else { Ok(0) };
        if first(body, PERF_SAMPLE_REGS_USER)? != 0 {
            take(body, self.user_registers.into(), 8)?;
        }
        if let size @ 1.. = first(body, PERF_SAMPLE_STACK_USER)? {
            take(body, size.saturating_add(8), 1)?;
        }
        take(
            body,
            self.words(&[
                PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT,
                PERF_SAMPLE_DATA_SRC,
                PERF_SAMPLE_TRANSACTION,
            ]) as u64,
            8,
        )?;
        if first(body, PERF_SAMPLE_REGS_INTR)? != 0 {
            take(body, self.interrupt_registers.into(), 8)?;
        }
        first(body, PERF_SAMPLE_PHYS_ADDR)?;
        Ok(body.try_get_u64_le()?)
    }
}
