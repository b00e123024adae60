//! An ELF file's functions by address. Names are read only when they are needed.

use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;

use object::read::elf::{ElfFile, FileHeader, SectionHeader, Sym};
use object::{Endianness, elf};

use super::contents::{Contents, Elf, Parts};
use crate::names;

pub struct Symbol {
    pub addresses: Range<u64>,
    /// Not demangled.
    pub name: String,
}

/// A versioned symbol is `name@VERSION` or `name@@VERSION`.
pub fn unversioned(name: &[u8]) -> String {
    names::from_bytes(name.split(|byte| *byte == b'@').next().unwrap_or_default())
}

struct Entry {
    address: u64,
    size: u32,
    /// In the table of names.
    name: u32,
}

pub struct Symbols {
    contents: Rc<Contents>,
    /// The offset in the file of the table of names.
    names: u64,
    /// Whether the file is stripped, and has only the symbols that it exports.
    dynamic: bool,
    /// Those at one address are aliases.
    entries: Vec<Entry>,
    /// Those of MiniDebugInfo, which leaves out the exported ones.
    packed: Option<Box<Symbols>>,
}

/// A function in the symbol table.
struct Listed {
    entry: Entry,
    /// In perf's order of preference among aliases: global, local, weak.
    binding: u8,
    /// The bytes from it to the end of its section.
    room: u32,
}

/// Returns the offset of the names too.
fn list<'a, Header: FileHeader<Endian = Endianness>>(
    file: &ElfFile<'a, Header, &'a Parts>,
    dynamic: bool,
) -> Option<(u64, Vec<Listed>)> {
    let (endian, sections) = (file.endian(), file.elf_section_table());
    let table = if dynamic { file.elf_dynamic_symbol_table() } else { file.elf_symbol_table() };
    let functions = table.enumerate().filter_map(|(index, symbol)| {
        let section = sections.section(table.symbol_section(endian, symbol, index).ok()??).ok()?;
        let (address, size): (u64, u64) =
            (symbol.st_value(endian).into(), symbol.st_size(endian).into());
        let is_code = match symbol.st_type() {
            elf::STT_FUNC | elf::STT_GNU_IFUNC => true,
            // Assembly often leaves out the type.
            elf::STT_NOTYPE => {
                size > 0 && section.sh_flags(endian).into() & u64::from(elf::SHF_EXECINSTR) != 0
            }
            _ => false,
        };
        let room = section
            .sh_size(endian)
            .into()
            .checked_sub(address.checked_sub(section.sh_addr(endian).into())?)?;
        is_code.then(|| Listed {
            entry: Entry {
                address,
                size: size.try_into().unwrap_or(0),
                name: symbol.st_name(endian),
            },
            binding: 2 * u8::from(symbol.is_weak()) + u8::from(symbol.is_local()),
            room: room.try_into().unwrap_or(u32::MAX),
        })
    });
    Some((
        sections.section(table.string_section()).ok()?.sh_offset(endian).into(),
        functions.collect(),
    ))
}

/// With `is_partial`, functions may be missing from the list.
fn index(mut listed: Vec<Listed>, is_partial: bool) -> Vec<Entry> {
    listed.sort_unstable_by_key(|it| {
        (it.entry.address, Reverse(it.entry.size), it.binding, it.entry.name)
    });
    let (mut entries, mut end) = (Vec::with_capacity(listed.len()), 0);
    let mut places = listed.chunk_by(|a, b| a.entry.address == b.entry.address).peekable();
    while let Some(aliases) = places.next() {
        let Listed { entry: Entry { address, size, .. }, binding, room } = aliases[0];
        let to_next = places.peek().map_or(0, |next| next[0].entry.address - address);
        let reach = match size {
            // A label inside a function does not end it.
            0 if address < end => continue,
            // Without a size it reaches to the next function, if all functions are known.
            0 if !is_partial => to_next.min(room.into()) as u32,
            size => size.min(room),
        };
        end = end.max(address.saturating_add(size.into()));
        let best =
            aliases.iter().take_while(|it| (it.entry.size, it.binding) == (size, binding)).take(64);
        entries.extend(best.map(|it| Entry { size: reach, ..it.entry }));
    }
    entries.shrink_to_fit();
    entries
}

impl Symbols {
    pub fn new(parts: &Parts) -> Self {
        Self::read(parts, false)
    }

    fn read(parts: &Parts, is_partial: bool) -> Self {
        let elf = parts.elf();
        let dynamic = elf.as_ref().is_some_and(|elf| object::Object::symbols(elf).next().is_none());
        let listed = match &elf {
            Some(Elf::Elf64(file)) => list(file, dynamic),
            Some(Elf::Elf32(file)) => list(file, dynamic),
            _ => None,
        };
        let (names, listed) = listed.unwrap_or_default();
        let entries = index(listed, is_partial || dynamic);
        Self { contents: parts.contents.clone(), names, dynamic, entries, packed: None }
    }

    pub fn with_packed(self, packed: Option<Rc<Contents>>) -> Self {
        Self { packed: packed.map(|file| Self::read(&Parts::new(&file), true).into()), ..self }
    }

    pub fn is_stripped(&self) -> bool {
        self.dynamic
    }

    /// The addresses of the function that holds `address`, and the entries that name it.
    fn locate(&self, address: u64) -> Option<(Range<u64>, &[Entry])> {
        let before =
            &self.entries[..self.entries.partition_point(|entry| entry.address <= address)];
        let last = before.last()?;
        let end = last.address.checked_add(last.size.into())?;
        let aliases = before.iter().rev().take_while(|it| it.address == last.address).count();
        (address < end).then(|| (last.address..end, &before[before.len() - aliases..]))
    }

    pub fn start(&self, address: u64) -> Option<u64> {
        let own = self.locate(address).map(|(addresses, _)| addresses.start);
        own.or_else(|| self.packed.as_ref()?.start(address))
    }

    /// Where the name of the function at `address` is, in the table of names.
    pub fn name_offset(&self, address: u64) -> Option<u32> {
        Some(self.locate(address)?.1[0].name)
    }

    pub fn find(&self, address: u64) -> Option<Symbol> {
        let Some((addresses, aliases)) = self.locate(address) else {
            return self.packed.as_ref()?.find(address);
        };
        let names = aliases
            .iter()
            .filter_map(|entry| self.contents.text(self.names.checked_add(entry.name.into())?));
        // As in perf: the fewest underscores, and then the longest.
        let rank = |name: &Vec<u8>| {
            (name.iter().take_while(|byte| **byte == b'_').count(), Reverse(name.len()))
        };
        Some(Symbol {
            addresses,
            name: unversioned(&names.filter(|name| !name.is_empty()).min_by_key(rank)?),
        })
    }
}
