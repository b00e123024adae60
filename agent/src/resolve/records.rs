//! What the resolver is told about processes.

use std::ops::Range;
use std::path::PathBuf;

/// A mapped file, as the kernel identifies it. On overlayfs and btrfs `stat` gives other numbers.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct FileId {
    pub device: (u32, u32),
    /// 0 for memory that has no file.
    pub inode: u64,
    /// Tells apart the files that had one inode number. `/proc/PID/maps` does not show it.
    pub generation: Option<u64>,
}

/// A mapping of code.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Region {
    pub addresses: Range<u64>,
    pub offset: u64,
    pub file: FileId,
    /// In the process's own view of the file system.
    pub path: PathBuf,
}

#[derive(Clone, Debug)]
pub enum Change {
    Map(Region),
    Exec,
    Fork {
        parent: u32,
    },
    /// The main thread has gone. Others may go on.
    Exit,
    /// Records about any process may be missing, from the record's time until this one.
    Gap {
        until: u64,
    },
}

#[derive(Clone, Debug)]
pub struct Record {
    pub time: u64,
    pub pid: u32,
    pub change: Change,
}

pub trait RecordSource {
    /// Every record up to this moment that has not yet been taken, in any order.
    fn take(&self) -> Vec<Record>;
}
