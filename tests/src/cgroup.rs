//! Cgroups that a test makes, and removes with all that is in them.

use std::fmt;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

/// The hierarchy that the tests use.
pub fn mount() -> Option<&'static Path> {
    let usual =
        ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/perf_event"].map(Path::new);
    usual.into_iter().find(|mount| mount.join("cgroup.procs").exists())
}

/// It shows as its directory.
pub struct Cgroup {
    pub directory: PathBuf,
    /// In the hierarchy.
    pub path: String,
}

impl Default for Cgroup {
    fn default() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Self::make(format!(
            "/agent-test-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        ))
    }
}

impl Cgroup {
    pub fn make(path: String) -> Self {
        let directory = mount().unwrap().join(&path[1..]);
        fs::create_dir(&directory).unwrap();
        Self { directory, path }
    }

    pub fn child(&self, name: &str) -> Self {
        Self::make(format!("{}/{name}", self.path))
    }

    pub fn add(&self, pid: u32) {
        fs::write(self.directory.join("cgroup.procs"), pid.to_string()).unwrap();
    }

    /// Makes `command` start inside the cgroup.
    pub fn adopt<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let procs =
            fs::File::options().write(true).open(self.directory.join("cgroup.procs")).unwrap();
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(move || Ok(rustix::io::write(&procs, b"0").map(drop)?)) }
    }

    /// The kernel's own account of its CPU time, on cgroup v2.
    pub fn usage_ns(&self) -> u64 {
        let stat = fs::read_to_string(self.directory.join("cpu.stat")).unwrap();
        1000 * stat
            .lines()
            .find_map(|line| line.strip_prefix("usage_usec "))
            .unwrap()
            .parse::<u64>()
            .unwrap()
    }
}

impl fmt::Display for Cgroup {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.directory.display().fmt(formatter)
    }
}

fn remove(directory: &Path) {
    for _ in 0..2000 {
        if fs::remove_dir(directory).is_ok() || !directory.exists() {
            return;
        }
        let children = fs::read_dir(directory).into_iter().flatten().flatten();
        children.filter(|child| child.path().is_dir()).for_each(|child| remove(&child.path()));
        let members = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
        for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
            let _ = kill_process(pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    eprintln!("cannot remove {}", directory.display());
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove(&self.directory);
    }
}
