//! Finds the Go runtime's record of its tables, `runtime.firstmoduledata`, without any symbol.
//!
//! The tables alone would not do: a C linker leaves them no section of their own in a PIE, and since
//! Go 1.26 they no longer say where the code starts.

use std::ops::Range;

use object::{Object, ObjectSection};

use crate::resolve::contents::{Contents, Elf, LARGEST_PART};

/// The record's words that are looked at.
const WORDS: usize = 48;
const CHUNK: usize = 64 << 10;
/// More than the size of the tables' header, with its padding.
const LONGEST_HEADER: u64 = 256;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Version {
    Go118,
    /// And later.
    Go120,
}

/// Addresses in the object's terms.
pub struct Module {
    pub version: Version,
    /// The size of the smallest instruction, in which steps of the program counter are given.
    pub quantum: u64,
    pub names: u64,
    pub units: u64,
    pub files: u64,
    pub values: u64,
    /// Starts with the index: for each function its entry, and the offset of its record.
    pub functions: u64,
    /// Of the index, whose last entry is the end of the code.
    pub entries: u64,
    pub text: u64,
    pub end_of_text: u64,
    /// What the offsets of inlining trees count from.
    pub function_data: Option<u64>,
}

/// `read` gives the bytes at an address.
pub fn find(
    elf: &Elf,
    contents: &Contents,
    read: impl Fn(u64, &mut [u8]) -> Option<()>,
) -> Option<Module> {
    let own_section = elf.section_by_name(".go.module");
    // Since Go 1.26 the function data is the next thing after the tables, in their section.
    let tables = own_section.as_ref().and(elf.section_by_name(".gopclntab"));
    let tables = tables.map(|it| it.address()..it.address().saturating_add(it.size()));
    let section = own_section.or_else(|| elf.section_by_name(".noptrdata"))?;
    let (offset, size) = section.file_range()?;
    (size <= LARGEST_PART && contents.metadata.can_hold(size)).then_some(())?;
    let width = if elf.is_64() { 8 } else { 4 };
    let scan = |relocations: &[(u64, u64)]| {
        (0..size).step_by(CHUNK).find_map(|start| {
            let mut bytes = vec![0; ((size - start) as usize).min(CHUNK + WORDS * width)];
            contents.read(offset.checked_add(start)?, &mut bytes)?;
            let word = |bytes: &[u8]| bytes.iter().rfold(0, |sum, it| sum << 8 | u64::from(*it));
            let mut words: Vec<_> = bytes.chunks_exact(width).map(word).collect();
            let first = relocations.partition_point(|(at, _)| *at < start);
            for (at, value) in &relocations[first..] {
                let Some(word) = words.get_mut((at - start) as usize / width) else { break };
                *word = *value;
            }
            words.array_windows().find_map(|words| recognise(words, tables.as_ref(), &read))
        })
    };
    // lld leaves the pointers of a PIE for the dynamic linker to fill in.
    scan(&[]).or_else(|| {
        let relocations = elf.dynamic_relocations()?;
        let mut inside: Vec<_> = relocations
            .map(|(at, it)| (at.wrapping_sub(section.address()), it.addend() as u64))
            .filter(|(at, _)| *at < size)
            .collect();
        inside.sort_unstable();
        scan(&inside)
    })
}

/// The record starts with a pointer to the header, and then has a slice for each table.
fn recognise(
    words: &[u64; WORDS],
    tables: Option<&Range<u64>>,
    read: impl Fn(u64, &mut [u8]) -> Option<()>,
) -> Option<Module> {
    let slices = words[1..19].as_chunks().0;
    let fits = (1..LONGEST_HEADER).contains(&words[1].wrapping_sub(words[0]))
        && slices.iter().all(|[_, length, capacity]| length == capacity)
        && slices.is_sorted_by_key(|[start, ..]| *start)
        && words[13] == words[16];
    let mut header = [0; 8];
    fits.then(|| read(words[0], &mut header))??;
    let (version, function_data) = match header {
        [0xf0, 0xff, 0xff, 0xff, 0, 0, ..] => (Version::Go118, 38),
        [0xf1, 0xff, 0xff, 0xff, 0, 0, ..] => (Version::Go120, 40),
        _ => return None,
    };
    let mut later = words[function_data..].iter().copied();
    Some(Module {
        version,
        quantum: header[6].into(),
        names: words[1],
        units: words[4],
        files: words[7],
        values: words[10],
        functions: words[13],
        entries: words[17],
        end_of_text: words[21],
        text: words[22],
        function_data: later
            .find(|word| tables.is_none_or(|tables| (words[13]..tables.end).contains(word))),
    })
}
