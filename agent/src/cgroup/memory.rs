//! How much memory the agent has, and how much more it may take.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::{Current, Meminfo};

use super::hierarchy;

pub fn resident() -> Option<u64> {
    let pages = procfs::process::Process::myself().ok()?.statm().ok()?.resident;
    Some(pages * procfs::page_size())
}

/// The agent's cgroup and its ancestors, in each hierarchy that may limit memory.
pub struct Limits(Vec<PathBuf>);

fn room_in(directory: &Path) -> Option<u64> {
    let read = |name| fs::read_to_string(directory.join(name)).ok();
    let number = |name| read(name)?.trim().parse::<u64>().ok();
    let (limit, used, prefix) = match number("memory.max") {
        Some(limit) => (limit, number("memory.current")?, ""),
        None => (number("memory.limit_in_bytes")?, number("memory.usage_in_bytes")?, "total_"),
    };
    // The kernel drops cached files before it kills anything.
    let cached = |line: &str| {
        let (name, bytes) = line.strip_prefix(prefix)?.split_once(' ')?;
        matches!(name, "active_file" | "inactive_file").then(|| bytes.parse::<u64>().ok())?
    };
    let cached: u64 = read("memory.stat")?.lines().filter_map(cached).sum();
    Some(limit.saturating_sub(used.saturating_sub(cached)))
}

impl Limits {
    pub fn find() -> Self {
        let mut directories = Vec::new();
        for mount in hierarchy::mounted().unwrap_or_default() {
            let own = mount.own_directory();
            let ancestors = own.ancestors().take_while(|it| it.starts_with(&mount.mount_point));
            directories.extend(ancestors.filter(|it| room_in(it).is_some()).map(PathBuf::from));
        }
        Self(directories)
    }

    /// The bytes that are left under the tightest limit, or on the host.
    pub fn room(&self) -> u64 {
        let host = Meminfo::current().ok().and_then(|host| host.mem_available);
        self.0.iter().filter_map(|it| room_in(it)).chain(host).min().unwrap_or(u64::MAX)
    }
}
