//! The cgroup that a traced command runs in.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use walkdir::WalkDir;

use super::hierarchy::Hierarchy;

const PREFIX: &str = "agent-trace-";

pub struct Temporary {
    pub directory: PathBuf,
    /// Where processes that outlive the command go, if the parent cannot hold processes.
    refuge: PathBuf,
    /// A lock on the directory shows that its agent lives.
    _lock: File,
}

impl Temporary {
    /// Without a `parent` it goes under the agent's own cgroup, whose limits then still hold.
    pub fn new(hierarchy: &Hierarchy, parent: Option<&Path>) -> Result<Self> {
        let refuge = hierarchy.own_directory();
        let parent = parent.unwrap_or(&refuge);
        remove_leftovers(parent);
        let make = || -> std::io::Result<_> {
            let directory = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?.keep();
            let lock = File::open(&directory)?;
            lock.try_lock()?;
            fs::metadata(&directory).map(|_| (directory, lock))
        };
        // Until it is locked, another agent can take it for a leftover.
        let made = (0..5).fold(make(), |made, _| made.or_else(|_| make()));
        let (directory, _lock) = made.with_context(|| {
            format!("cannot make a cgroup for the command in {}", parent.display())
        })?;
        Ok(Self { directory, refuge, _lock })
    }

    pub fn open_procs(&self) -> Result<File> {
        let path = self.directory.join("cgroup.procs");
        File::options()
            .write(true)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))
    }

    fn dissolve(&self, directory: &Path) -> std::io::Result<()> {
        for child in fs::read_dir(directory)?.flatten().filter(|entry| entry.path().is_dir()) {
            self.dissolve(&child.path())?;
        }
        for pid in
            fs::read_to_string(directory.join("cgroup.procs"))?.lines().filter(|pid| *pid != "0")
        {
            let mut homes = self.directory.parent().into_iter().chain([self.refuge.as_path()]);
            homes.find(|home| fs::write(home.join("cgroup.procs"), pid).is_ok());
        }
        fs::remove_dir(directory)
    }
}

/// Removes the empty cgroups of agents that were killed.
fn remove_leftovers(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        // The lock is held until the cgroup has gone.
        let lock = File::open(entry.path()).ok().filter(|lock| lock.try_lock().is_ok());
        let procs = |cgroup: &Path| fs::read(cgroup.join("cgroup.procs")).unwrap_or_default();
        let all = lock.iter().flat_map(|_| WalkDir::new(entry.path()).contents_first(true));
        let cgroups: Vec<_> = all.flatten().filter(|found| found.file_type().is_dir()).collect();
        // A command that has outlived its agent may still need its own empty cgroups.
        if cgroups.iter().all(|cgroup| procs(cgroup.path()).is_empty()) {
            cgroups.iter().for_each(|cgroup| _ = fs::remove_dir(cgroup.path()));
        }
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        // A process that is forking or exiting keeps the cgroup busy for a moment.
        for _ in 0..200 {
            if self.dissolve(&self.directory).is_ok() || !self.directory.exists() {
                return;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        log::warn!("cannot remove the cgroup {}", self.directory.display());
    }
}
