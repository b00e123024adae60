//! What the machine that runs the tests offers.
//!
//! A rig declares its features in `AGENT_TEST_OFFERS`. A test that needs a missing feature is
//! ignored, unless the rig declared it: then the test fails.

use std::fs;
use std::path::Path;

use crate::cgroup;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Feature {
    Root,
    /// A machine of the tests' own, whose sysctls, CPUs and mounts they may change.
    Guest,
    /// Not emulated, so it can take large workloads.
    Native,
    /// The compilers, runtimes and peers that `cargo xtask test` installs, and the debug symbols of
    /// the C library.
    Tools,
    /// An x86-64 kernel, which runs 32-bit programs too.
    X86,
    TwoCpus,
    ManyCpus,
    NoPmu,
    /// Any hardware counters.
    Pmu,
    /// QEMU's, which counts exactly: seven counters, and four cycles to an instruction.
    ExactPmu,
    /// Tests use cgroup v2.
    V2,
    /// Tests use the `perf_event` hierarchy of cgroup v1.
    V1,
    /// Some cgroup v1 hierarchy has no `perf_event` controller.
    OtherV1,
    /// Cgroup v2 with no controller enabled.
    FreshV2,
    Kcore,
    /// The memory controller of cgroup v1, or that of v2 for the root's children.
    MemoryLimits,
    /// The folder that [`recordings`] names.
    Recordings,
    BranchRecords,
    /// Those that `--probe-branches` can use.
    Breakpoints,
    /// A release archive, unpacked where `AGENT_TEST_RELEASE` says.
    Release,
    /// What `cargo install --git` has put where `AGENT_TEST_INSTALLED` says.
    Installed,
}

fn has_word(file: &str, word: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.split_whitespace().any(|own| own == word))
}

fn doctor_finds(name: &str) -> bool {
    crate::agent::json("doctor")
        .list("checks")
        .iter()
        .any(|check| check["name"] == name && check["status"] == "present")
}

/// The folder of perf.data files from real branch hardware. docs/testing.md lists them.
pub fn recordings() -> String {
    std::env::var("AGENT_TEST_RECORDINGS")
        .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/recordings").into())
}

pub fn cpus() -> usize {
    rustix::thread::sched_getaffinity(None).unwrap().count() as usize
}

impl Feature {
    pub fn is_declared(self) -> bool {
        std::env::var("AGENT_TEST_OFFERS")
            .is_ok_and(|all| all.split(',').any(|name| name == format!("{self:?}")))
    }

    pub fn is_present(self) -> bool {
        match self {
            Self::Root => rustix::process::geteuid().is_root() && cgroup::mount().is_some(),
            Self::Guest => has_word("/proc/cmdline", "agent_test_guest"),
            Self::Native => !Self::Guest.is_present(),
            Self::Tools if !Path::new("/usr/lib/debug/.build-id").exists() => false,
            Self::Tools => [
                "gcc",
                "g++",
                "objcopy",
                "rustc",
                "perf",
                "redis-server",
                "redis-benchmark",
                "create_gcov",
                "perf2bolt-22",
                "llvm-profgen-22",
                "go",
                "chromium",
                "chromedriver",
                "tmux",
                "prometheus",
                "promtool",
                "node",
                "java",
                "python3",
                "python3.12",
                "xz",
                "dwz",
            ]
            .iter()
            .all(|tool| {
                std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
                    .any(|path| path.join(tool).exists())
            }),
            Self::X86 => cfg!(target_arch = "x86_64"),
            Self::TwoCpus => cpus() >= 2,
            Self::ManyCpus => cpus() > 64,
            Self::NoPmu => !Self::Pmu.is_present(),
            Self::Pmu => {
                let mut pmus =
                    fs::read_dir("/sys/bus/event_source/devices").into_iter().flatten().flatten();
                pmus.any(|pmu| pmu.file_name() == "cpu" || pmu.path().join("cpus").exists())
            }
            Self::ExactPmu => Self::Guest.is_present() && Self::Pmu.is_present(),
            Self::V2 => {
                cgroup::mount().is_some_and(|mount| mount.join("cgroup.controllers").exists())
            }
            Self::V1 => cgroup::mount().is_some() && !Self::V2.is_present(),
            Self::OtherV1 => Path::new("/sys/fs/cgroup/freezer/tasks").exists(),
            Self::FreshV2 => fs::read("/sys/fs/cgroup/cgroup.subtree_control")
                .is_ok_and(|all| all.trim_ascii().is_empty()),
            Self::Recordings => Path::new(&recordings()).join("westmere.perf.data").exists(),
            Self::BranchRecords => Self::Pmu.is_present() && doctor_finds("branch-records"),
            Self::Breakpoints => doctor_finds("breakpoints"),
            Self::Release => std::env::var_os("AGENT_TEST_RELEASE").is_some(),
            Self::Installed => std::env::var_os("AGENT_TEST_INSTALLED").is_some(),
            Self::MemoryLimits => {
                Path::new("/sys/fs/cgroup/memory/tasks").exists()
                    || has_word("/sys/fs/cgroup/cgroup.subtree_control", "memory")
            }
            Self::Kcore => Path::new("/proc/kcore").exists(),
        }
    }
}
