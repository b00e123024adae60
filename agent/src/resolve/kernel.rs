//! The running kernel and its modules, from `/proc/kallsyms` and `/proc/kcore`.

mod conceal;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::ReadCache;
use rangemap::RangeMap;

use super::code::{Code, End, Need, Sampled};
use super::contents;
use super::records::KernelCode;
use super::symbols::Symbol;
use crate::names;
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
    /// The start and the name of what has been made since `entries` were read. Removed code has none.
    generated: RangeMap<u64, Option<(u64, String)>>,
    loaded_modules: String,
}

/// The name and the address of each. The other columns change while a module stays.
fn loaded_modules() -> String {
    let listing = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    listing.lines().flat_map(|line| line.split(' ').step_by(5)).collect()
}

fn open_kcore() -> Option<(File, Object)> {
    let parts = ReadCache::new(File::open("/proc/kcore").ok()?);
    let segments = contents::segments(&object::File::parse(&parts).ok()?);
    Some((parts.into_inner(), Object { segments, ..Object::default() }))
}

impl Kernel {
    pub fn load() -> Self {
        let loaded_modules = loaded_modules();
        let kallsyms =
            File::open("/proc/kallsyms").ok().map(|file| BufReader::with_capacity(1 << 16, file));
        Self {
            kcore: open_kcore(),
            loaded_modules,
            ..kallsyms.map_or_else(|| Self::parse(&[][..]), Self::parse)
        }
    }

    pub fn apply(&mut self, KernelCode { addresses, name }: KernelCode) {
        // What /proc/kallsyms hides stays hidden.
        if !self.entries.is_empty() && !addresses.is_empty() {
            self.generated.insert(addresses.clone(), name.map(|name| (addresses.start, name)));
        }
    }

    pub fn may_be_in_module(&self, address: u64) -> bool {
        self.locate(address).is_none_or(|(entry, _)| entry.module != 0)
    }

    pub fn has_other_modules(&self) -> bool {
        !self.entries.is_empty() && loaded_modules() != self.loaded_modules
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
        let mut kernel = Self {
            entries: Vec::new(),
            names: Vec::new(),
            modules,
            kcore: None,
            generated: RangeMap::new(),
            loaded_modules: String::new(),
        };
        let mut line = String::new();
        while kallsyms.read_line(&mut line).is_ok_and(|length| length > 0) {
            kernel.add(&line);
            line.clear();
        }
        kernel.entries.sort_by_key(|entry| (entry.address, entry.rank));
        kernel.entries.dedup_by_key(|entry| entry.address);
        kernel.entries.shrink_to_fit();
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
        self.names.extend_from_slice(if is_code { name.as_bytes() } else { &[] });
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
        self.generated.get(&address).is_none().then_some(())?;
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
        let generated = || Some(self.generated.get(&address)?.as_ref()?.0);
        self.locate(address).map(|(entry, _)| entry.address).or_else(generated)
    }

    fn symbol(&self, address: u64) -> Option<Symbol> {
        if let Some((addresses, Some((start, name)))) = self.generated.get_key_value(&address) {
            return Some(Symbol { addresses: *start..addresses.end, name: name.clone() });
        }
        let (entry, end) = self.locate(address)?;
        let name = &self.names[entry.name.start as usize..entry.name.end as usize];
        Some(Symbol { addresses: entry.address..end, name: names::from_bytes(name) })
    }

    fn object(&self, address: u64) -> (Object, u64) {
        let (path, base) = match self.generated.get(&address) {
            Some(Some((start, _))) => ("[bpf]".into(), *start),
            _ => self.modules[self.locate(address).map_or(0, |(entry, _)| entry.module as usize)]
                .clone(),
        };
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
        read.ok_or("/proc/kcore does not have it")?;
        match ARCHITECTURE {
            Architecture::X86_64 => conceal::conceal(address, bytes),
            // On arm64 only this code has absolute addresses, each spread over several instructions.
            _ if self.object(address).0.path == "[bpf]" => {
                return Err("it would tell where the kernel is");
            }
            _ => {}
        }
        Ok(())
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

    #[test]
    fn a_removed_program_does_not_name_the_next_at_its_address() {
        let mut kernel = Kernel::parse(&b"ffffffffc0000000 t bpf_prog_old\t[bpf]\n"[..]);
        let mut name_after = |name: Option<&str>| {
            let addresses = 0xffff_ffff_c000_0000..0xffff_ffff_c000_0040;
            kernel.apply(KernelCode { addresses, name: name.map(String::from) });
            kernel.symbol(0xffff_ffff_c000_0010).map(|symbol| symbol.name)
        };
        assert_eq!([None, Some("new")].map(&mut name_after), [None, Some("new".into())]);
    }
}
