//! Adds a sample to the histogram.

use core::ffi::c_void;

use agent_common::counters::role;
use agent_common::notice::kind;
use agent_common::samples::{self, Origin, SampleKey, SampleSum};
use agent_common::{Loss, Owner};
use aya_ebpf::bindings::bpf_perf_event_data;
use aya_ebpf::helpers::bpf_ktime_get_ns;

use crate::kernel::Task;
use crate::maps::{self, ANNOUNCED, SAMPLES_0, SAMPLES_1, setting};
use crate::{branches, cgroups, slices, stacks};

#[inline(always)]
pub fn instruction(sample: &bpf_perf_event_data) -> u64 {
    #[cfg(bpf_target_arch = "x86_64")]
    return sample.regs.rip;
    #[cfg(bpf_target_arch = "aarch64")]
    return sample.regs.pc;
}

#[inline(always)]
pub fn record(sample: &bpf_perf_event_data) {
    let (event, rules) = (setting!(sampler.event), setting!(sampler.branch_rules));
    add(
        core::ptr::from_ref(sample).cast_mut().cast(),
        event,
        instruction(sample),
        sample.sample_period,
    );
    if rules != 0 {
        branches::record(sample, event, rules);
    }
}

/// `None` for a task that is not selected. Only an address `in_process` needs the process.
#[inline(always)]
pub fn origin(task: Task, event: u32, in_process: bool) -> Option<Origin> {
    // The slice's owner will not do: a sample can interrupt the program that is changing it.
    if matches!(slices::role_of(task), role::IDLE | role::EXCLUDED) {
        return None;
    }
    let cgroup = task.cgroup();
    let subtree = cgroups::subtree(cgroup.0);
    if subtree == 0 {
        return None;
    }
    let mut origin =
        Origin { owner: Owner { cgroup: cgroup.id(), subtree }, image: 0, pid: 0, event };
    if in_process {
        (origin.pid, origin.image) = (task.pid(), task.image());
        announce(origin.pid, origin.image);
    }
    Some(origin)
}

#[inline(never)]
pub fn add(context: *mut c_void, event: u32, address: u64, period: u64) {
    let Some((cpu, state)) = maps::this_cpu() else { return };
    let Some(overflows) = state.overflows.get_mut(event as usize) else { return };
    overflows[0] += 1;
    overflows[1] += period;

    let task = Task::current();
    let (in_kernel, has_stack) = (samples::is_kernel(address), setting!(stack_pages_per_cpu) != 0);
    let Some(whole) = origin(task, event, has_stack || !in_kernel) else { return };
    let origin = if in_kernel { Origin { image: 0, pid: 0, ..whole } } else { whole };
    let thread = if setting!(sampler.notes_thread) == 0 { 0 } else { task.thread_id().into() };
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_ns() };
    let (key, empty) = (
        SampleKey { origin, address },
        SampleSum { hits: 0, period: 0, first: now, last: now, thread },
    );
    maps::update(
        state,
        [&SAMPLES_0, &SAMPLES_1],
        &key,
        &empty,
        Loss::Samples,
        |sum, generation| {
            maps::add(&mut sum.hits, 1);
            maps::add(&mut sum.period, period);
            (sum.last, sum.thread) = (now, thread);
            if has_stack {
                stacks::record(
                    cpu,
                    generation,
                    &stacks::Sample { context, origin: &whole, address, period, time: now },
                );
            }
        },
    );
}

/// Tells user space of a process at its first sample, so that its files are opened while it lives.
#[inline(always)]
fn announce(pid: u32, image: u64) {
    if let Some(known) = maps::entry(&ANNOUNCED, pid % samples::ANNOUNCED)
        && *known != image
    {
        *known = image;
        maps::notify(kind::PROCESS_SAMPLED, pid);
    }
}
