//! Opens files on behalf of a process, without trusting what is at their paths.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use rustix::fs::{self, Mode, OFlags};

use super::handle::{self, Handle};
use super::reader::{Account, Reader, Request};

/// The root directory of a process.
pub struct Root {
    directory: OwnedFd,
    /// The mount and the inode.
    pub id: (u64, u64),
    reader: Rc<Reader>,
}

fn place(path: &Path) -> Option<OwnedFd> {
    fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()
}

impl Root {
    /// For a directory of the user's own choice, which is waited for as long as it takes.
    pub fn new(directory: &Path) -> Option<Self> {
        Self::with_reader(directory, Rc::default())
    }

    pub fn with_reader(directory: &Path, reader: Rc<Reader>) -> Option<Self> {
        let directory = place(directory)?;
        let found = handle::locate(&directory)?;
        Some(Self { directory, id: (found.stx_mnt_id, found.stx_ino), reader })
    }

    /// The agent's own root.
    pub fn host(&self) -> Option<Self> {
        Self::with_reader(Path::new("/"), self.reader.clone())
    }

    /// Neither `..` nor a symbolic link leads out of the root.
    pub fn open(&self, path: &Path) -> Option<Handle> {
        let account = Account { root: self.id, mount: None };
        let found =
            self.reader.ask(account, self.directory.as_fd(), Request::Follow(path)).ok()??;
        Handle::open(found.place?, self.id, &self.reader)
    }

    /// Opens the file behind a link in `/proc/PID`, for a process that has this root.
    pub fn open_link(&self, link: &Path) -> Option<Handle> {
        Handle::open(place(link)?, self.id, &self.reader)
    }
}

/// Opens a file of the user's own choice, wherever its links lead.
pub fn open_link(link: &Path) -> Option<Handle> {
    Handle::open(place(link)?, (0, 0), &Rc::default())
}
