//! The cgroup that a traced command runs in.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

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
        let make = || -> std::io::Result<_> {
            // Keeps another agent from taking the new cgroup for a leftover before it is locked.
            // Any user can hold this lock, so it is not waited for.
            let turn = File::open(parent)?;
            if turn.try_lock().is_ok() {
                remove_leftovers(parent);
            }
            let directory = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?.keep();
            let lock = File::open(&directory)?;
            let _ = lock.try_lock();
            Ok((directory, lock))
        };
        let (directory, _lock) = make().with_context(|| {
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
        if File::open(entry.path()).is_ok_and(|directory| directory.try_lock().is_ok()) {
            let _ = fs::remove_dir(entry.path());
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
