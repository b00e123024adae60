//! The names behind calls through the PLT and the GOT, which have no symbols.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::contents::Elf;
use super::symbols::unversioned;
use crate::analysis::disassemble::decode;
use crate::snapshot::{Architecture, BranchKind};

/// What the dynamic linker puts into a slot of the GOT.
pub enum Slot {
    Import(String),
    Address(u64),
}

#[derive(Default)]
pub struct Linkage {
    slots: HashMap<u64, Slot>,
    /// The start of each PLT entry, with its end and the slot that it jumps through.
    stubs: BTreeMap<u64, (u64, u64)>,
}

fn addresses<'a>(section: &impl ObjectSection<'a>) -> Range<u64> {
    section.address()..section.address().saturating_add(section.size())
}

/// The address ranges of the PLT.
pub fn plt_sections(elf: &Elf) -> Vec<Range<u64>> {
    let named = [".plt", ".plt.sec", ".plt.got"].map(|name| elf.section_by_name(name));
    named.iter().flatten().map(addresses).collect()
}

impl Linkage {
    pub fn new(elf: &Elf, architecture: Architecture) -> Self {
        let mut linkage = Self::default();
        let tables =
            [".got", ".got.plt"].map(|name| elf.section_by_name(name).as_ref().map(addresses));
        let in_got = |address: &u64| tables.iter().flatten().any(|table| table.contains(address));
        for (address, relocation) in
            elf.dynamic_relocations().into_iter().flatten().filter(|(at, _)| in_got(at))
        {
            let slot = match relocation.target() {
                RelocationTarget::Symbol(index) => elf
                    .dynamic_symbol_table()
                    .and_then(|table| table.symbol_by_index(index).ok()?.name_bytes().ok())
                    .map(|name| Slot::Import(unversioned(name))),
                _ => Some(Slot::Address(relocation.addend() as u64)),
            };
            linkage.slots.extend(slot.map(|slot| (address, slot)));
        }
        let plt = plt_sections(elf);
        for section in elf.sections().filter(|section| plt.contains(&addresses(section))) {
            linkage.add_stubs(architecture, section.address(), section.data().unwrap_or_default());
        }
        linkage
    }

    /// An entry is the run of instructions that ends in a jump through a slot.
    fn add_stubs(&mut self, architecture: Architecture, address: u64, code: &[u8]) {
        let (mut start, mut slot) = (None, None);
        for instruction in decode(architecture, address, code) {
            let here = address.wrapping_add(instruction.offset);
            if start.is_none() && instruction.is_padding {
                continue;
            }
            let first = *start.get_or_insert(here);
            slot = instruction.memory.or(slot);
            if matches!(instruction.kind, Some(BranchKind::Uncond | BranchKind::Ind)) {
                let end = here.wrapping_add(instruction.length);
                self.stubs.extend(slot.map(|slot| (first, (end, slot))));
                (start, slot) = (None, None);
            }
        }
    }

    pub fn slot(&self, address: u64) -> Option<&Slot> {
        self.slots.get(&address)
    }

    /// The PLT entry that holds `address`, and its slot.
    pub fn stub(&self, address: u64) -> Option<(Range<u64>, u64)> {
        let (&start, &(end, slot)) = self.stubs.range(..=address).next_back()?;
        (address < end).then_some((start..end, slot))
    }
}
