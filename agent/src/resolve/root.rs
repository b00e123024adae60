//! Opens files on behalf of a process, without trusting what is at their paths.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};

const SYSFS_MAGIC: u64 = 0x6265_6572;

/// The root directory of a process.
pub struct Root {
    directory: OwnedFd,
    /// The mount and the inode.
    pub id: (u64, u64),
}

impl Root {
    pub fn new(directory: &Path) -> Option<Self> {
        let directory = fs::open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let found =
            fs::statx(&directory, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID | StatxFlags::INO)
                .ok()?;
        Some(Self { directory, id: (found.stx_mnt_id, found.stx_ino) })
    }

    /// Neither `..` nor a symbolic link leads out of the root.
    pub fn open(&self, path: &Path) -> Option<File> {
        let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let open = || {
            fs::openat2(
                &self.directory,
                path,
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
                inside,
            )
        };
        // A rename anywhere on the host makes the kernel unsure of a `..`.
        let attempts = std::iter::repeat_with(open).take(8);
        read_regular(
            attempts
                .into_iter()
                .find(|opened| !matches!(opened, Err(rustix::io::Errno::AGAIN)))?
                .ok()?,
        )
    }
}

/// Opens the file behind a link in `/proc/PID`.
pub fn open_link(link: &Path) -> Option<File> {
    read_regular(fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?)
}

/// Opening a FIFO, a device or one of the kernel's own files can block, or have effects.
fn read_regular(place: OwnedFd) -> Option<File> {
    let regular = FileType::from_raw_mode(fs::fstat(&place).ok()?.st_mode).is_file();
    let synthetic = [fs::PROC_SUPER_MAGIC as u64, SYSFS_MAGIC]
        .contains(&(fs::fstatfs(&place).ok()?.f_type as u64));
    if !regular || synthetic {
        return None;
    }
    // Without NONBLOCK, the holder of a lease could make this wait.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Some(
        fs::open(format!("/proc/self/fd/{}", place.as_raw_fd()), flags, Mode::empty()).ok()?.into(),
    )
}
