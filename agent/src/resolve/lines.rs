//! Source positions from DWARF or another table, and the text of their lines.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use addr2line::gimli::{self, DwarfSections, EndianSlice, LittleEndian, SectionId};
use object::{Object, ObjectSection};

use super::contents::{Elf, LARGEST_PART};
use super::reader::Status;
use super::root::Root;
use crate::cgroup::memory;
use crate::demangle::demangle;
use crate::names;
use crate::snapshot::builder::Builder;
use crate::snapshot::{Line, Position};

const LARGEST_SOURCE: u64 = 32 << 20;
const LONGEST_LINE: usize = 240;
pub const DEEPEST_INLINING: usize = 128;

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Context<'a> = addr2line::Context<Slice<'a>>;

/// The lines whose text is wanted, by the index of their source.
pub type Wanted = BTreeMap<u32, BTreeSet<u32>>;

/// A line of a function. The name matters only if the function was inlined.
pub struct SourceFrame {
    pub file: String,
    pub line: u32,
    pub name: String,
}

/// What an object says of the source of its code.
pub trait LineTable {
    /// The addresses at which the position may change, in any order.
    fn edges(&mut self, addresses: Range<u64>) -> Vec<u64>;
    /// Innermost first.
    fn frames(&mut self, address: u64) -> Option<Vec<SourceFrame>>;
}

pub fn has_dwarf(elf: &Elf) -> bool {
    elf.section_by_name(".debug_line").is_some_and(|section| section.file_range().is_some())
}

fn sections<'a>(elf: &Elf<'a>) -> DwarfSections<Cow<'a, [u8]>> {
    let load = |id: SectionId| {
        let unused =
            matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists | SectionId::DebugMacro);
        let data = elf.section_by_name(id.name()).filter(|_| !unused)?.compressed_data().ok()?;
        (data.uncompressed_size <= LARGEST_PART).then(|| data.decompress().ok())?
    };
    let Ok(sections) =
        DwarfSections::load(|id| Ok::<_, std::convert::Infallible>(load(id).unwrap_or_default()));
    sections
}

/// Unpacked.
fn dwarf_size(elf: &Elf) -> u64 {
    let dwarf = elf.sections().filter(|section| {
        section
            .name()
            .is_ok_and(|name| name.starts_with(".debug_") && !name.starts_with(".debug_loc"))
    });
    let sizes =
        dwarf.filter_map(|section| Some(section.compressed_file_range().ok()?.uncompressed_size));
    sizes.filter(|size| *size <= LARGEST_PART).sum()
}

/// Makes the reader pass over the units that are known to have none of `addresses`, by giving them
/// no abbreviations. Theirs would take most of the time and memory: 25 MB in the C library.
fn leave_out_others(dwarf: &mut gimli::Dwarf<Slice>, addresses: &[u64]) -> gimli::Result<()> {
    let (mut is_needed, mut headers) = (HashMap::new(), dwarf.debug_aranges.headers());
    while let Some(header) = headers.next()? {
        let mut ranges = header.entries();
        while let Some(gimli::Range { begin, end }) = ranges.next()?.map(|entry| entry.range()) {
            let next = addresses.get(addresses.partition_point(|address| *address < begin));
            *is_needed.entry(header.debug_info_offset()).or_default() |=
                next.is_some_and(|next| *next < end);
        }
    }
    let (mut tables, mut units) = (HashMap::new(), dwarf.units());
    while let Some(unit) = units.next()? {
        let is_needed =
            unit.debug_info_offset().and_then(|offset| is_needed.get(&offset)) != Some(&false);
        *tables.entry(unit.debug_abbrev_offset()).or_insert(false) |= is_needed;
    }
    let empty = Arc::<gimli::Abbreviations>::default();
    for (table, _) in tables.into_iter().filter(|(_, is_needed)| !is_needed) {
        dwarf.abbreviations_cache.set::<Slice>(table, empty.clone());
    }
    Ok(())
}

/// Calls `work` with the DWARF that `elf` has for the sorted `addresses`. If that refers to other
/// units, as after link-time optimisation, it is called again with all of them.
pub fn with_dwarf(
    elf: &Elf,
    supplement: Option<&Elf>,
    addresses: &[u64],
    mut work: impl FnMut(&mut dyn LineTable),
) -> Option<()> {
    // What is parsed of it takes about as much again.
    let size = dwarf_size(elf) + supplement.map_or(0, dwarf_size);
    memory::allows(size.saturating_mul(2)).then_some(())?;
    let (sections, supplement) = (sections(elf), supplement.map(sections));
    for is_whole in [false, true] {
        let mut dwarf = sections
            .borrow_with_sup(supplement.as_ref(), |section| Slice::new(section, LittleEndian));
        if !is_whole && leave_out_others(&mut dwarf, addresses).is_err() {
            continue;
        }
        let context = Context::from_dwarf(dwarf).ok()?;
        let mut table = Dwarf { context: &context, demangled: HashMap::new(), has_failed: false };
        work(&mut table);
        (table.has_failed && memory::allows(size.saturating_mul(4))).then_some(())?;
    }
    None
}

struct Dwarf<'a> {
    context: &'a Context<'a>,
    demangled: HashMap<&'a [u8], String>,
    has_failed: bool,
}

impl LineTable for Dwarf<'_> {
    fn edges(&mut self, Range { start, end }: Range<u64>) -> Vec<u64> {
        let rows = self.context.find_location_range(start, end).into_iter().flatten();
        rows.flat_map(|(address, length, _)| [address.max(start), address.saturating_add(length)])
            .collect()
    }

    fn frames(&mut self, address: u64) -> Option<Vec<SourceFrame>> {
        let frames = self.context.find_frames(address).skip_all_loads();
        self.has_failed |= frames.is_err();
        let mut frames = frames.ok()?;
        let frames = std::iter::from_fn(|| frames.next().ok().flatten()).take(DEEPEST_INLINING);
        let frames = frames.map(|frame| {
            let (file, line) =
                frame.location.map_or((None, None), |location| (location.file, location.line));
            let name = frame.function.map(|function| function.name.slice());
            let name = name.map(|name| {
                self.demangled
                    .entry(name)
                    .or_insert_with(|| demangle(&names::from_bytes(name)))
                    .clone()
            });
            SourceFrame {
                file: file.unwrap_or_default().into(),
                line: line.unwrap_or(0),
                name: name.unwrap_or_default(),
            }
        });
        Some(frames.collect())
    }
}

/// Gives `functions` their lines and `sites` their positions. Returns the lines of the functions.
pub fn add_lines(
    builder: &mut Builder,
    functions: &[u32],
    sites: &[(u32, u64)],
    table: &mut dyn LineTable,
) -> Wanted {
    let mut reader = Reader { table, builder, wanted: Wanted::new() };
    functions.iter().for_each(|function| reader.add_lines(*function as usize));
    // No output shows the text of a caller's line.
    let wanted = std::mem::take(&mut reader.wanted);
    for &(site, address) in sites {
        let object = reader.builder.snapshot.sites[site as usize].place.object;
        reader.builder.snapshot.sites[site as usize].position = reader.position(object, address);
    }
    wanted
}

struct Reader<'a> {
    table: &'a mut dyn LineTable,
    builder: &'a mut Builder,
    wanted: Wanted,
}

impl Reader<'_> {
    fn add_lines(&mut self, index: usize) {
        let function = &self.builder.snapshot.functions[index];
        let (object, start, end) =
            (function.object, function.address, function.address.saturating_add(function.size));
        let edges = self.table.edges(start..end).into_iter();
        let mut lines = Vec::new();
        for address in edges.filter(|edge| (start..end).contains(edge)).collect::<BTreeSet<_>>() {
            lines.push(Line { offset: address - start, position: self.position(object, address) });
        }
        lines.dedup_by_key(|line| line.position);
        self.builder.snapshot.functions[index].lines = lines;
    }

    fn position(&mut self, object: u32, address: u64) -> Option<u32> {
        let (mut caller, mut innermost) = (None, None);
        for SourceFrame { file, line, name } in self.table.frames(address)?.into_iter().rev() {
            let source = self.builder.source(object, &file);
            let inlined = if caller.is_some() { name } else { String::new() };
            caller = Some(self.builder.position(Position { source, line, inlined, caller }));
            innermost = Some((source, line));
        }
        let (source, line) = innermost?;
        self.wanted.entry(source).or_default().insert(line);
        caller
    }
}

/// Reads the wanted lines from inside `root`. `program` is the file that was built from them.
pub fn add_text(builder: &mut Builder, wanted: Wanted, root: &Root, program: &Status) {
    for (source, numbers) in wanted {
        let source = &mut builder.snapshot.sources[source as usize];
        let Some(text) = read_source(Path::new(&source.path), root, program) else { continue };
        let lines = text
            .split(|byte| *byte == b'\n')
            .zip(1..)
            .filter(|(_, number)| numbers.contains(number));
        source.lines.extend(lines.map(|(line, number)| {
            (number, names::from_bytes(line.trim_ascii_end()).chars().take(LONGEST_LINE).collect())
        }));
    }
}

fn read_source(path: &Path, root: &Root, program: &Status) -> Option<Vec<u8>> {
    let file = root.open(path)?;
    let source = file.status()?;
    // Whoever built the program chose the path, and must not get a file that they could not read.
    let readable = source.mode & 0o004 != 0 || source.owner == program.owner;
    // After an edit the line numbers point at other text.
    let current = source.modified <= program.modified;
    let fits = source.length <= LARGEST_SOURCE && source.can_hold(source.length);
    (readable && current && fits).then_some(())?;
    let mut text = vec![0; source.length as usize];
    let (length, _) = file.read(0, &mut text)?;
    (length == text.len()).then_some(text)
}
