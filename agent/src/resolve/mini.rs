//! MiniDebugInfo: the functions that a stripped file does not export, packed into `.gnu_debugdata`.

use std::io::Read;
use std::rc::Rc;

use lzma_rust2::XzReader;
use object::{Object, ObjectSection};

use super::contents::{Contents, Elf};
use super::handle::Handle;

const LARGEST: u64 = 32 << 20;
/// Enough for the dictionary of `xz -9`, whose pages are touched only as far as the output goes.
const DECODER_KIB: u32 = 66 << 10;

/// The ELF file in the section.
pub fn unpack(elf: &Elf) -> Option<Rc<Contents>> {
    let section = elf.section_by_name(".gnu_debugdata").filter(|it| it.size() <= LARGEST)?;
    let packed = XzReader::new_mem_limit(section.data().ok()?, false, DECODER_KIB);
    Contents::new(Handle::in_memory(packed.take(LARGEST + 1))?)
        .filter(|unpacked| unpacked.metadata.length <= LARGEST)
}
