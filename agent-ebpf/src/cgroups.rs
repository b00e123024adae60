//! Which cgroups are selected, and news of cgroups for user space.

use agent_common::limits;
use agent_common::notice::{Notice, kind};
use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use aya_log_ebpf::debug;

use crate::kernel::{Cgroup, Task};
use crate::maps::{self, SUBTREES, setting};
use crate::slices;

maps::global! {
    /// The number of the selected subtree that holds the cgroup at this address, or 0.
    pub fn subtree(cgroup: u64) -> u64 {
        let cgroup = Cgroup::at(cgroup);
        let own_level = cgroup.level();
        for level in 0..limits::SELECTION_DEPTH as u32 {
            if let Some(number) = SUBTREES.get_ptr(cgroup.ancestor(level)) {
                // SAFETY: a hash value stays readable until the program ends.
                return unsafe { *number };
            }
            if level == own_level {
                break;
            }
        }
        0
    }
}

#[repr(C)]
struct NamedNotice {
    notice: Notice,
    name: [u8; limits::CGROUP_NAME],
}

/// Sends the name and the parent's id. The tracepoint's own path is cut at 1,024 bytes, and starts
/// at the hierarchy's true root, which an agent in a cgroup namespace cannot see.
#[inline(always)]
pub fn announce(kind: u32, cgroup: Cgroup) {
    if cgroup.hierarchy() != setting!(hierarchy) {
        return;
    }
    let notice = Notice { kind, number: 0, cgroup: cgroup.id(), parent: cgroup.parent().id() };
    let mut named = NamedNotice { notice, name: [0; limits::CGROUP_NAME] };
    let (name, room) = (named.name.as_mut_ptr().cast(), limits::CGROUP_NAME as u32);
    // SAFETY: the helper survives any source address, and writes at most `room` bytes.
    let length = unsafe { bpf_probe_read_kernel_str(name, room, cgroup.name().cast()) };
    let length = size_of::<Notice>() + ((length - 1) as usize % limits::CGROUP_NAME);
    // SAFETY: `named` has no padding, and is at least that long.
    maps::send(unsafe { core::slice::from_raw_parts((&raw const named).cast(), length) });
}

/// Ends the slice of a task that changed cgroup without a context switch.
///
/// The tracepoint fires with interrupts off, so no other program can be changing this CPU's slice.
#[inline(always)]
pub fn task_moved(task: Task, with_threads: bool) {
    slices::flush();
    if task.0 == 0 {
        return;
    }
    let elsewhere = task.0 != Task::current().0 && task.is_running();
    if elsewhere || (with_threads && task.threads() > 1) {
        debug!((), "process {} may have changed cgroup while it ran", task.pid());
        maps::notify(kind::TASK_MOVED, 0);
    }
}
