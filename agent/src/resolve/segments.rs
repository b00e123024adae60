//! Between the offsets in an ELF file and the addresses that its symbols use.

use object::{Object, ObjectSegment};

#[derive(Clone, Copy)]
pub struct FileOffset(pub u64);

/// The offset, the address and the size in the file of each loaded segment.
pub struct Segments(Vec<[u64; 3]>);

fn translate(value: u64, from: u64, to: u64, size: u64) -> Option<u64> {
    to.checked_add(value.checked_sub(from).filter(|distance| *distance < size)?)
}

impl Segments {
    pub fn new<'a>(elf: &impl Object<'a>) -> Self {
        Self(
            elf.segments()
                .map(|segment| [segment.file_range().0, segment.address(), segment.file_range().1])
                .collect(),
        )
    }

    pub fn address(&self, FileOffset(wanted): FileOffset) -> Option<u64> {
        self.0.iter().find_map(|&[offset, address, size]| translate(wanted, offset, address, size))
    }

    pub fn offset(&self, wanted: u64) -> Option<FileOffset> {
        self.0
            .iter()
            .find_map(|&[offset, address, size]| translate(wanted, address, offset, size))
            .map(FileOffset)
    }
}
