//! What the agent itself costs, as metrics.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::time::SystemTime;

use aya::programs::{ProgramFd, loaded_programs};
use rustix::time::{ClockId, clock_gettime};

use crate::cgroup::memory;
use crate::render::metrics::{Family, labels, seconds};

const DESCRIPTORS: &str = "/proc/self/fdinfo";

pub struct Cost {
    started: SystemTime,
    map_bytes: u64,
    programs: Vec<ProgramFd>,
}

/// The number on a line such as `memlock: 4096`.
fn field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

impl Cost {
    /// Call it once everything is attached. No map or program is made later.
    pub fn new() -> Self {
        let (mut maps, mut ids) = (HashMap::new(), HashSet::new());
        for entry in fs::read_dir(DESCRIPTORS).into_iter().flatten().flatten() {
            let info = fs::read_to_string(entry.path()).unwrap_or_default();
            maps.extend(field(&info, "map_id").zip(field(&info, "memlock")));
            ids.extend(field(&info, "prog_id"));
        }
        // Without CAP_SYS_ADMIN, the list is one error after another.
        let own =
            loaded_programs().take(1 << 16).flatten().filter(|it| ids.contains(&it.id().into()));
        let programs = own.filter_map(|program| program.fd().ok()).collect();
        Self { started: SystemTime::now(), map_bytes: maps.values().sum(), programs }
    }

    /// The kernel times programs only while someone asks it to, as that slows each of them.
    fn program_ns(&self) -> Option<u64> {
        let time = |program: &ProgramFd| {
            let info = fs::read_to_string(format!("{DESCRIPTORS}/{}", program.as_fd().as_raw_fd()));
            field(&info.ok()?, "run_time_ns")
        };
        self.programs.iter().map(time).sum::<Option<u64>>().filter(|sum| *sum > 0)
    }

    pub fn write(&self, out: &mut String) {
        let family = |name, help| Family { name, help };
        family("agent_build_info", "The agent's version.")
            .write_all(out, [(labels(&[("version", env!("CARGO_PKG_VERSION"))]), 1)]);
        family("agent_bpf_map_bytes", "Memory of the agent's BPF maps.")
            .write_one(out, Some(self.map_bytes));
        family(
            "agent_bpf_seconds_total",
            "Run time of the agent's BPF programs, while the kernel timed them.",
        )
        .write_one(out, self.program_ns().map(seconds));

        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        family("process_cpu_seconds_total", "User and system CPU time of the agent's process.")
            .write_one(out, Some(seconds(cpu.tv_sec as u64 * 1_000_000_000 + cpu.tv_nsec as u64)));
        family("process_resident_memory_bytes", "Resident memory of the agent's process.")
            .write_one(out, memory::resident());
        family("process_open_fds", "Open file descriptors.")
            .write_one(out, fs::read_dir(DESCRIPTORS).ok().map(Iterator::count));
        let started = self.started.duration_since(SystemTime::UNIX_EPOCH).ok();
        family("process_start_time_seconds", "When the agent started to count, since 1970.")
            .write_one(out, started.map(|started| started.as_secs()));
    }
}
