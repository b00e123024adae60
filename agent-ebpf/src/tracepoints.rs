//! Filters a tracepoint's events, and counts them for their cgroup.

use core::mem::MaybeUninit;

use agent_common::counters::{CpuState, role};
use agent_common::probe::{self, Event as _, Key, Probe, UNREADABLE};
use agent_common::{Loss, Owner};
use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::bpf_get_stack;

use crate::kernel::{Memory, Probed, Registers, Task};
use crate::maps::{
    self, BREAKDOWNS_0, BREAKDOWNS_1, COUNTS_0, COUNTS_1, SCRATCH, SLOTS, SYSCALLS, setting,
};
use crate::records::{Context, Event, Record, SystemCall};
use crate::{cgroups, samples, slices};

/// Each load of a program has its own.
#[unsafe(no_mangle)]
static PROBE: MaybeUninit<Probe> = MaybeUninit::zeroed();

#[inline(always)]
fn probe() -> &'static Probe {
    // SAFETY: the loader has filled the static, and nothing writes to it.
    unsafe { &*(maps::opaque_address(PROBE.as_ptr() as u64) as *const Probe) }
}

/// Whose event it is. `NOBODY` if it does not count.
#[inline(always)]
fn owner(state: &CpuState, task: Task) -> Owner {
    // During a context switch the slice is already the next task's.
    if task.0 == state.task {
        return if state.role == role::WATCHED { state.owner } else { Owner::NOBODY };
    }
    if slices::role_of(task) != role::WATCHED {
        return Owner::NOBODY;
    }
    let cgroup = task.cgroup();
    Owner { cgroup: cgroup.id(), subtree: cgroups::subtree(cgroup.0) }
}

#[inline(always)]
pub fn hit(context: u64) {
    if !count_until_sample(context) {
        return;
    }
    // The record starts with the address of the registers.
    let (probe, mut address) = (probe(), Registers(Probed::read(context, 0)).instruction());
    if probe.samples_caller != 0 {
        // SAFETY: the first argument is the program's context, and `address` has 8 bytes.
        unsafe {
            bpf_get_stack(context as *mut _, (&raw mut address).cast(), 8, BPF_F_USER_STACK.into())
        };
    }
    samples::add(context as *mut _, probe.event, address, probe.period);
}

/// Returns whether the event is to be sampled. A chain of calls has 512 bytes of stack, which would
/// not hold this frame and those that copy a sample's stack.
#[inline(never)]
fn count_until_sample(context: u64) -> bool {
    let Some((cpu, state)) = maps::this_cpu() else { return false };
    let (probe, task) = (probe(), Task::current());
    let owner = owner(state, task);
    let event = Event { record: Context::new(context, probe.words), cpu };
    if owner.subtree == 0 || !probe.accepts(&event) {
        return false;
    }
    if probe.period == 0 {
        count(state, task, &event, Key { owner, event: probe.event, bucket: 0, compat: 0 });
        return false;
    }
    let Some(seen) = state.tracepoint_hits.get_mut(probe.event as usize) else { return false };
    *seen = if *seen + 1 < probe.period { *seen + 1 } else { 0 };
    *seen == 0
}

/// Stands in for many `syscalls` tracepoints, each of which would take long to detach.
#[inline(always)]
pub fn system_call(record: SystemCall) {
    let Some((cpu, state)) = maps::this_cpu() else { return };
    let Some(event) =
        maps::entry(&SYSCALLS, record.number).and_then(|number| (*number as u32).checked_sub(1))
    else {
        return;
    };
    let task = Task::current();
    let key = Key { owner: owner(state, task), event, bucket: 0, compat: 0 };
    let event = Event { record, cpu };
    // Those tracepoints leave out 32-bit calls.
    if key.owner.subtree != 0 && !task.is_in_compat_call() && probe().accepts(&event) {
        count(state, task, &event, key);
    }
}

#[inline(always)]
fn count(state: &mut CpuState, task: Task, event: &Event<impl Record>, key: Key) {
    let probe = probe();
    let mut counted = false;
    if probe.column != 0 && task.0 == state.task {
        maps::writing(state, |state| {
            if let Some(slot) = maps::entry(&SLOTS, (state.slot as u32).wrapping_sub(1)) {
                *slices::column(slot, probe.column - 1) += 1;
                counted = true;
            }
        });
    }
    if !counted {
        maps::update(state, [&COUNTS_0, &COUNTS_1], &key, &0, Loss::Counts, |count, _| {
            maps::add(count, 1)
        });
    }
    if probe.by_count | probe.has_histogram != 0 {
        break_down(state, event, key);
    }
}

#[inline(always)]
fn break_down(state: &mut CpuState, event: &Event<impl Record>, key: Key) {
    let (probe, Some(scratch)) = (probe(), maps::entry(&SCRATCH, event.cpu)) else { return };
    scratch.key = key;
    if probe.has_histogram != 0 {
        let field = &probe.histogram;
        scratch.key.bucket = probe::bucket(field.widen(event.number(field)), field.signed != 0);
    }
    if probe.marks_compat != 0 {
        scratch.key.compat = Task::current().is_in_compat_call().into();
    }
    let (mut value, words) = (scratch.values.as_mut_ptr(), setting!(key_values) as usize / 8);
    // SAFETY: `values` is aligned, and has room for the longest key, which the verifier checks.
    unsafe {
        for word in 0..words {
            value.cast::<u64>().add(word).write_volatile(0);
        }
        for field in probe.by.iter().take(probe.by_count as usize) {
            if !field.is_text() {
                value.cast::<u64>().write(field.widen(event.number(field)));
            } else if !event.copy_text(field, value, field.key_bytes()) {
                value.cast::<[u8; 2]>().write(UNREADABLE);
            }
            value = value.add(field.key_bytes() as usize);
        }
    }
    let tables = [&BREAKDOWNS_0, &BREAKDOWNS_1];
    maps::update(state, tables, &scratch.key, &0, Loss::Breakdowns, |count, _| maps::add(count, 1));
}
