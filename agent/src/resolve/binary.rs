//! A program or a shared library.

use std::cell::OnceCell;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use object::Object as _;

use super::code::{Code, End, Sampled};
use super::contents::{self, Contents, Parts};
use super::go::{Go, GoFrame};
use super::lines::LineTable;
use super::linkage::{self, Linkage, Slot};
use super::root::Root;
use super::symbols::{Symbol, Symbols};
use super::{debug, lines, mini};
use crate::names;
use crate::snapshot::builder::Builder;
use crate::snapshot::{Architecture, FileOffset, Object};

struct Parsed {
    object: Object,
    plt: Vec<Range<u64>>,
    symbols: Symbols,
    go: Option<Go>,
    /// The file that has the DWARF.
    debug: Option<Rc<Contents>>,
}

impl Parsed {
    /// A Go program's own tables stand in for the symbols that were stripped from it.
    fn stripped_go(&self) -> Option<&Go> {
        self.go.as_ref().filter(|_| self.symbols.is_stripped())
    }
}

pub struct Binary {
    pub contents: Rc<Contents>,
    pub root: Rc<Root>,
    path: PathBuf,
    /// Most files that a process maps never get a sample.
    parsed: OnceCell<Option<Parsed>>,
    linkage: OnceCell<Linkage>,
}

impl Binary {
    pub fn new(contents: Rc<Contents>, path: PathBuf, root: Rc<Root>) -> Self {
        Self { contents, root, path, parsed: OnceCell::new(), linkage: OnceCell::new() }
    }

    fn bare_object(&self, why_unnamed: &str) -> Object {
        let path = names::from_bytes(self.path.as_os_str().as_bytes());
        Object { path, why_unnamed: why_unnamed.into(), ..Object::default() }
    }

    fn parse(&self) -> Option<Parsed> {
        let parts = Parts::new(&self.contents);
        let elf = parts.elf()?;
        let architecture = match elf.architecture() {
            object::Architecture::X86_64 | object::Architecture::X86_64_X32 => Architecture::X86_64,
            object::Architecture::I386 => Architecture::X86,
            object::Architecture::Aarch64 => Architecture::Arm64,
            _ => Architecture::Other,
        };
        let (segments, plt, build_id) =
            (contents::segments(&elf), linkage::plt_sections(&elf), debug::build_id(&elf));
        let debug = match lines::has_dwarf(&elf) {
            true => Some(self.contents.clone()),
            false => debug::separate(&elf, &self.path, &self.root),
        };
        let go = Go::new(&elf, &self.contents);
        let fuller = debug.as_ref().filter(|_| elf.symbols().next().is_none());
        let fuller = fuller
            .map(|debug| Symbols::new(Parts::new(debug)))
            .filter(|symbols| !symbols.is_stripped());
        let packed = fuller.is_none().then(|| mini::unpack(&elf)).flatten();
        let symbols = fuller.unwrap_or_else(|| Symbols::new(parts).with_packed(packed));
        let why_unnamed = match symbols.is_stripped() {
            true => "it is stripped, and its debug symbols are not installed",
            false => "no symbol covers the address",
        };
        let fingerprint = if build_id.is_empty() { self.contents.fingerprint() } else { 0 };
        let object = Object {
            build_id,
            fingerprint,
            segments,
            architecture: architecture.into(),
            ..self.bare_object(why_unnamed)
        };
        Some(Parsed { object, plt, symbols, go, debug })
    }

    fn parsed(&self) -> Option<&Parsed> {
        self.parsed.get_or_init(|| self.parse()).as_ref()
    }

    fn linkage(&self) -> Option<&Linkage> {
        let architecture = self.parsed()?.object.architecture();
        let read = || Parts::new(&self.contents).elf().map(|elf| Linkage::new(&elf, architecture));
        Some(self.linkage.get_or_init(|| read().unwrap_or_default()))
    }

    /// `None` outside Go code.
    pub fn go_frame(&self, address: u64) -> Option<GoFrame> {
        self.parsed()?.go.as_ref()?.frame(address)
    }

    fn stub(&self, address: u64) -> Option<(Range<u64>, u64)> {
        self.parsed()?.plt.iter().find(|plt| plt.contains(&address))?;
        self.linkage()?.stub(address)
    }
}

impl Sampled<Binary> {
    pub fn at_offset(
        &mut self,
        builder: &mut Builder,
        offset: FileOffset,
        wants_instruction: bool,
    ) -> End {
        let address = self.code.parsed().and_then(|parsed| parsed.object.address(offset));
        self.end(builder, address, offset.0, wants_instruction)
    }
}

impl Code for Binary {
    fn start(&self, address: u64) -> Option<u64> {
        self.stub(address)
            .map(|(stub, _)| stub.start)
            .or_else(|| self.parsed()?.stripped_go()?.start(address))
            .or_else(|| self.parsed()?.symbols.start(address))
    }

    fn symbol(&self, address: u64) -> Option<Symbol> {
        match self.stub(address) {
            Some((addresses, slot)) => {
                Some(Symbol { addresses, name: format!("{}@plt", self.pointee(slot)?) })
            }
            None => match self.parsed()?.stripped_go().filter(|go| go.start(address).is_some()) {
                Some(go) => go.symbol(address),
                None => self.parsed()?.symbols.find(address),
            },
        }
    }

    fn object(&self, _address: u64) -> (Object, u64) {
        let object = match self.parsed() {
            _ if let Some(why) = self.contents.why_unreadable() => self.bare_object(why),
            Some(parsed) => parsed.object.clone(),
            None => {
                self.bare_object("it is not an ELF file, or it has a table of more than 512 MiB")
            }
        };
        (object, 0)
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), &'static str> {
        let offset = self.parsed().and_then(|parsed| parsed.object.offset(address));
        offset
            .and_then(|FileOffset(offset)| self.contents.read(offset, bytes))
            .ok_or("the file could not be read")
    }

    fn pointee(&self, address: u64) -> Option<String> {
        match self.linkage()?.slot(address)? {
            Slot::Import(name) => Some(name.clone()),
            Slot::Address(address) => {
                let symbol = self.parsed()?.symbols.find(*address)?;
                (symbol.addresses.start == *address).then_some(symbol.name)
            }
        }
    }

    fn add_lines(&self, builder: &mut Builder, functions: &[u32]) {
        let Some(Parsed { go, debug, .. }) = self.parsed() else { return };
        // Go's tables cost a few reads, and its DWARF would have to be unpacked whole.
        let (in_go, others): (Vec<_>, Vec<_>) = functions.iter().partition(|index| {
            let address = builder.snapshot.functions[**index as usize].address;
            go.as_ref().is_some_and(|go| go.start(address).is_some())
        });
        let mut add = |functions: &[u32], table: &mut dyn LineTable| {
            let wanted = lines::add_lines(builder, functions, table);
            lines::add_text(builder, wanted, &self.root, &self.contents.metadata);
        };
        go.iter().for_each(|go| add(&in_go, &mut go.lines()));
        let Some(parts) = debug.as_ref().filter(|_| !others.is_empty()).map(Parts::new) else {
            return;
        };
        let Some(elf) = parts.elf() else { return };
        let supplement = debug::supplement(&elf, &self.root).as_ref().map(Parts::new);
        let supplement = supplement.as_ref().and_then(Parts::elf);
        lines::with_dwarf(&elf, supplement.as_ref(), |table| add(&others, table));
    }
}
