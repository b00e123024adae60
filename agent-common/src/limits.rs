//! Bounds that the BPF verifier needs. User space refuses a request that passes one.

/// Perf counters read at a context switch, in each scope, with the clocks that time their groups.
pub const COLUMNS: usize = 64;

/// Events sampled at once.
pub const SAMPLED_EVENTS: usize = 8;

/// Levels of the hierarchy in which a selected cgroup can be. Its descendants can be at any depth.
pub const SELECTION_DEPTH: usize = 32;

/// The kernel's `MAX_PID_NS_LEVEL`.
pub const PID_NAMESPACE_DEPTH: usize = 32;

/// Slots tried for a cgroup before its slice is counted as lost.
pub const SLOT_PROBES: u32 = 16;

/// Bytes of a cgroup's name, with the final NUL.
pub const CGROUP_NAME: usize = 256;

/// Comparisons in one filter.
pub const FILTER_TESTS: usize = 32;

/// Bytes of a string that a filter sees, with the final NUL: `PATH_MAX`.
pub const FILTERED_TEXT: usize = 4096;

/// Fields of one breakdown.
pub const BY_FIELDS: usize = 4;

/// Bytes of a string that a breakdown keeps, with the final NUL.
pub const KEY_TEXT: u32 = 224;

/// Bytes of a hash map's key in Linux 5.10. Two strings and two other fields fit.
pub const KEY: usize = 512;

/// Entries of a branch stack. Arm's BRBE has the most.
pub const BRANCH_DEPTH: usize = 64;

/// Bytes of a user stack that are copied, if its top is known to be no further.
pub const STACK_COPY: u64 = 1 << 20;

/// Bytes that are copied of a deeper one, or of one whose top is not known.
pub const UNBOUNDED_STACK_COPY: u64 = 64 << 10;

/// Frames of a kernel stack: the default of `kernel.perf_event_max_stack`.
pub const KERNEL_DEPTH: usize = 127;

/// Frame pointers that are followed.
pub const FRAME_LINKS: usize = 128;
