//! The state directory: a snapshot file for each interval, and the daemon's socket.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::snapshot::{Snapshot, file};
use crate::sys::clock;

const SUFFIX: &str = ".snapshot";
/// The start of the name of a file that is being written.
const PARTIAL: &str = ".partial-snapshot-";
/// A file takes whole blocks of the disk.
const BLOCK: u64 = 4096;

/// A file of the history. Its name is `START-END.snapshot`, in nanoseconds since 1970.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub struct Entry {
    pub start: i64,
    pub end: i64,
    bytes: u64,
}

impl Entry {
    pub fn of(snapshot: &Snapshot, bytes: u64) -> Self {
        let last = snapshot.covered().last();
        let (start, bytes) = (snapshot.start_unix_ns, bytes.next_multiple_of(BLOCK));
        Self { start, end: last.map_or(start, |window| window.end), bytes }
    }

    fn read(entry: &fs::DirEntry) -> Option<Self> {
        let name = entry.file_name();
        let (start, end) = name.to_str()?.strip_suffix(SUFFIX)?.split_once('-')?;
        let bytes = entry.metadata().ok().filter(fs::Metadata::is_file)?.len();
        let bytes = bytes.next_multiple_of(BLOCK);
        let found = Self { start: start.parse().ok()?, end: end.parse().ok()?, bytes };
        (name == *found.name()).then_some(found)
    }

    pub fn name(&self) -> String {
        format!("{:019}-{:019}{SUFFIX}", self.start, self.end)
    }
}

/// The oldest first.
pub fn list(directory: &Path) -> io::Result<Vec<Entry>> {
    let mut entries =
        Vec::from_iter(fs::read_dir(directory)?.flatten().filter_map(|it| Entry::read(&it)));
    entries.sort_unstable();
    Ok(entries)
}

/// The time so long ago, in nanoseconds since 1970.
pub fn ago(duration: Duration) -> i64 {
    clock::to_unix(clock::now()).saturating_sub(duration.as_nanos().try_into().unwrap_or(i64::MAX))
}

/// The path of a socket has at most 107 bytes, so it goes through the directory's descriptor.
pub fn socket_path(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}/agent.sock", directory.as_raw_fd()).into()
}

#[derive(Clone, Copy)]
pub struct Bounds {
    pub age: Duration,
    pub bytes: u64,
}

pub struct History {
    path: PathBuf,
    /// Its lock keeps a second daemon out, and goes with the process.
    pub directory: File,
    bounds: Bounds,
    pub entries: VecDeque<Entry>,
    pub bytes: u64,
}

impl History {
    pub fn open(path: &Path, bounds: Bounds) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let directory = File::open(path)?;
        rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(io::Error::from)?;
        match directory.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `agent serve` is using it"),
            locked => locked.context("cannot lock it")?,
        }
        for entry in fs::read_dir(path)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PARTIAL.as_bytes()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let entries = VecDeque::from(list(path)?);
        let bytes = entries.iter().map(|entry| entry.bytes).sum();
        Ok(Self { path: path.into(), directory, bounds, entries, bytes })
    }

    /// Removes what is too old, and then the oldest until there is room for `coming` bytes.
    pub fn prune(&mut self, coming: u64) {
        let (oldest, most) = (ago(self.bounds.age), self.bounds.bytes - coming);
        while let Some(entry) = self.entries.pop_front_if(|it| it.end < oldest || self.bytes > most)
        {
            self.bytes -= entry.bytes;
            let _ = fs::remove_file(self.path.join(entry.name()));
        }
    }

    /// The file appears whole or not at all.
    pub fn save(&mut self, snapshot: &Snapshot) -> Result<()> {
        if self.bounds.bytes == 0 {
            return Ok(());
        }
        let mut contents = Vec::new();
        file::write(snapshot, &mut contents)?;
        let entry = Entry::of(snapshot, contents.len() as u64);
        let fits = entry.bytes <= self.bounds.bytes;
        self.prune(if fits { entry.bytes } else { 0 });
        ensure!(
            fits,
            "one interval takes {} bytes, which is more than --history-size",
            entry.bytes
        );

        let mut partial = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(&self.path)?;
        io::Write::write_all(partial.as_file_mut(), &contents)?;
        // It is not synced, which on a busy disk takes longer than SIGTERM allows. A file that a
        // power cut has damaged fails its checksum, and is left out.
        partial.persist(self.path.join(entry.name()))?;
        self.bytes += entry.bytes;
        // The clock may have been set back.
        self.entries.insert(self.entries.partition_point(|other| *other < entry), entry);
        Ok(())
    }
}
