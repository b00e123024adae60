//! The bytes of a file that its owner may change at any time.
//!
//! They are read, never mapped, so a file that shrinks raises no signal.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::ops::Range;
use std::rc::Rc;

use object::{ObjectSegment, ReadCache, ReadCacheOps, ReadRef};

use super::handle::Handle;
use super::reader::{PAGE, Status, WHY_SILENT};
use crate::cgroup::memory;
use crate::snapshot::Segment;

/// The largest table or section that is read.
pub const LARGEST_PART: u64 = 512 << 20;
/// From this size on, a part is read only if there is memory for it.
const LARGE_PART: u64 = 256 << 10;

/// A file as it was when it was opened. Once it has been written to, every read fails.
pub struct Contents {
    pub file: Handle,
    pub metadata: Status,
    /// A checksum of the headers and the build id, and the change time at which it last held.
    start: (u32, Cell<i128>),
    has_changed: Cell<bool>,
    lacked_memory: Cell<bool>,
    /// The offset and the bytes of the last read for a text, which often has the next one too.
    last_texts: RefCell<(u64, Vec<u8>)>,
}

fn checksum_of_start(file: &Handle) -> Option<(u32, Status)> {
    let mut start = [0; 4096];
    let (_, status) = file.read(0, &mut start)?;
    Some((crc32fast::hash(&start), status))
}

impl Contents {
    pub fn new(file: impl Into<Handle>) -> Option<Rc<Self>> {
        let file = file.into();
        let (checksum, metadata) = checksum_of_start(&file)?;
        let start = (checksum, Cell::new(metadata.changed));
        Some(Rc::new(Self {
            file,
            metadata,
            start,
            has_changed: false.into(),
            lacked_memory: false.into(),
            last_texts: RefCell::default(),
        }))
    }

    fn is_same(&self, now: Status) -> bool {
        let (checksum, checked) = &self.start;
        // A rename or an unlink moves the change time too, and `cp -p` moves nothing else.
        let same = (now.length, now.modified) == (self.metadata.length, self.metadata.modified)
            && (now.changed == checked.get()
                || checksum_of_start(&self.file).is_some_and(|(now, _)| now == *checksum));
        if same {
            checked.set(now.changed);
        }
        self.has_changed.set(!same);
        same
    }

    pub fn is_unchanged(&self) -> bool {
        self.file.status().is_some_and(|now| self.is_same(now))
    }

    /// Why reads have been failing. The file itself is not asked.
    pub fn why_unreadable(&self) -> Option<&'static str> {
        let changed =
            self.has_changed.get().then_some("the file was overwritten before it was read");
        self.file
            .refused()
            .map(|_| WHY_SILENT)
            .or(changed)
            .or(self.lacked_memory.get().then_some(memory::WHY_SHORT))
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        let (length, now) = self.file.read_recent(offset, buffer)?;
        (self.is_same(now) && length == buffer.len()).then_some(())
    }

    /// The text at `offset`, up to its NUL. C++ and Rust names can be very long.
    pub fn text(&self, offset: u64) -> Option<Vec<u8>> {
        let available = self.metadata.length.checked_sub(offset)?;
        let (start, bytes) = &mut *self.last_texts.borrow_mut();
        let mut sizes = [PAGE - offset as usize % PAGE, PAGE, 1 << 16].into_iter();
        loop {
            let rest = offset.checked_sub(*start).and_then(|within| bytes.get(within as usize..));
            if let Some(text) = rest.and_then(|rest| CStr::from_bytes_until_nul(rest).ok()) {
                return Some(text.to_bytes().into());
            }
            let mut more = vec![0; available.min(sizes.next()? as u64) as usize];
            self.read(offset, &mut more)?;
            (*start, *bytes) = (offset, more);
        }
    }

    /// Cheap, and almost surely different for two different files.
    pub fn fingerprint(&self) -> u32 {
        let mut hash = crc32fast::Hasher::new_with_initial(self.start.0);
        hash.update(&self.metadata.length.to_le_bytes());
        hash.update(&self.metadata.modified.to_le_bytes());
        hash.finalize()
    }

    pub fn checksum(&self) -> Option<u32> {
        let length = Some(self.metadata.length)
            .filter(|length| *length <= 4 * LARGEST_PART && self.metadata.can_hold(*length))?;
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
        Ok(self.0.metadata.length)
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
pub struct Parts {
    cache: ReadCache<Cursor>,
    pub contents: Rc<Contents>,
    /// The offsets and sizes of the large ones.
    large: RefCell<Vec<(u64, u64)>>,
}

pub type Elf<'a> = object::File<'a, &'a Parts>;

impl Parts {
    pub fn new(contents: &Rc<Contents>) -> Self {
        Self {
            cache: ReadCache::new(Cursor(contents.clone(), 0)),
            contents: contents.clone(),
            large: RefCell::default(),
        }
    }

    fn has_memory_for(&self, offset: u64, size: u64) -> bool {
        if size < LARGE_PART || self.large.borrow().contains(&(offset, size)) {
            return true;
        }
        // An index is made of most.
        let is_allowed = memory::allows(2 * size);
        self.large.borrow_mut().extend(is_allowed.then_some((offset, size)));
        self.contents.lacked_memory.update(|lacked| lacked || !is_allowed);
        is_allowed
    }

    pub fn elf(&self) -> Option<Elf<'_>> {
        object::File::parse(self).ok()
    }
}

impl<'a> ReadRef<'a> for &'a Parts {
    fn len(self) -> Result<u64, ()> {
        (&self.cache).len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size > LARGEST_PART
            || !self.contents.metadata.can_hold(size)
            || !self.has_memory_for(offset, size)
        {
            Err(())
        } else {
            (&self.cache).read_bytes_at(offset, size)
        }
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
