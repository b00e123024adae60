//! The calls that are made on a file, in whichever process makes them.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};

use crate::sys::memory;

/// It fits into one message of a socket.
pub const LONGEST_READ: usize = 128 << 10;

/// proc and sysfs.
const SYNTHETIC: [u32; 2] = [0x9fa0, 0x6265_6572];
/// tmpfs, ramfs, btrfs and ZFS. They have no device number, and no server either.
const LOCAL: [u32; 4] = [0x0102_1994, 0x8584_58f6, 0x9123_683e, 0x2fc1_2fc1];

/// What `stat` tells. Times are nanoseconds since 1970.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Status {
    pub modified: i128,
    pub changed: i128,
    pub device: u64,
    pub inode: u64,
    pub length: u64,
    /// The bytes that it takes up.
    pub stored: u64,
    pub links: u64,
    pub mode: u32,
    pub owner: u32,
}

impl Status {
    pub fn of(file: impl AsFd) -> Option<Self> {
        let found =
            fs::statx(file, "", fs::AtFlags::EMPTY_PATH, fs::StatxFlags::BASIC_STATS).ok()?;
        let time = |time: fs::StatxTimestamp| {
            i128::from(time.tv_sec) * 1_000_000_000 + i128::from(time.tv_nsec)
        };
        Some(Self {
            modified: time(found.stx_mtime),
            changed: time(found.stx_ctime),
            device: fs::makedev(found.stx_dev_major, found.stx_dev_minor),
            inode: found.stx_ino,
            length: found.stx_size,
            stored: found.stx_blocks.saturating_mul(512),
            links: found.stx_nlink.into(),
            mode: found.stx_mode.into(),
            owner: found.stx_uid,
        })
    }

    /// Whether the file can hold that many bytes. A hole costs its maker nothing, and its reader
    /// memory and time. The factor allows for compression, and some file systems do not tell.
    pub fn can_hold(&self, size: u64) -> bool {
        size <= 1 << 20 || self.stored == 0 || size <= self.stored.saturating_mul(32)
    }
}

/// Each is about an `O_PATH` descriptor.
#[derive(Clone, Copy)]
pub enum Request<'a> {
    /// Neither `..` nor a symbolic link leads out of the directory.
    Follow(&'a Path),
    /// Fails unless the file is safe to open. The number is 1 if its file system is known to be local.
    Inspect,
    /// The status is from after the read.
    Read { offset: u64, length: usize },
    /// Has the kernel write a mapping record for the file. The number is the address in it.
    Map,
}

#[derive(Default)]
pub struct Answer {
    pub place: Option<OwnedFd>,
    pub status: Status,
    pub number: u64,
    /// The process that made the call.
    pub pid: u32,
    pub bytes: Vec<u8>,
}

pub fn open_for_reading(place: BorrowedFd) -> Option<File> {
    // Without NONBLOCK, the holder of a lease could make this wait.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let path = format!("/proc/self/fd/{}", place.as_raw_fd());
    Some(fs::open(path, flags, Mode::empty()).ok()?.into())
}

/// Returns less than the buffer's length only at the end of the file.
pub fn read_fully(file: &File, offset: u64, buffer: &mut [u8]) -> Option<usize> {
    let mut done = 0;
    while done < buffer.len() {
        match file.read_at(&mut buffer[done..], offset.checked_add(done as u64)?) {
            Ok(0) => break,
            Ok(length) => done += length,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(_) => return None,
        }
    }
    Some(done)
}

fn follow(directory: BorrowedFd, path: &Path) -> Option<OwnedFd> {
    let (flags, inside) =
        (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
    // A rename anywhere on the host makes the kernel unsure of a `..`.
    std::iter::repeat_with(|| fs::openat2(directory, path, flags, Mode::empty(), inside))
        .take(8)
        .find(|opened| !matches!(opened, Err(rustix::io::Errno::AGAIN)))?
        .ok()
}

impl Request<'_> {
    pub fn perform(self, place: BorrowedFd) -> Option<Answer> {
        let mut answer = Answer { pid: std::process::id(), ..Answer::default() };
        match self {
            Self::Follow(path) => answer.place = Some(follow(place, path)?),
            // Opening a FIFO, a device or one of the kernel's own files can block, or have effects.
            // Most of the last are empty, such as those of tracefs and cgroups.
            Self::Inspect => {
                let (status, kind) = (Status::of(place)?, fs::fstatfs(place).ok()?.f_type as u32);
                let is_regular = FileType::from_raw_mode(status.mode).is_file();
                (is_regular && status.length > 0 && !SYNTHETIC.contains(&kind)).then_some(())?;
                answer.number = LOCAL.contains(&kind).into();
            }
            Self::Read { offset, length } => {
                if length > 0 {
                    answer.bytes = vec![0; length.min(LONGEST_READ)];
                    let length = read_fully(&open_for_reading(place)?, offset, &mut answer.bytes)?;
                    answer.bytes.truncate(length);
                }
                answer.status = Status::of(place)?;
            }
            Self::Map => {
                answer.number = memory::provoke_mapping_record(open_for_reading(place)?).ok()?;
            }
        }
        Some(answer)
    }
}
