//! The tables that a Go program keeps for its own tracebacks (pclntab), which stripping leaves.
//!
//! Only the functions' addresses are held in memory. All else is read when it is asked for.

mod lines;
mod module;

use std::ops::Range;
use std::rc::Rc;

use addr2line::gimli::{EndianSlice, LittleEndian, leb128};

use self::module::{Module, Version};
use super::contents::{self, Contents, Elf};
use super::symbols::Symbol;
use crate::names;
use crate::snapshot::{FileOffset, Object};

/// The largest programs have some 500,000.
const MOST_FUNCTIONS: u64 = 4 << 20;
/// The lengths that are tried for a name or a table of values, which say only where they end.
const ATTEMPTS: [u64; 4] = [256, 4 << 10, 64 << 10, 1 << 20];
const LONGEST_TEXT: usize = 16 << 10;
const TOP_FRAME: u8 = 1;
const WRITES_SP: u8 = 2;

/// What an unwinder needs to know at an address.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct GoFrame {
    /// How far the function has moved the stack pointer since its entry.
    pub size: u64,
    /// The function is the root of its stack.
    pub is_top: bool,
    /// It changes stacks, so `size` may not lead to its caller.
    pub writes_sp: bool,
}

pub struct Go {
    image: Image,
    module: Module,
    /// From `module.text`. The last is the end of the code.
    entries: Vec<u32>,
}

/// The file, by address.
struct Image {
    contents: Rc<Contents>,
    layout: Object,
}

/// The runtime's `_func`. Its numbers are offsets in the module's tables.
struct Function {
    addresses: Range<u64>,
    name: u32,
    frame_sizes: u32,
    files: u32,
    lines: u32,
    unit: u32,
    flags: u8,
    /// The address of two arrays: more tables of values, and then function data.
    arrays: u64,
    lengths: [u32; 2],
}

/// A value for each address of a function: each holds up to the address beside it.
#[derive(Default)]
struct Values(Vec<(u64, i32)>);

impl Values {
    fn at(&self, address: u64) -> Option<u32> {
        let (_, value) = self.0.get(self.0.partition_point(|(end, _)| *end <= address))?;
        u32::try_from(*value).ok()
    }
}

impl Image {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.contents.read(self.layout.offset(address)?.0, bytes)
    }

    fn numbers<const N: usize>(&self, address: u64) -> Option<[u32; N]> {
        let mut numbers = [0; N];
        self.read(address, bytemuck::cast_slice_mut(&mut numbers))?;
        Some(numbers)
    }

    /// Gives `parse` more and more of the bytes at `address`, until it finds its end.
    fn parse<T>(&self, address: u64, parse: impl Fn(&[u8]) -> Option<T>) -> Option<T> {
        let FileOffset(offset) = self.layout.offset(address)?;
        let left = self.contents.metadata.length.checked_sub(offset)?;
        ATTEMPTS.into_iter().find_map(|length| {
            let mut bytes = vec![0; length.min(left) as usize];
            self.contents.read(offset, &mut bytes)?;
            parse(&bytes)
        })
    }

    fn text(&self, table: u64, offset: u32) -> Option<String> {
        self.parse(table.wrapping_add(offset.into()), |bytes| {
            let text = names::until_nul(&bytes[..bytes.len().min(LONGEST_TEXT)]);
            (text.len() < bytes.len()).then(|| names::from_bytes(text))
        })
    }
}

impl Go {
    /// `None` unless Go 1.18 or later built the file.
    pub fn new(elf: &Elf, contents: &Rc<Contents>) -> Option<Self> {
        let layout = Object { segments: contents::segments(elf), ..Object::default() };
        let image = Image { contents: contents.clone(), layout };
        let module = module::find(elf, contents, |address, bytes| image.read(address, bytes))?;
        let count = Some(module.entries).filter(|count| *count <= MOST_FUNCTIONS)?;
        let (mut entries, mut pairs) =
            (Vec::<u32>::with_capacity(count as usize), [[0_u32; 2]; 4096]);
        for first in (0..count).step_by(pairs.len()) {
            let pairs = &mut pairs[..(count - first).min(4096) as usize];
            image
                .read(module.functions.wrapping_add(8 * first), bytemuck::cast_slice_mut(pairs))?;
            entries.extend(pairs.iter().map(|[entry, _]| entry));
        }
        // The ends differ if a C linker has put code of its own between the functions.
        let end = module.text.checked_add((*entries.last()?).into())?;
        (entries.is_sorted() && end == module.end_of_text).then_some(Self {
            image,
            module,
            entries,
        })
    }

    /// The number and the addresses of the function that holds `address`.
    fn locate(&self, address: u64) -> Option<(u64, Range<u64>)> {
        let offset = u32::try_from(address.checked_sub(self.module.text)?).ok()?;
        let index = self.entries.partition_point(|entry| *entry <= offset).checked_sub(1)?;
        let at = |index: usize| Some(self.module.text + u64::from(*self.entries.get(index)?));
        Some((index as u64, at(index)?..at(index + 1)?))
    }

    fn function(&self, address: u64) -> Option<Function> {
        let (index, addresses) = self.locate(address)?;
        let [entry, offset] = self.image.numbers(self.module.functions.wrapping_add(8 * index))?;
        let record = self.module.functions.wrapping_add(offset.into());
        let fields: [u32; 11] = self.image.numbers(record)?;
        let [own_entry, name, _, _, frame_sizes, files, lines, tables, unit, ..] = fields;
        // Go 1.20 put the function's first line before this.
        let last = if self.module.version == Version::Go118 { 9 } else { 10 };
        let [_, flags, _, data] = fields[last].to_le_bytes();
        (own_entry == entry).then_some(Function {
            addresses,
            name,
            frame_sizes,
            files,
            lines,
            unit,
            flags,
            arrays: record.wrapping_add(4 * (last as u64 + 1)),
            lengths: [tables, data.into()],
        })
    }

    /// A table is pairs of a change in the value, in zigzag form, and a step of the address.
    fn values(&self, function: &Function, table: u32) -> Option<Values> {
        let start = (table != 0).then(|| self.module.values.wrapping_add(table.into()))?;
        self.image.parse(start, |bytes| {
            let mut bytes = EndianSlice::new(bytes, LittleEndian);
            let mut next = || leb128::read::unsigned(&mut bytes).ok().map(|number| number as u32);
            let (mut end, mut value, mut values) = (function.addresses.start, -1_i32, Vec::new());
            while end < function.addresses.end {
                let change = next()?;
                if change == 0 && !values.is_empty() {
                    break;
                }
                value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
                end = end.saturating_add(u64::from(next()?) * self.module.quantum);
                values.push((end, value));
            }
            Some(Values(values))
        })
    }

    pub fn start(&self, address: u64) -> Option<u64> {
        Some(self.locate(address)?.1.start)
    }

    pub fn symbol(&self, address: u64) -> Option<Symbol> {
        let Function { addresses, name, .. } = self.function(address)?;
        let name = self.image.text(self.module.names, name).filter(|name| !name.is_empty())?;
        Some(Symbol { addresses, name })
    }

    pub fn frame(&self, address: u64) -> Option<GoFrame> {
        let function = self.function(address)?;
        Some(GoFrame {
            size: self.values(&function, function.frame_sizes)?.at(address)?.into(),
            is_top: function.flags & TOP_FRAME != 0,
            writes_sp: function.flags & WRITES_SP != 0,
        })
    }
}
