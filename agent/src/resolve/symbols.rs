//! An ELF file's functions by address. Names are read only when they are needed.

use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;

use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolIndex, SymbolKind};

use super::contents::{Contents, Elf, Parts};
use super::demangle::demangle;

pub struct Symbol {
    pub addresses: Range<u64>,
    pub name: String,
}

struct Entry {
    address: u64,
    size: u32,
    index: u32,
}

pub struct Symbols {
    parts: Parts,
    /// Whether the file is stripped, and has only the symbols that it exports.
    dynamic: bool,
    entries: Vec<Entry>,
    /// Whether functions may be missing from `entries`.
    is_partial: bool,
    /// Those of MiniDebugInfo, which leaves out the exported ones.
    packed: Option<Box<Symbols>>,
}

fn is_code<'a>(elf: &Elf, symbol: &impl ObjectSymbol<'a>) -> bool {
    let in_code = || {
        elf.section_by_index(symbol.section_index()?)
            .ok()
            .filter(|own| own.kind() == SectionKind::Text)
    };
    match symbol.kind() {
        SymbolKind::Text => symbol.section_index().is_some(),
        // Assembly often leaves out the type.
        SymbolKind::Unknown => symbol.size() > 0 && in_code().is_some(),
        _ => false,
    }
}

impl Symbols {
    pub fn new(parts: Parts) -> Self {
        let (mut entries, mut dynamic) = (Vec::new(), false);
        if let Some(elf) = parts.elf() {
            dynamic = elf.symbols().next().is_none();
            let symbols = if dynamic { elf.dynamic_symbols() } else { elf.symbols() };
            entries.extend(symbols.filter(|symbol| is_code(&elf, symbol)).map(|symbol| Entry {
                address: symbol.address(),
                size: symbol.size().try_into().unwrap_or(0),
                index: symbol.index().0 as u32,
            }));
        }
        entries.sort_unstable_by_key(|entry| (entry.address, entry.size));
        // A label inside a function does not end it.
        let mut end = 0;
        entries.retain(|entry| {
            let label = entry.size == 0 && entry.address < end;
            end = end.max(entry.address.saturating_add(entry.size.into()));
            !label
        });
        entries.shrink_to_fit();
        Self { parts, dynamic, entries, is_partial: dynamic, packed: None }
    }

    pub fn with_packed(self, packed: Option<Rc<Contents>>) -> Self {
        let packed = packed.map(|file| Self { is_partial: true, ..Self::new(Parts::new(&file)) });
        Self { packed: packed.map(Box::new), ..self }
    }

    pub fn is_stripped(&self) -> bool {
        self.dynamic
    }

    /// The addresses of the function that holds `address`, and the entries that name it.
    fn locate(&self, address: u64) -> Option<(Range<u64>, &[Entry])> {
        let (before, after) =
            self.entries.split_at(self.entries.partition_point(|entry| entry.address <= address));
        let last = before.last()?;
        let end = match last.size {
            // Without a size it reaches to the next function, if all functions are known.
            0 if !self.is_partial => after.first()?.address,
            size => last.address.checked_add(size.into())?,
        };
        let aliases = before
            .iter()
            .rev()
            .take(64)
            .take_while(|it| (it.address, it.size) == (last.address, last.size));
        (address < end).then(|| (last.address..end, &before[before.len() - aliases.count()..]))
    }

    pub fn start(&self, address: u64) -> Option<u64> {
        let own = self.locate(address).map(|(addresses, _)| addresses.start);
        own.or_else(|| self.packed.as_ref()?.start(address))
    }

    pub fn find(&self, address: u64) -> Option<Symbol> {
        let Some((addresses, aliases)) = self.locate(address) else {
            return self.packed.as_ref()?.find(address);
        };
        let elf = self.parts.elf()?;
        let table = if self.dynamic { elf.dynamic_symbol_table() } else { elf.symbol_table() }?;
        let named = aliases.iter().filter_map(|entry| {
            let symbol = object::ObjectSymbolTable::symbol_by_index(
                &table,
                SymbolIndex(entry.index as usize),
            )
            .ok()?;
            let section = elf.section_by_index(symbol.section_index()?).ok()?;
            let name = symbol.name_bytes().ok().filter(|name| !name.is_empty())?;
            let underscores = name.iter().take_while(|byte| **byte == b'_').count();
            // perf's order of preference among aliases.
            let rank = (
                symbol.is_weak(),
                symbol.is_local(),
                underscores,
                Reverse(name.len()),
                entry.index,
            );
            (address.wrapping_sub(section.address()) < section.size()).then_some((rank, name))
        });
        Some(Symbol { addresses, name: demangle(named.min()?.1) })
    }
}
