//! What user space fixes before the programs are verified, so that unused code costs nothing.

use bytemuck::{Pod, Zeroable};

/// Byte offsets into kernel structures, from the running kernel's BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Offsets {
    pub task_cgroups: u32,
    pub task_tgid: u32,
    pub task_pid: u32,
    pub task_group_leader: u32,
    pub task_start_time: u32,
    pub task_exec_id: u32,
    pub task_thread_pid: u32,
    pub task_utime: u32,
    pub task_stime: u32,
    pub task_on_cpu: u32,
    /// In bits, or 0 if the kernel has no such flag.
    pub task_migrated: u32,
    pub task_signal: u32,
    pub task_comm: u32,
    /// The word that has the flag of a 32-bit system call.
    pub task_compat: u32,
    pub task_memory: u32,
    pub task_stack: u32,
    pub task_thread_pointer: u32,
    pub task_signal_stack: u32,
    pub task_signal_stack_size: u32,
    pub memory_start_code: u32,
    pub memory_start_stack: u32,
    /// From the start of a kernel stack, or 0 if the kernel has `bpf_task_pt_regs` (Linux 5.15).
    pub stack_user_registers: u32,
    pub registers_syscall: u32,
    pub signal_threads: u32,
    /// `dfl_cgrp` on cgroup v2, and the `perf_event` entry of `subsys` on v1.
    pub css_set_member: u32,
    pub css_cgroup: u32,
    pub cgroup_parent: u32,
    pub cgroup_node: u32,
    pub cgroup_level: u32,
    pub cgroup_ancestors: u32,
    /// Before Linux 6.1 the ancestors are ids, and from then on pointers.
    pub ancestors_are_ids: u32,
    pub cgroup_root: u32,
    pub root_hierarchy: u32,
    pub node_id: u32,
    pub node_name: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_namespace: u32,
    pub namespace_inode: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Settings {
    pub offsets: Offsets,
    /// The number of the traced hierarchy in `/proc/self/cgroup`; 0 is cgroup v2.
    pub hierarchy: u32,
    /// The inode of the agent's pid namespace, or 0 for the initial one.
    pub pid_namespace: u32,
    /// Perf counters in CPU scope.
    pub cpu_columns: u32,
    /// Perf counters in cgroup scope, for each selected subtree.
    pub cgroup_columns: u32,
    /// One more than the column of `cpu-migrations` in CPU scope, or 0.
    pub migrations_column: u32,
    /// Entries for each CPU in the arrays of perf events and of their last readings.
    pub events_per_cpu: u32,
    /// A power of two.
    pub slots_per_cpu: u32,
    /// Hash entries that one CPU may add before it asks for a drain.
    pub entries_per_cpu: u32,
    /// Whether to follow user and system time apart.
    pub split_time: u32,
    /// One of [`pid_rule`].
    pub pid_rule: u32,
    /// The agent's own pid if tracepoints are used, or else 0.
    pub agent_pid: u32,
    /// The bytes that follow a breakdown's key.
    pub key_values: u32,
    /// A power of two, or 0 for no call stacks.
    pub stack_pages_per_cpu: u32,
    pub sampler: Sampler,
}

/// The program of each sampled event is loaded with its own, as Linux 5.10 has no BPF cookies.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Sampler {
    pub event: u32,
    /// From [`crate::branches::rule`].
    pub branch_rules: u32,
    pub notes_thread: u32,
}

/// What the map of pids means.
pub mod pid_rule {
    pub const UNUSED: u32 = 0;
    pub const ONLY: u32 = 1;
    pub const EXCEPT: u32 = 2;
}

const _: () = assert!(size_of::<Settings>() == 56 * 4);
