//! The entry points of the agent's BPF programs.
//!
//! They are declared by hand because aya's macros discard the return value, which the kernel uses.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "`core` has no atomic addition on this target")]

mod branches;
mod cgroups;
mod kernel;
mod maps;
mod records;
mod samples;
mod slices;
mod stacks;
mod tracepoints;

use agent_common::notice::kind;
use aya_ebpf::bindings::bpf_perf_event_data;

use crate::kernel::{Cgroup, Direct, Registers, Task};
use crate::records::SystemCall;

/// Declares programs. The kernel passes a valid context of the type that the section implies.
macro_rules! programs {
    ($($(#[$doc:meta])* $section:literal fn $name:ident($context:ident: $type:ty) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $name($context: &$type) -> u32 $body
    )*};
}

programs! {
    "tp_btf" fn sched_switch(args: [u64; 3]) {
        slices::switch(Task::<Direct>::at(args[1]), Task::<Direct>::at(args[2]));
        0
    }

    /// User space also runs this on each CPU, with no task, to end the open slice.
    "raw_tp" fn cgroup_attach_task(args: [u64; 4]) {
        cgroups::task_moved(Task::at(args[2]), args[3] != 0);
        0
    }

    /// Attached to `cgroup_mkdir` and `cgroup_rename`.
    "raw_tp" fn cgroup_named(args: [u64; 1]) {
        cgroups::announce(kind::CGROUP_NAMED, Cgroup::at(args[0]));
        0
    }

    "raw_tp" fn cgroup_rmdir(args: [u64; 1]) {
        cgroups::announce(kind::CGROUP_REMOVED, Cgroup::at(args[0]));
        0
    }

    "raw_tp" fn cpuhp_exit(args: [u64; 1]) {
        maps::notify(kind::CPU_CHANGED, args[0] as u32);
        0
    }

    /// An even result would hide the event from every other user of perf on the host.
    "tracepoint" fn trace_event(record: u64) {
        tracepoints::hit(core::ptr::from_ref(record) as u64);
        1
    }

    "raw_tp" fn sys_enter(args: [u64; 2]) {
        tracepoints::system_call(SystemCall { number: args[1] as u32, registers: Registers(args[0]), result: None });
        0
    }

    "raw_tp" fn sys_exit(args: [u64; 2]) {
        let registers = Registers(args[0]);
        tracepoints::system_call(SystemCall { number: registers.syscall(), registers, result: Some(args[1]) });
        0
    }

    /// 0 tells the kernel to write no record of its own.
    "perf_event" fn sample(sample: bpf_perf_event_data) {
        samples::record(sample);
        0
    }

    /// With any other result, some kernels would not count the hit against the event's budget.
    "perf_event" fn branch_probe(hit: bpf_perf_event_data) {
        branches::probe_hit(hit);
        1
    }

    /// Never attached: folds a recorded stack that user space has put in the place of CPU 0's.
    "raw_tp" fn replay_stack(args: [u64; 1]) {
        branches::fold_stack(args[0] as u32)
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
