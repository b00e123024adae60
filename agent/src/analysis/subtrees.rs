//! The parts of a snapshot that belong to each cgroup and its descendants.
