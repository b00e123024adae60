//! A program or a shared library.

use std::cell::OnceCell;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use object::Object as _;

use super::code::{Code, End, Need, Sampled};
use super::contents::{self, Contents, Parts};
use super::go::{Go, GoFrame};
use super::kernel::ARCHITECTURE;
use super::lines::LineTable;
use super::linkage::{self, Linkage, Slot};
use super::root::Root;
use super::symbols::{Symbol, Symbols};
use super::unwind::Rule;
use super::unwind::table::Table;
use super::{debug, lines, mini};
use crate::names;
use crate::snapshot::builder::Builder;
use crate::snapshot::{Architecture, FileOffset, Object};

/// Unwind rules that one file remembers.
const MOST_RULES: usize = 1 << 16;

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
    unwinding: OnceCell<Option<Table>>,
    /// Most addresses share a few.
    rules: HashSet<Rc<Rule>>,
    rule_at: HashMap<u64, Rc<Rule>>,
}

impl Binary {
    pub fn new(contents: Rc<Contents>, path: PathBuf, root: Rc<Root>) -> Self {
        Self {
            contents,
            root,
            path,
            parsed: OnceCell::new(),
            linkage: OnceCell::new(),
            unwinding: OnceCell::new(),
            rules: HashSet::default(),
            rule_at: HashMap::default(),
        }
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
            .map(|debug| Symbols::new(&Parts::new(debug)))
            .filter(|symbols| !symbols.is_stripped());
        let packed = fuller.is_none().then(|| mini::unpack(&elf)).flatten();
        let symbols = fuller.unwrap_or_else(|| Symbols::new(&parts).with_packed(packed));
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

    /// How to step to the caller from the instruction at `offset`.
    pub fn rule(&mut self, offset: FileOffset) -> Rc<Rule> {
        if let Some(known) = self.rule_at.get(&offset.0) {
            return known.clone();
        }
        if self.rule_at.len() >= MOST_RULES {
            (self.rules, self.rule_at) = Default::default();
        }
        let rule = Rc::new(self.find_rule(offset).unwrap_or_else(Rule::stuck));
        self.rules.insert(rule.clone());
        let rule = self.rules.get(&rule).cloned().unwrap_or(rule);
        self.rule_at.insert(offset.0, rule.clone());
        rule
    }

    fn find_rule(&self, offset: FileOffset) -> Option<Rule> {
        let parsed = self.parsed().filter(|parsed| parsed.object.architecture() == ARCHITECTURE)?;
        let address = parsed.object.address(offset)?;
        if let Some(GoFrame { size, is_top, writes_sp }) =
            parsed.go.as_ref().and_then(|go| go.frame(address))
        {
            return Some(if is_top { Rule::root() } else { Rule::go(size, writes_sp) });
        }
        let read = |address, bytes: &mut [u8]| self.read(address, bytes).ok();
        let table = self.unwinding.get_or_init(|| Table::new(&Parts::new(&self.contents).elf()?));
        let stub = || parsed.plt.iter().any(|plt| plt.contains(&address)).then(|| Rule::plain(0));
        let rule =
            Rule::arm64_signal(address, read).or_else(|| table.as_ref()?.rule(address, read));
        Some(rule.or_else(stub).unwrap_or_else(Rule::frame_pointer))
    }

    fn stub(&self, address: u64) -> Option<(Range<u64>, u64)> {
        self.parsed()?.plt.iter().find(|plt| plt.contains(&address))?;
        self.linkage()?.stub(address)
    }
}

impl Sampled<Binary> {
    pub fn at_offset(&mut self, builder: &mut Builder, offset: FileOffset, need: Need) -> End {
        let address = self.code.parsed().and_then(|parsed| parsed.object.address(offset));
        self.end(builder, address, offset.0, need)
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

    fn name_order(&self, address: u64) -> Option<u32> {
        let symbols = &self.parsed()?.symbols;
        symbols.name_offset(address).or_else(|| match self.linkage()?.slot(address)? {
            Slot::Address(address) => symbols.name_offset(*address),
            Slot::Import(_) => None,
        })
    }

    fn add_lines(&self, builder: &mut Builder, functions: &[u32], sites: &[(u32, u64)]) {
        let Some(Parsed { go, debug, .. }) = self.parsed() else { return };
        // Go's tables cost a few reads, and its DWARF would have to be unpacked whole.
        let is_go = |address| go.as_ref().is_some_and(|go| go.start(address).is_some());
        let (go_functions, functions): (Vec<_>, Vec<_>) = functions
            .iter()
            .partition(|index| is_go(builder.snapshot.functions[**index as usize].address));
        let (go_sites, sites): (Vec<_>, Vec<_>) =
            sites.iter().partition(|(_, address)| is_go(*address));
        let starts =
            functions.iter().map(|index: &u32| builder.snapshot.functions[*index as usize].address);
        let mut addresses: Vec<_> =
            starts.chain(sites.iter().map(|(_, address)| *address)).collect();
        addresses.sort_unstable();
        let mut add = |functions: &[u32], sites: &[_], table: &mut dyn LineTable| {
            let wanted = lines::add_lines(builder, functions, sites, table);
            lines::add_text(builder, wanted, &self.root, &self.contents.metadata);
        };
        go.iter().for_each(|go| add(&go_functions, &go_sites, &mut go.lines()));
        let Some(parts) = debug.as_ref().filter(|_| !addresses.is_empty()).map(Parts::new) else {
            return;
        };
        let Some(elf) = parts.elf() else { return };
        let supplement = debug::supplement(&elf, &self.root).as_ref().map(Parts::new);
        let supplement = supplement.as_ref().and_then(Parts::elf);
        lines::with_dwarf(&elf, supplement.as_ref(), &addresses, |table| {
            add(&functions, &sites, table)
        });
    }
}
