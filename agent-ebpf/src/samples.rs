//! Adds a sample to the histogram.

use agent_common::counters::role;
use agent_common::notice::kind;
use agent_common::samples::{self, SampleKey, SampleSum};
use agent_common::{Loss, Owner};
use aya_ebpf::bindings::bpf_perf_event_data;
use aya_ebpf::helpers::bpf_ktime_get_ns;

use crate::kernel::Task;
use crate::maps::{self, ANNOUNCED, SAMPLES_0, SAMPLES_1};
use crate::{cgroups, slices};

/// Returns 0, which tells the kernel to write no record of its own.
#[inline(always)]
pub fn record(sample: &bpf_perf_event_data, event: u32) -> u32 {
    #[cfg(bpf_target_arch = "x86_64")]
    let address = sample.regs.rip;
    #[cfg(bpf_target_arch = "aarch64")]
    let address = sample.regs.pc;
    add(event, address, sample.sample_period);
    0
}

#[inline(never)]
pub fn add(event: u32, address: u64, period: u64) {
    let Some((_, state)) = maps::this_cpu() else { return };
    let Some(overflows) = state.overflows.get_mut(event as usize) else { return };
    overflows[0] += 1;
    overflows[1] += period;

    // The slice's owner will not do: a sample can interrupt the program that is changing it.
    let task = Task::current();
    if matches!(slices::role_of(task), role::IDLE | role::EXCLUDED) {
        return;
    }
    let cgroup = task.cgroup();
    let subtree = cgroups::subtree(cgroup.0);
    if subtree == 0 {
        return;
    }
    let owner = Owner { cgroup: cgroup.id(), subtree };
    let mut key = SampleKey { owner, address, image: 0, pid: 0, event };
    if !samples::is_kernel(address) {
        (key.pid, key.image) = (task.pid(), task.image());
        announce(key.pid, key.image);
    }
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_ns() };
    let empty = SampleSum { hits: 0, period: 0, first: now, last: now };
    maps::update(state, [&SAMPLES_0, &SAMPLES_1], &key, &empty, Loss::Samples, |sum| {
        maps::add(&mut sum.hits, 1);
        maps::add(&mut sum.period, period);
        sum.last = now;
    });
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
