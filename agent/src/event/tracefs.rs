//! The kernel's descriptions of its tracepoints.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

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
        if std::fs::read_dir(format!("{usual}/events")).is_ok() {
            let directory = open(usual, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            return Ok(Self { directory, mount_point: Some(usual) });
        }
        match mount_privately() {
            Ok(directory) => Ok(Self { directory, mount_point: None }),
            Err(Errno::PERM | Errno::ACCESS) => Err(anyhow!("only root can read tracefs")),
            Err(error) => Err(anyhow!("cannot mount tracefs: {error}")),
        }
    }

    fn events(&self) -> PathBuf {
        format!("/proc/self/fd/{}/events", self.directory.as_raw_fd()).into()
    }

    /// The id of `SYSTEM:NAME`.
    pub fn id(&self, name: &str) -> Option<u64> {
        std::fs::read_to_string(self.events().join(name.replacen(':', "/", 1)).join("id"))
            .ok()?
            .trim()
            .parse()
            .ok()
    }
}
