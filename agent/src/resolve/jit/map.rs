//! Follows a perf map as its runtime writes it. A line is `START SIZE NAME`, with numbers in hex.
//!
//! Names stay in the file until they are needed.

use std::ops::Range;

use rangemap::RangeMap;

use crate::names;
use crate::resolve::handle::Handle;
use crate::resolve::reader::Status;

/// Also the longest line.
const CHUNK: usize = 64 << 10;
const LARGEST: u64 = 1 << 30;
/// What is read at one look, so that other work goes on.
const STEP: u64 = 32 << 20;
/// Leaves room for the maps of other processes.
const MOST_ENTRIES: usize = 150_000;
const LONGEST_NAME: usize = 1024;
/// The bytes before the end of what has been read, by which a rewritten file is told from a longer one.
const TAIL: u64 = 256;

pub const NO_ROOM: &str =
    "its perf map is past the limit of 150,000 functions, or of 250,000 in all maps";

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Entry {
    /// Of the line.
    offset: u32,
    length: u16,
    checksum: u32,
    /// If its addresses had another meaning before, a time by which they had this one. Otherwise 0.
    pub since: i64,
}

pub struct Map {
    file: Handle,
    /// From the last look.
    status: Status,
    /// Up to the end of a line.
    read: u64,
    tail: Option<u32>,
    entries: RangeMap<u64, Entry>,
    /// The JVM lists the code that it has at one moment, and does not say what comes after.
    pub is_dump: bool,
    /// Why nothing more will be read, unless the file is written anew.
    pub why_dropped: Option<&'static str>,
}

fn parse(line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    let mut rest = line;
    let mut number = || {
        let (word, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
        rest = after.trim_ascii();
        // The JVM writes the prefix.
        u64::from_str_radix(str::from_utf8(word).ok()?.trim_start_matches("0x"), 16).ok()
    };
    let (start, size) = (number()?, number()?);
    (size > 0 && !rest.is_empty()).then_some((start..start.checked_add(size)?, rest))
}

impl Map {
    pub fn new(file: Handle) -> Self {
        let (status, entries) = Default::default();
        Self { file, status, read: 0, tail: Some(0), entries, is_dump: false, why_dropped: None }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn look(&self) -> Option<Status> {
        self.file.status()
    }

    fn checksum_of_tail(&self) -> Option<u32> {
        let mut tail = vec![0; self.read.min(TAIL) as usize];
        let (length, _) = self.file.read(self.read - tail.len() as u64, &mut tail)?;
        (length == tail.len()).then(|| crc32fast::hash(&tail))
    }

    /// Passes over what the file holds, which is from another process.
    pub fn skip(&mut self, status: Status) {
        (self.status, self.read) = (status, status.length);
        self.tail = self.checksum_of_tail();
    }

    /// Reads what is new in a file that now has `status`, and keeps at most `room` entries.
    pub fn update(&mut self, status: Status, room: usize) {
        let before = std::mem::replace(&mut self.status, status);
        let is_same = (status.length, status.modified) == (before.length, before.modified);
        // The JVM writes the whole file each time.
        if !is_same && (status.length <= before.length || self.checksum_of_tail() != self.tail) {
            (self.read, self.entries, self.why_dropped) = (0, RangeMap::new(), None);
            self.tail = Some(0);
        }
        if self.read < status.length && self.why_dropped.is_none() {
            self.why_dropped = self.read_lines(room).err();
            self.tail = self.checksum_of_tail();
            // A line that is not read may take the place of any that was.
            if self.why_dropped.is_some() {
                self.entries = RangeMap::new();
            }
        }
    }

    fn read_lines(&mut self, room: usize) -> Result<(), &'static str> {
        if self.status.length > LARGEST {
            return Err("its perf map is larger than the limit of 1 GiB");
        }
        let (mut chunk, end) = (vec![0; CHUNK], self.status.length.min(self.read + STEP));
        while self.read < end {
            let wanted = CHUNK.min((self.status.length - self.read) as usize);
            let Some((length, _)) = self.file.read(self.read, &mut chunk[..wanted]) else { break };
            // The last line may be half written.
            let Some(last) = chunk[..length].iter().rposition(|byte| *byte == b'\n') else {
                return if length == CHUNK { Err("its perf map is not text") } else { Ok(()) };
            };
            for line in chunk[..last].split(|byte| *byte == b'\n') {
                self.add(line);
                self.read += line.len() as u64 + 1;
            }
            if self.entries.len() > room.min(MOST_ENTRIES) {
                return Err(NO_ROOM);
            }
        }
        Ok(())
    }

    fn add(&mut self, line: &[u8]) -> Option<()> {
        let ((addresses, _), checksum) = (parse(line)?, crc32fast::hash(line));
        self.is_dump = line.starts_with(b"0x");
        let known = self.entries.get_key_value(&addresses.start);
        if known.is_some_and(|(range, known)| *range == addresses && known.checksum == checksum) {
            return None;
        }
        let since = if self.entries.overlaps(&addresses) { self.status.modified as i64 } else { 0 };
        let entry = Entry { offset: self.read as u32, length: line.len() as u16, checksum, since };
        self.entries.insert(addresses, entry);
        Some(())
    }

    /// `None` too while there are lines that are not yet read.
    pub fn find(&self, address: u64) -> Option<Entry> {
        let is_behind = self.status.length.saturating_sub(self.read) > CHUNK as u64;
        self.entries.get(&address).copied().filter(|_| !is_behind)
    }

    pub fn describe(&self, entry: Entry) -> Option<(Range<u64>, String)> {
        let mut line = vec![0; entry.length.into()];
        self.file.read(entry.offset.into(), &mut line)?;
        let (addresses, name) =
            parse(&line).filter(|_| crc32fast::hash(&line) == entry.checksum)?;
        Some((addresses, names::from_bytes(&name[..name.len().min(LONGEST_NAME)])))
    }
}
