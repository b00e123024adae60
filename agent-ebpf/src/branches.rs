//! Adds branch stacks, and the hits of branch probes, to the table of branches.

use agent_common::branches::{self, BranchKey, BranchSum, Entry, Outcomes, Span, shape};
use agent_common::counters::CpuState;
use agent_common::samples::Origin;
use agent_common::{Loss, limits};
use aya_ebpf::bindings::bpf_perf_event_data;
use aya_ebpf::helpers::{bpf_ktime_get_ns, bpf_read_branch_records};

use crate::kernel::Task;
use crate::maps::{self, BRANCHES_0, BRANCHES_1, CPUS, STACKS};
use crate::samples;

/// The helper call is all that needs branch hardware.
#[inline(always)]
pub fn record(sample: &bpf_perf_event_data, event: u32, rules: u32) {
    let Some((cpu, _)) = maps::this_cpu() else { return };
    let Some(stack) = maps::entry(&STACKS, cpu) else { return };
    let Some(origin) = samples::origin(Task::current(), event, true) else { return };
    let (context, room) =
        (core::ptr::from_ref(sample).cast_mut(), size_of_val(&stack.entries) as u32);
    // SAFETY: the first argument is the program's context, and `room` is the size of the entries.
    let (bytes, time) = unsafe {
        (
            bpf_read_branch_records(context, stack.entries.as_mut_ptr().cast(), room, 0),
            bpf_ktime_get_ns(),
        )
    };
    if bytes > 0 {
        (stack.origin, stack.time, stack.rules) = (origin, time, rules);
        stack.depth = bytes as u32 / size_of::<Entry>() as u32;
        fold_stack(cpu);
    }
}

maps::global! {
    /// Folds the stack of a CPU, and returns how many entries it had.
    pub fn fold_stack(cpu: u32) -> u32 {
        let Some(stack) = maps::entry(&STACKS, cpu) else { return 0 };
        stack.newer = Entry::default();
        (0..maps::opaque(limits::BRANCH_DEPTH as u32)).take_while(|index| fold_entry(cpu, *index) != 0).count() as u32
    }

    /// Returns 0 past the end of the stack.
    fn fold_entry(cpu: u32, index: u32) -> u32 {
        let (Some(stack), Some(state)) = (maps::entry(&STACKS, cpu), maps::entry(&CPUS, cpu)) else { return 0 };
        if index >= stack.depth {
            return 0;
        }
        let entry = stack.entries[index as usize % limits::BRANCH_DEPTH];
        branches::fold(&mut stack.newer, entry, stack.rules, |span, flags| {
            add(state, &stack.origin, &span, flags, stack.time);
        });
        1
    }
}

/// User space knows the instruction, and so whether these flags make it branch.
#[inline(always)]
pub fn probe_hit(sample: &bpf_perf_event_data) {
    // The carry, parity, zero, sign and overflow flags, or N, Z, C and V.
    #[cfg(bpf_target_arch = "x86_64")]
    let flags = sample.regs.eflags & 0x8c5;
    #[cfg(bpf_target_arch = "aarch64")]
    let flags = sample.regs.pstate & 0xf000_0000;
    let span = Span { from: samples::instruction(sample), to: flags, shape: shape::PROBED };
    if let (Some((_, state)), Some(origin)) =
        (maps::this_cpu(), samples::origin(Task::current(), 0, true))
    {
        // SAFETY: the helper has no preconditions.
        add(state, &origin, &span, 0, unsafe { bpf_ktime_get_ns() });
    }
}

#[inline(never)]
fn add(state: &mut CpuState, origin: &Origin, span: &Span, flags: u64, time: u64) {
    let (key, one) = (BranchKey { origin: *origin, span: *span }, Outcomes::of(flags));
    let empty = BranchSum { outcomes: Outcomes::default(), first: time, last: time };
    maps::update(
        state,
        [&BRANCHES_0, &BRANCHES_1],
        &key,
        &empty,
        Loss::Branches,
        |BranchSum { outcomes, last, .. }, _| {
            outcomes.merge(&one, maps::add);
            *last = time;
        },
    );
}
