//! What the resolver is told about processes.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::{Buf, TryGetError};

use crate::sys::perf::abi;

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

/// Code that the kernel has made or, if it has no name, removed: a BPF program or a trampoline.
pub struct KernelCode {
    pub addresses: Range<u64>,
    pub name: Option<String>,
}

impl KernelCode {
    /// Reads a `PERF_RECORD_KSYMBOL`.
    pub fn parse(mut body: &[u8]) -> Result<Self, TryGetError> {
        const UNREGISTER: u16 = 1;
        let (start, length) = (body.try_get_u64_le()?, body.try_get_u32_le()?);
        let (_kind, flags) = (body.try_get_u16_le()?, body.try_get_u16_le()?);
        let name = (flags & UNREGISTER == 0)
            .then(|| crate::names::from_bytes(crate::names::until_nul(body)));
        Ok(Self { addresses: start..start.saturating_add(length.max(1).into()), name })
    }
}

pub trait RecordSource {
    /// Every record up to this moment that has not yet been taken, in any order.
    fn take(&self) -> Vec<Record>;
    /// Those that came with the records that have been taken, in the order of time.
    fn take_kernel_code(&self) -> Vec<KernelCode>;
}

/// Reads a perf record, from a ring or a file. `None` if it changes no process's code.
pub fn parse(kind: u32, misc: u16, mut body: &[u8]) -> Result<Option<(u32, Change)>, TryGetError> {
    use abi::{
        PERF_RECORD_COMM, PERF_RECORD_EXIT, PERF_RECORD_FORK, PERF_RECORD_MMAP, PERF_RECORD_MMAP2,
    };
    if ![PERF_RECORD_MMAP, PERF_RECORD_MMAP2, PERF_RECORD_COMM, PERF_RECORD_FORK, PERF_RECORD_EXIT]
        .contains(&kind)
    {
        return Ok(None);
    }
    let (pid, second) = (body.try_get_u32_le()?, body.try_get_u32_le()?);
    // The one bit marks a mapping of data, a name that `exec` set, and a fork that perf made up.
    let is_marked = u32::from(misc) & abi::PERF_RECORD_MISC_COMM_EXEC != 0;
    let change = match kind {
        PERF_RECORD_MMAP | PERF_RECORD_MMAP2 if !is_marked => {
            let (start, length, offset) =
                (body.try_get_u64_le()?, body.try_get_u64_le()?, body.try_get_u64_le()?);
            let mut file = FileId::default();
            if kind == PERF_RECORD_MMAP2 {
                let device = (body.try_get_u32_le()?, body.try_get_u32_le()?);
                file = FileId {
                    device,
                    inode: body.try_get_u64_le()?,
                    generation: Some(body.try_get_u64_le()?),
                };
                let _protection_and_flags = body.try_get_u64_le()?;
            }
            let path = OsStr::from_bytes(crate::names::until_nul(body)).into();
            Change::Map(Region {
                addresses: start..start.saturating_add(length),
                offset,
                file,
                path,
            })
        }
        PERF_RECORD_COMM if is_marked => Change::Exec,
        // A new thread has its parent's process id.
        PERF_RECORD_FORK if pid != second && !is_marked => Change::Fork { parent: second },
        PERF_RECORD_EXIT if pid == body.try_get_u32_le()? => Change::Exit,
        _ => return Ok(None),
    };
    Ok(Some((pid, change)))
}
