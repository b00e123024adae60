//! Views of kernel structures, at the offsets that user space found in BTF.

use core::marker::PhantomData;

use agent_common::{CgroupId, limits};
use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_current_task_btf, bpf_probe_read_kernel, bpf_task_pt_regs,
};

use crate::maps::{self, setting};

/// A way to read kernel memory.
pub trait Memory: Copy {
    fn read<T: Copy + Default>(base: u64, offset: u32) -> T;
}

/// Plain loads, for pointers whose type the verifier knows.
#[derive(Clone, Copy)]
pub struct Direct;

impl Memory for Direct {
    #[inline(always)]
    fn read<T: Copy + Default>(base: u64, offset: u32) -> T {
        // SAFETY: the verifier checks the load against BTF, and the JIT makes a fault read as 0.
        unsafe { ((base + u64::from(offset)) as *const T).read_volatile() }
    }
}

/// A helper call for each read, for any pointer.
#[derive(Clone, Copy)]
pub struct Probed;

impl Memory for Probed {
    #[inline(always)]
    fn read<T: Copy + Default>(base: u64, offset: u32) -> T {
        let mut value = T::default();
        let source = (base + u64::from(offset)) as *const _;
        // SAFETY: the helper survives any source address, and zeroes `value` if it cannot read it.
        unsafe { bpf_probe_read_kernel((&raw mut value).cast(), size_of::<T>() as u32, source) };
        value
    }
}

macro_rules! field {
    ($memory:ty, $base:expr, $offset:ident) => {
        <$memory>::read($base, setting!(offsets.$offset))
    };
}

#[derive(Clone, Copy)]
pub struct Task<M = Probed>(pub u64, PhantomData<M>);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self::at(unsafe { bpf_get_current_task() })
    }

    /// Differs between the processes that had one pid, and between the programs that one ran.
    #[inline(always)]
    pub fn image(self) -> u64 {
        self.start_time().wrapping_add(field!(Probed, self.0, task_exec_id))
    }

    #[inline(always)]
    pub fn is_running(self) -> bool {
        // An `int` in older kernels and a `u8` in newer ones; both targets are little-endian.
        let on_cpu: u8 = field!(Probed, self.0, task_on_cpu);
        on_cpu != 0
    }

    /// In the agent's pid namespace.
    #[inline(always)]
    pub fn thread_id(self) -> u32 {
        match setting!(pid_namespace) {
            0 => field!(Probed, self.0, task_pid),
            _ => pid_in_namespace(field!(Probed, self.0, task_thread_pid)),
        }
    }

    #[inline(always)]
    pub fn comm(self) -> u64 {
        self.0 + u64::from(setting!(offsets.task_comm))
    }

    #[inline(always)]
    pub fn is_in_compat_call(self) -> bool {
        // `TS_COMPAT` and `TIF_32BIT`.
        const FLAG: u32 = if cfg!(bpf_target_arch = "x86_64") { 1 << 1 } else { 1 << 22 };
        let flags: u32 = field!(Probed, self.0, task_compat);
        flags & FLAG != 0
    }

    /// The stack pointer with which its program started. 0 for a kernel thread, and while `exec`
    /// or `exit` has left it no program.
    #[inline(always)]
    pub fn process_start(self) -> u64 {
        let memory: u64 = field!(Probed, self.0, task_memory);
        let code: u64 = if memory == 0 { 0 } else { field!(Probed, memory, memory_start_code) };
        if code == 0 { 0 } else { field!(Probed, memory, memory_start_stack) }
    }

    #[inline(always)]
    pub fn thread_pointer(self) -> u64 {
        field!(Probed, self.0, task_thread_pointer)
    }

    #[inline(always)]
    pub fn signal_stack_top(self) -> u64 {
        let [start, size]: [u64; 2] = [
            field!(Probed, self.0, task_signal_stack),
            field!(Probed, self.0, task_signal_stack_size),
        ];
        start.wrapping_add(size)
    }

    /// The address of the registers with which the current task last entered the kernel.
    #[inline(always)]
    pub fn user_registers(self) -> u64 {
        match setting!(offsets.stack_user_registers) {
            // SAFETY: the one helper takes what the other gives.
            0 => unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) as u64 },
            offset => {
                let stack: u64 = field!(Probed, self.0, task_stack);
                stack + u64::from(offset)
            }
        }
    }

    #[inline(always)]
    pub fn threads(self) -> u32 {
        field!(Probed, field!(Probed, self.0, task_signal), signal_threads)
    }
}

impl<M: Memory> Task<M> {
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        Self(address, PhantomData)
    }

    #[inline(always)]
    fn leader(self) -> u64 {
        field!(M, self.0, task_group_leader)
    }

    /// Of its process.
    #[inline(always)]
    pub fn start_time(self) -> u64 {
        field!(M, self.leader(), task_start_time)
    }

    #[inline(always)]
    fn tgid(self) -> u32 {
        field!(M, self.0, task_tgid)
    }

    #[inline(always)]
    pub fn is_idle(self) -> bool {
        self.tgid() == 0
    }

    /// The process's id in the agent's pid namespace, or 0 if it has none there.
    #[inline(always)]
    pub fn pid(self) -> u32 {
        if setting!(pid_namespace) == 0 {
            return self.tgid();
        }
        // A helper gives the pointer as the plain number that a global function needs.
        pid_in_namespace(field!(Probed, self.leader(), task_thread_pid))
    }

    #[inline(always)]
    pub fn ticks(self) -> [u64; 2] {
        [field!(M, self.0, task_utime), field!(M, self.0, task_stime)]
    }

    /// 1 if perf will count a migration when the task next gets a CPU, and otherwise 0.
    #[inline(always)]
    pub fn has_migrated(self) -> u64 {
        let bit = setting!(offsets.task_migrated);
        u64::from(M::read::<u8>(self.0, bit / 8)) >> (bit % 8) & 1
    }

    #[inline(always)]
    pub fn css_set(self) -> u64 {
        field!(M, self.0, task_cgroups)
    }

    #[inline(always)]
    pub fn cgroup(self) -> Cgroup<M> {
        let member = field!(M, self.css_set(), css_set_member);
        Cgroup::at(if setting!(hierarchy) == 0 { member } else { field!(M, member, css_cgroup) })
    }
}

maps::global! {
    /// The number in the agent's namespace of the `struct pid` at this address, or 0.
    fn pid_in_namespace(pid: u64) -> u32 {
        let deepest: u32 = field!(Probed, pid, pid_level);
        let mut upid = pid + u64::from(setting!(offsets.pid_numbers));
        for level in 0..limits::PID_NAMESPACE_DEPTH as u32 {
            if level == deepest || setting!(pid_namespace) == 0 {
                break;
            }
            upid += u64::from(setting!(offsets.upid_size));
            let inode: u32 = field!(Probed, field!(Probed, upid, upid_namespace), namespace_inode);
            if inode == setting!(pid_namespace) {
                return Probed::read(upid, 0);
            }
        }
        0
    }
}

/// The address of a `struct pt_regs`.
#[derive(Clone, Copy)]
pub struct Registers(pub u64);

#[cfg(bpf_target_arch = "x86_64")]
mod layout {
    use core::mem::offset_of as at;

    use aya_ebpf::bindings::pt_regs as R;

    pub const INSTRUCTION: usize = at!(R, rip);
    pub static ARGUMENTS: [usize; 6] =
        [at!(R, rdi), at!(R, rsi), at!(R, rdx), at!(R, r10), at!(R, r8), at!(R, r9)];
}

#[cfg(bpf_target_arch = "aarch64")]
mod layout {
    pub const INSTRUCTION: usize = core::mem::offset_of!(aya_ebpf::bindings::user_pt_regs, pc);
    pub static ARGUMENTS: [usize; 6] = [0, 8, 16, 24, 32, 40];
}

impl Registers {
    #[inline(always)]
    pub fn instruction(self) -> u64 {
        Probed::read(self.0, layout::INSTRUCTION as u32)
    }

    #[inline(always)]
    pub fn syscall(self) -> u32 {
        field!(Probed, self.0, registers_syscall)
    }

    /// Of a system call that is being entered.
    #[inline(always)]
    pub fn argument(self, index: u32) -> u64 {
        layout::ARGUMENTS
            .get(index as usize)
            .map_or(0, |offset| Probed::read(self.0, *offset as u32))
    }
}

#[derive(Clone, Copy)]
pub struct Cgroup<M = Probed>(pub u64, PhantomData<M>);

impl<M: Memory> Cgroup<M> {
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        Self(address, PhantomData)
    }

    #[inline(always)]
    pub fn id(self) -> CgroupId {
        CgroupId(field!(M, field!(M, self.0, cgroup_node), node_id))
    }
}

impl Cgroup {
    #[inline(always)]
    pub fn level(self) -> u32 {
        field!(Probed, self.0, cgroup_level)
    }

    /// The ancestor at `level`, where the root is at 0 and the cgroup itself at its own level.
    #[inline(always)]
    pub fn ancestor(self, level: u32) -> CgroupId {
        let entry = Probed::read(self.0, setting!(offsets.cgroup_ancestors) + level * 8);
        if setting!(offsets.ancestors_are_ids) == 0 {
            Self::at(entry).id()
        } else {
            CgroupId(entry)
        }
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self::at(field!(Probed, field!(Probed, self.0, cgroup_parent), css_cgroup))
    }

    #[inline(always)]
    pub fn hierarchy(self) -> u32 {
        field!(Probed, field!(Probed, self.0, cgroup_root), root_hierarchy)
    }

    #[inline(always)]
    pub fn name(self) -> *const u8 {
        let name: u64 = field!(Probed, field!(Probed, self.0, cgroup_node), node_name);
        name as *const u8
    }
}
