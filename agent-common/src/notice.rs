//! Rare things that user space must hear of at once. They cross in a ring buffer.

use bytemuck::{Pod, Zeroable};

use crate::CgroupId;

pub mod kind {
    /// A cgroup was made or renamed. Its name follows the notice.
    pub const CGROUP_NAMED: u32 = 1;
    pub const CGROUP_REMOVED: u32 = 2;
    /// A task changed cgroup while it may have been running on another CPU.
    pub const TASK_MOVED: u32 = 3;
    /// Process `number` had its first sample.
    pub const PROCESS_SAMPLED: u32 = 4;
    /// A table should be drained before its time.
    pub const FILLING: u32 = 5;
    /// CPU `number` is going offline or coming online.
    pub const CPU_CHANGED: u32 = 6;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Notice {
    pub kind: u32,
    pub number: u32,
    pub cgroup: CgroupId,
    pub parent: CgroupId,
}

const _: () = assert!(size_of::<Notice>() == 24);
