//! The memory that the agent's own cgroup leaves it. Past that, the kernel would kill it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use procfs::{Current, Meminfo};

use super::hierarchy;

pub const WHY_SHORT: &str = "the agent was short of memory";
/// This part of the limit is kept for counting, and for writing the result.
const RESERVE: u64 = 3;

/// The names of the limit and of the usage, and the prefix of a subtree's figures in `memory.stat`.
struct Names(&'static str, &'static str, &'static str);

const V1: Names = Names("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
const V2: Names = Names("memory.max", "memory.current", "");

struct Limit {
    bytes: u64,
    directory: PathBuf,
    names: &'static Names,
}

/// Memory belongs to the whole process, and so do these.
static LIMIT: LazyLock<Option<Limit>> = LazyLock::new(lowest_limit);
static WAS_SHORT: AtomicBool = AtomicBool::new(false);

fn number(directory: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(directory.join(name)).ok()?.trim().parse().ok()
}

fn lowest_limit() -> Option<Limit> {
    let mut limits = Vec::new();
    for hierarchy in hierarchy::mounted().ok()? {
        let (own, names) = (hierarchy.own_directory(), if hierarchy.is_v1() { &V1 } else { &V2 });
        let cgroups =
            own.ancestors().take_while(|cgroup| cgroup.starts_with(&hierarchy.mount_point));
        limits.extend(cgroups.filter_map(|directory| {
            // Cgroup v1 has a huge number for no limit.
            let bytes = number(directory, names.0).filter(|bytes| *bytes < 1 << 60)?;
            Some(Limit { bytes, directory: directory.into(), names })
        }));
    }
    limits.into_iter().min_by_key(|limit| limit.bytes)
}

impl Limit {
    fn used(&self) -> u64 {
        number(&self.directory, self.names.1).unwrap_or(0)
    }

    /// The page cache counts as used, but the kernel takes it back before it kills.
    fn cache(&self) -> u64 {
        let figures = fs::read_to_string(self.directory.join("memory.stat")).unwrap_or_default();
        let files = figures.lines().filter_map(|line| {
            let (name, bytes) = line.strip_prefix(self.names.2)?.split_once(' ')?;
            bytes.parse::<u64>().ok().filter(|_| matches!(name, "active_file" | "inactive_file"))
        });
        files.sum()
    }
}

/// The limit in bytes, if there is one.
pub fn limit() -> Option<u64> {
    LIMIT.as_ref().map(|limit| limit.bytes)
}

pub fn resident() -> Option<u64> {
    let pages = procfs::process::Process::myself().ok()?.statm().ok()?.resident;
    Some(pages * procfs::page_size())
}

/// The bytes that are left under the limit, or on the host.
pub fn room() -> u64 {
    let own =
        LIMIT.as_ref().map(|limit| (limit.bytes + limit.cache()).saturating_sub(limit.used()));
    let host = Meminfo::current().ok().and_then(|host| host.mem_available);
    own.into_iter().chain(host).min().unwrap_or(u64::MAX)
}

/// Whether so many more bytes can be spent on detail. A refusal is remembered for [`take_note`].
pub fn allows(bytes: u64) -> bool {
    let Some(limit) = &*LIMIT else { return true };
    let wanted = limit.used().saturating_add(bytes);
    let excess = wanted.saturating_sub(limit.bytes - limit.bytes / RESERVE);
    let is_allowed = excess == 0 || excess <= limit.cache();
    WAS_SHORT.fetch_or(!is_allowed, Relaxed);
    is_allowed
}

/// What a report should say if anything has been refused since the last call.
pub fn take_note() -> Option<String> {
    let mebibytes = limit().filter(|_| WAS_SHORT.swap(false, Relaxed))? >> 20;
    Some(format!(
        "{WHY_SHORT} under its limit of {mebibytes} MiB, and left out some lines, names or stacks; the counts are whole"
    ))
}
