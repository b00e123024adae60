//! The kernel's descriptions of its tracepoints.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::format::Format;

pub struct Tracefs {
    directory: OwnedFd,
    /// Where the host has it mounted, if it does.
    pub mount_point: Option<&'static str>,
}

/// A mount that is attached nowhere, and so ends with its descriptor.
fn mount_privately() -> Result<OwnedFd, Errno> {
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)
}

impl Tracefs {
    pub fn open() -> Result<Self> {
        let usual = "/sys/kernel/tracing";
        if fs::File::open(format!("{usual}/available_events")).is_ok() {
            let directory = open(usual, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            return Ok(Self { directory, mount_point: Some(usual) });
        }
        match mount_privately() {
            Ok(directory) => Ok(Self { directory, mount_point: None }),
            Err(Errno::PERM | Errno::ACCESS) => Err(anyhow!("only root can read tracefs")),
            Err(error) => Err(anyhow!("cannot mount tracefs: {error}")),
        }
    }

    fn path(&self, file: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{file}", self.directory.as_raw_fd()).into()
    }

    fn file_of(&self, name: &str, file: &str) -> PathBuf {
        self.path(&format!("events/{}/{file}", name.replacen(':', "/", 1)))
    }

    /// Each tracepoint as `SYSTEM:NAME`, in order.
    pub fn names(&self) -> Result<Vec<String>> {
        let available =
            fs::read_to_string(self.path("available_events")).context("cannot read tracefs")?;
        // perf lists these too, and the kernel's own list omits them.
        let of_ftrace = ["ftrace:function", "ftrace:print"]
            .into_iter()
            .filter(|name| self.file_of(name, "id").exists());
        let mut names: Vec<_> = available.lines().chain(of_ftrace).map(String::from).collect();
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    pub fn format(&self, name: &str) -> Result<Format> {
        let text = fs::read(self.file_of(name, "format"))
            .with_context(|| format!("cannot read the format of {name}"))?;
        Format::parse(name, &String::from_utf8_lossy(&text))
    }
}
