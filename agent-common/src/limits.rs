//! Bounds that the BPF verifier needs. User space refuses a request that passes one.

/// Perf counters read at a context switch, in each scope, with the clocks that time their groups.
pub const COLUMNS: usize = 64;

/// Events sampled at once. Each has an entry point of its own, as Linux 5.10 has no BPF cookies.
pub const SAMPLED_EVENTS: usize = 8;

/// Levels of the hierarchy in which a selected cgroup can be. Its descendants can be at any depth.
pub const SELECTION_DEPTH: usize = 32;

/// The kernel's `MAX_PID_NS_LEVEL`.
pub const PID_NAMESPACE_DEPTH: usize = 32;

/// Slots tried for a cgroup before its slice is counted as lost.
pub const SLOT_PROBES: u32 = 16;

/// Bytes of a cgroup's name, with the final NUL.
pub const CGROUP_NAME: usize = 256;
