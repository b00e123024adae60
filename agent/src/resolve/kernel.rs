//! The running kernel and its modules, from `/proc/kallsyms` and `/proc/kcore`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::ReadCache;

use super::code::{Code, End, Need, Sampled};
use super::contents;
use super::demangle::demangle;
use super::symbols::Symbol;
use crate::snapshot::builder::Builder;
use crate::snapshot::{Architecture, FileOffset, Object};

pub const ARCHITECTURE: Architecture =
    if cfg!(target_arch = "aarch64") { Architecture::Arm64 } else { Architecture::X86_64 };
/// kallsyms gives no sizes. An address further than this from a symbol is in code that it omits.
const LARGEST_FUNCTION: u64 = 128 << 10;
const PAGE: u64 = 4096;

struct Entry {
    address: u64,
    /// In `Kernel::names`. Empty for data, which only ends the function before it.
    name: Range<u32>,
    /// In `Kernel::modules`.
    module: u32,
    /// Lower for the better of two names.
    rank: u32,
}

pub struct Kernel {
    entries: Vec<Entry>,
    names: Vec<u8>,
    /// Each name with its lowest address. The first is the kernel itself.
    modules: Vec<(String, u64)>,
    kcore: Option<(File, Object)>,
}

fn open_kcore() -> Option<(File, Object)> {
    let parts = ReadCache::new(File::open("/proc/kcore").ok()?);
    let segments = contents::segments(&object::File::parse(&parts).ok()?);
    Some((parts.into_inner(), Object { segments, ..Object::default() }))
}

impl Kernel {
    pub fn load() -> Self {
        let kallsyms =
            File::open("/proc/kallsyms").ok().map(|file| BufReader::with_capacity(1 << 16, file));
        Self { kcore: open_kcore(), ..kallsyms.map_or_else(|| Self::parse(&[][..]), Self::parse) }
    }

    /// The address of one of its functions, unless they are hidden.
    pub fn some_function(&self) -> Option<u64> {
        self.entries.iter().find(|entry| !entry.name.is_empty()).map(|entry| entry.address)
    }

    pub fn has_code_at(&self, address: u64) -> bool {
        self.read(address, &mut [0; 4]).is_ok()
    }

    fn parse(mut kallsyms: impl BufRead) -> Self {
        let modules = vec![("[kernel]".into(), u64::MAX)];
        let mut kernel = Self { entries: Vec::new(), names: Vec::new(), modules, kcore: None };
        let mut line = String::new();
        while kallsyms.read_line(&mut line).is_ok_and(|length| length > 0) {
            kernel.add(&line);
            line.clear();
        }
        kernel.entries.sort_by_key(|entry| (entry.address, entry.rank));
        kernel.entries.dedup_by_key(|entry| entry.address);
        kernel
    }

    fn add(&mut self, line: &str) -> Option<()> {
        let mut fields = line.split_ascii_whitespace();
        // Hidden addresses are all 0.
        let address =
            u64::from_str_radix(fields.next()?, 16).ok().filter(|address| *address >> 63 == 1)?;
        let (kind, name, module) =
            (fields.next()?, fields.next()?, fields.next().unwrap_or("[kernel]"));
        let module =
            self.modules.iter().rposition(|(known, _)| known == module).unwrap_or_else(|| {
                self.modules.push((module.into(), address));
                self.modules.len() - 1
            });
        self.modules[module].1 = self.modules[module].1.min(address);
        let is_code =
            matches!(kind, "T" | "t" | "W" | "w") && !matches!(name, "_etext" | "_einittext");
        let start = self.names.len() as u32;
        self.names.extend(name.bytes().filter(|_| is_code));
        let underscores = name.bytes().take_while(|byte| *byte == b'_').count() as u32;
        let marks_section = name.ends_with("_text_start")
            || name.ends_with("_text_end")
            || name.ends_with("_stext");
        let rank = u32::from(!is_code) << 16
            | u32::from(marks_section) << 12
            | u32::from(kind != "T") << 8
            | underscores;
        self.entries.push(Entry {
            address,
            name: start..self.names.len() as u32,
            module: module as u32,
            rank,
        });
        Some(())
    }

    fn locate(&self, address: u64) -> Option<(&Entry, u64)> {
        let after = self.entries.partition_point(|entry| entry.address <= address);
        let entry =
            self.entries.get(after.checked_sub(1)?).filter(|entry| !entry.name.is_empty())?;
        // Whatever follows the last function of a module begins on another page.
        let end = match self.entries.get(after) {
            Some(next)
                if next.module == entry.module
                    && next.address - entry.address <= LARGEST_FUNCTION =>
            {
                next.address
            }
            next => (entry.address | (PAGE - 1))
                .saturating_add(1)
                .min(next.map_or(u64::MAX, |next| next.address)),
        };
        (address < end).then_some((entry, end))
    }
}

impl Sampled<Kernel> {
    /// An address without a symbol has the offset 0: its own would tell where the kernel is.
    pub fn in_kernel(&mut self, builder: &mut Builder, address: u64, need: Need) -> End {
        self.end(builder, Some(address), 0, need)
    }
}

impl Code for Kernel {
    fn start(&self, address: u64) -> Option<u64> {
        Some(self.locate(address)?.0.address)
    }

    fn symbol(&self, address: u64) -> Option<Symbol> {
        let (entry, end) = self.locate(address)?;
        let name = &self.names[entry.name.start as usize..entry.name.end as usize];
        Some(Symbol { addresses: entry.address..end, name: demangle(name) })
    }

    fn object(&self, address: u64) -> (Object, u64) {
        let (path, base) = self.modules
            [self.locate(address).map_or(0, |(entry, _)| entry.module as usize)]
        .clone();
        let why_unnamed = match self.entries.is_empty() {
            true => {
                "/proc/kallsyms hides its addresses: kernel.kptr_restrict is 2, or CAP_SYSLOG is missing"
            }
            false => "the address is not in /proc/kallsyms",
        };
        let architecture = ARCHITECTURE.into();
        (
            Object {
                path,
                architecture,
                why_unnamed: why_unnamed.into(),
                is_kernel: true,
                ..Object::default()
            },
            base,
        )
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), &'static str> {
        let (kcore, segments) =
            self.kcore.as_ref().ok_or("/proc/kcore is missing or cannot be read")?;
        let read = segments
            .offset(address)
            .and_then(|FileOffset(offset)| kcore.read_exact_at(bytes, offset).ok());
        read.ok_or("/proc/kcore does not have it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_inside_a_known_function_get_its_name() {
        let kernel = Kernel::parse(
            &b"ffffffff81000000 T _stext\nffffffff81000000 t first\nffffffff81000100 T second\n\
               ffffffff81000200 T _etext\nffffffffc0000000 t in_module\t[xfs]\n"[..],
        );
        let name = |address| kernel.symbol(address).map(|symbol| symbol.name);
        assert_eq!(name(0xffff_ffff_8100_00ff).as_deref(), Some("first"));
        assert_eq!(name(0xffff_ffff_8100_0100).as_deref(), Some("second"));
        assert_eq!(name(0xffff_ffff_8100_0200), None);
        assert_eq!(name(0xffff_ffff_c000_0010).as_deref(), Some("in_module"));
        assert_eq!(kernel.object(0xffff_ffff_c000_0010).0.path, "[xfs]");
        assert_eq!(name(0xffff_ffff_c000_1000), None);
    }
}
