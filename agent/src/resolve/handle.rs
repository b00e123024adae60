//! A regular file that is open for reading, on a file system that may never answer.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, Statx, StatxFlags};

use super::reader::{self, Account, Answer, LONGEST_READ, PAGE, Reader, Request, Status};
use crate::sys::memory;

pub enum Handle {
    /// On a disk or in memory.
    Near(File),
    /// On FUSE, on a network, or on an overlay, whose layers may be either.
    Far(Far),
}

pub struct Far {
    place: OwnedFd,
    /// Among the pages that the reader keeps.
    number: u64,
    account: Account,
    reader: Rc<Reader>,
    /// The reader's epoch when it last refused.
    refused: Cell<Option<u32>>,
}

/// The mount, device and inode of a descriptor. Its file system's server is not asked.
pub fn locate(place: &OwnedFd) -> Option<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    fs::statx(place, "", flags, StatxFlags::MNT_ID | StatxFlags::INO).ok()
}

impl Far {
    fn ask(&self, request: Request) -> Option<Answer> {
        let answer = self.reader.ask(self.account, self.place.as_fd(), request);
        answer.inspect_err(|_| self.refused.set(Some(self.reader.epoch()))).ok()?
    }
}

impl From<File> for Handle {
    fn from(file: File) -> Self {
        Self::Near(file)
    }
}

impl Handle {
    /// `place` is an `O_PATH` descriptor, and `root` the id of the root that it was found through.
    pub fn open(place: OwnedFd, root: (u64, u64), reader: &Rc<Reader>) -> Option<Self> {
        let found = locate(&place)?;
        let account = Account { root, mount: Some(found.stx_mnt_id) };
        let number = reader.pages.number_file();
        let far = Far { place, number, account, reader: reader.clone(), refused: None.into() };
        let is_near = match found.stx_dev_major {
            0 if reader.has_process() => far.ask(Request::Inspect)?.number == 1,
            _ => Request::Inspect.perform(far.place.as_fd()).map(|_| true)?,
        };
        Some(match is_near {
            true => Self::Near(reader::open_for_reading(far.place.as_fd())?),
            false => Self::Far(far),
        })
    }

    pub fn in_memory(mut bytes: impl Read) -> Option<Self> {
        let mut file = File::from(fs::memfd_create("agent", fs::MemfdFlags::CLOEXEC).ok()?);
        std::io::copy(&mut bytes, &mut file).ok()?;
        Some(Self::Near(file))
    }

    pub fn status(&self) -> Option<Status> {
        Some(self.read(0, &mut [])?.1)
    }

    /// Fills `buffer` as far as the file goes. Returns that length, and the status afterwards.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Option<(usize, Status)> {
        let far = match self {
            Self::Near(file) => {
                return Some((reader::read_fully(file, offset, buffer)?, Status::of(file)?));
            }
            Self::Far(far) => far,
        };
        let mut done = 0;
        loop {
            let (offset, length) = (offset.checked_add(done as u64)?, buffer.len() - done);
            let Answer { bytes, status, .. } = far.ask(Request::Read { offset, length })?;
            buffer[done..][..bytes.len()].copy_from_slice(&bytes);
            done += bytes.len();
            if done == buffer.len() || bytes.len() < LONGEST_READ {
                return Some((done, status));
            }
        }
    }

    /// As [`Self::read`], but the bytes and their status may be from earlier in this interval.
    pub fn read_recent(&self, offset: u64, buffer: &mut [u8]) -> Option<(usize, Status)> {
        let within = offset as usize % PAGE;
        let (Self::Far(far), true) = (self, within + buffer.len() <= PAGE) else {
            return self.read(offset, buffer);
        };
        let offset = offset - within as u64;
        let read = || far.ask(Request::Read { offset, length: PAGE });
        let page = far.reader.pages.get((far.number, offset), read)?;
        let length = page.bytes.get(within..)?.read(buffer).ok()?;
        Some((length, page.status))
    }

    /// Has the kernel write a mapping record for the file. Returns the pid and the address in it.
    pub fn provoke_mapping_record(&self) -> Option<(u32, u64)> {
        match self {
            Self::Near(file) => {
                Some((std::process::id(), memory::provoke_mapping_record(file).ok()?))
            }
            Self::Far(far) => far.ask(Request::Map).map(|answer| (answer.pid, answer.number)),
        }
    }

    /// The reader's epoch when a call last went unanswered.
    pub fn refused(&self) -> Option<u32> {
        if let Self::Far(far) = self { far.refused.get() } else { None }
    }
}
