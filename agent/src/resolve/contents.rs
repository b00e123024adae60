//! The bytes of a file that its owner may change at any time.
//!
//! They are read, never mapped, so a file that shrinks raises no signal.

use std::cell::Cell;
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;

use object::{ObjectSegment, ReadCache, ReadCacheOps, ReadRef};

use crate::snapshot::Segment;

/// The largest table or section that is read.
pub const LARGEST_PART: u64 = 512 << 20;

pub fn modified(metadata: &Metadata) -> i128 {
    i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec())
}

pub fn status_changed(metadata: &Metadata) -> i128 {
    i128::from(metadata.ctime()) * 1_000_000_000 + i128::from(metadata.ctime_nsec())
}

/// A file as it was when it was opened. Once it has been written to, every read fails.
pub struct Contents {
    pub file: File,
    pub metadata: Metadata,
    /// A checksum of the headers and the build id, and the change time at which it last held.
    start: (u32, Cell<i128>),
}

fn checksum_of_start(file: &File) -> u32 {
    let mut start = [0; 4096];
    let _ = file.read_at(&mut start, 0);
    crc32fast::hash(&start)
}

impl Contents {
    pub fn new(file: File) -> Option<Rc<Self>> {
        let metadata = file.metadata().ok()?;
        let start = (checksum_of_start(&file), Cell::new(status_changed(&metadata)));
        Some(Rc::new(Self { file, metadata, start }))
    }

    pub fn is_unchanged(&self) -> bool {
        let Ok(now) = self.file.metadata() else { return false };
        let (checksum, checked) = &self.start;
        // A rename or an unlink moves the change time too, and `cp -p` moves nothing else.
        let same = (now.len(), modified(&now)) == (self.metadata.len(), modified(&self.metadata))
            && (status_changed(&now) == checked.get()
                || checksum_of_start(&self.file) == *checksum);
        if same {
            checked.set(status_changed(&now));
        }
        same
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        (self.file.read_exact_at(buffer, offset).is_ok() && self.is_unchanged()).then_some(())
    }

    /// Cheap, and almost surely different for two different files.
    pub fn fingerprint(&self) -> u32 {
        let mut hash = crc32fast::Hasher::new_with_initial(self.start.0);
        hash.update(&self.metadata.len().to_le_bytes());
        hash.update(&modified(&self.metadata).to_le_bytes());
        hash.finalize()
    }

    pub fn checksum(&self) -> Option<u32> {
        let length = Some(self.metadata.len()).filter(|length| *length <= 4 * LARGEST_PART)?;
        let (mut hash, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
        for offset in (0..length).step_by(buffer.len()) {
            let part = &mut buffer[..(length - offset).min(1 << 16) as usize];
            self.read(offset, part)?;
            hash.update(part);
        }
        Some(hash.finalize())
    }
}

pub fn segments<'a>(elf: &impl object::Object<'a>) -> Vec<Segment> {
    let segments = elf.segments().map(|segment| {
        let (offset, size) = segment.file_range();
        Segment {
            offset,
            address: segment.address(),
            size,
            executable: segment.permissions().executable(),
        }
    });
    segments.collect()
}

struct Cursor(Rc<Contents>, u64);

impl ReadCacheOps for Cursor {
    fn len(&mut self) -> Result<u64, ()> {
        Ok(self.0.metadata.len())
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.1 = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        self.read_exact(buffer).map(|()| buffer.len())
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        self.0.read(self.1, buffer).ok_or(())?;
        self.1 += buffer.len() as u64;
        Ok(())
    }
}

/// Keeps the parts that the ELF parser has asked for, until it is dropped.
pub struct Parts(ReadCache<Cursor>);

pub type Elf<'a> = object::File<'a, &'a Parts>;

impl Parts {
    pub fn new(contents: &Rc<Contents>) -> Self {
        Self(ReadCache::new(Cursor(contents.clone(), 0)))
    }

    pub fn elf(&self) -> Option<Elf<'_>> {
        object::File::parse(self).ok()
    }
}

impl<'a> ReadRef<'a> for &'a Parts {
    fn len(self) -> Result<u64, ()> {
        (&self.0).len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size > LARGEST_PART { Err(()) } else { (&self.0).read_bytes_at(offset, size) }
    }

    /// The cache's own version gives up at 4 KiB, which C++ and Rust names pass.
    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        let available = range.end.checked_sub(range.start).ok_or(())?;
        let text = [256, 4096, 1 << 16].into_iter().find_map(|size| {
            let bytes = self.read_bytes_at(range.start, available.min(size)).ok()?;
            Some(&bytes[..bytes.iter().position(|byte| *byte == delimiter)?])
        });
        text.ok_or(())
    }
}
