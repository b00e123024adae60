//! Puts the functions of an object into the snapshot, whether it is a file or the kernel.

use std::collections::HashSet;
use std::iter::repeat_n;

use foldhash::HashMap;

use super::symbols::Symbol;
use crate::analysis::disassemble::{Instruction, instructions};
use crate::cgroup::memory;
use crate::demangle::demangle;
use crate::snapshot::builder::Builder;
use crate::snapshot::{Function, Object, Place};

const LARGEST_FUNCTION: u64 = 4 << 20;

/// Something that holds functions.
pub trait Code {
    /// The start of the function that holds `address`. This is asked for every sample.
    fn start(&self, address: u64) -> Option<u64>;
    fn symbol(&self, address: u64) -> Option<Symbol>;
    /// The object at `address`, and the address from which the snapshot counts in it.
    fn object(&self, address: u64) -> (Object, u64);
    /// An error says why the bytes cannot be had.
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), &'static str>;
    /// The function whose address is stored at `address`.
    fn pointee(&self, _address: u64) -> Option<String> {
        None
    }
    /// Names are quickest to read in the order of this number.
    fn name_order(&self, _address: u64) -> Option<u32> {
        None
    }
    /// Gives the functions their source lines, and the sites, each with its address, their positions.
    fn add_lines(&self, _builder: &mut Builder, _functions: &[u32], _sites: &[(u32, u64)]) {}
}

/// What is wanted of an address.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Need {
    /// It is in a stack. Most callers are never sampled, so their code is not kept.
    Site,
    Code,
    /// The code, and the instruction there decoded.
    Instruction,
}

/// A place that a sample or a branch has, and the instruction there if it was asked for.
#[derive(Clone, Copy)]
pub struct End {
    pub place: Place,
    /// Decoded as if at the address 0, so that its target is a distance.
    pub instruction: Option<Instruction>,
}

impl End {
    pub fn in_object(object: u32, offset: u64) -> Self {
        Self { place: Place { object, function: None, offset }, instruction: None }
    }

    pub fn unnamed(builder: &mut Builder, path: &str, why: &str, offset: u64) -> Self {
        Self::in_object(
            builder.object(Object {
                path: path.into(),
                why_unnamed: why.into(),
                ..Object::default()
            }),
            offset,
        )
    }
}

/// An object, and those of its functions that have been sampled.
pub struct Sampled<C> {
    pub code: C,
    /// The index in the snapshot, and whether its code was needed, by start address.
    functions: HashMap<u64, (u32, bool)>,
    /// The address of each site.
    sites: HashMap<u32, u64>,
}

impl<C: Code> Sampled<C> {
    pub fn new(code: C) -> Self {
        Self { code, functions: HashMap::default(), sites: HashMap::default() }
    }

    /// `offset` stands for the place if no function is known at `address`.
    pub fn end(
        &mut self,
        builder: &mut Builder,
        address: Option<u64>,
        offset: u64,
        need: Need,
    ) -> End {
        let unnamed = |builder: &mut Builder, code: &C| {
            End::in_object(builder.object(code.object(address.unwrap_or(0)).0), offset).place
        };
        let place = address
            .and_then(|address| self.place(builder, address, need != Need::Site))
            .unwrap_or_else(|| unnamed(builder, &self.code));
        self.sites.extend(
            address.filter(|_| need == Need::Site).map(|address| (builder.site(place), address)),
        );
        let instruction = address.filter(|_| need == Need::Instruction).and_then(|address| {
            // The longest instruction of x86.
            let mut bytes = [0; 15];
            self.code.read(address, &mut bytes).ok()?;
            instructions(builder.snapshot.objects[place.object as usize].architecture(), 0, &bytes)
                .next()
        });
        End { place, instruction }
    }

    fn place(&mut self, builder: &mut Builder, address: u64, needs_code: bool) -> Option<Place> {
        let start = self.code.start(address)?;
        let index = match self.functions.get(&start) {
            Some(&(index, has_code)) if has_code || !needs_code => index,
            _ => {
                let index = self.add(builder, self.code.symbol(address)?, needs_code);
                self.functions.insert(start, (index, needs_code));
                index
            }
        };
        let object = builder.snapshot.functions[index as usize].object;
        Some(Place { object, function: Some(index), offset: address - start })
    }

    fn add(
        &self,
        builder: &mut Builder,
        Symbol { addresses, name }: Symbol,
        needs_code: bool,
    ) -> u32 {
        let (object, base) = self.code.object(addresses.start);
        let size = addresses.end - addresses.start;
        let code = if !needs_code {
            Ok(Vec::new())
        } else if size > LARGEST_FUNCTION {
            Err("the function is larger than the limit of 4 MiB")
        } else {
            let mut code = vec![0; size as usize];
            self.code.read(addresses.start, &mut code).map(|()| code)
        };
        let object = builder.object(object);
        builder.function(Function {
            object,
            name: demangle(&name),
            address: addresses.start - base,
            size,
            why_no_code: code.as_ref().err().copied().unwrap_or_default().into(),
            code: code.unwrap_or_default(),
            ..Function::default()
        })
    }

    /// For a new builder, in which the old indices mean nothing.
    pub fn forget(&mut self) {
        (self.functions, self.sites) = Default::default();
    }

    /// For a function that has been replaced.
    pub fn forget_at(&mut self, start: u64) {
        self.functions.remove(&start);
    }

    pub fn functions(&self) -> impl Iterator<Item = u32> {
        self.functions.values().map(|(index, _)| *index)
    }

    /// Gives the chosen functions their source lines, and the names of what they refer to.
    pub fn describe(&self, builder: &mut Builder, chosen: &HashSet<u32>) {
        let wanted = self.functions.iter().filter(|(_, (_, has_code))| *has_code);
        let wanted = wanted.map(|(start, (index, _))| (*index, *start));
        let mut wanted = Vec::from_iter(wanted.filter(|(index, _)| chosen.contains(index)));
        // The snapshot is the same each time.
        wanted.sort_unstable();
        self.add_references(builder, &wanted);
        let described = wanted
            .iter()
            .map(|(index, _)| *index)
            .filter(|index| builder.snapshot.functions[*index as usize].lines.is_empty());
        let described = if memory::allows(0) { described.collect() } else { Vec::new() };
        let mut sites: Vec<_> =
            self.sites.iter().map(|(site, address)| (*site, *address)).collect();
        sites.retain(|(site, _)| builder.snapshot.sites[*site as usize].position.is_none());
        if !described.is_empty() || !sites.is_empty() {
            sites.sort_unstable();
            self.code.add_lines(builder, &described, &sites);
        }
    }

    /// `functions` has the index and the start of each.
    fn add_references(&self, builder: &mut Builder, functions: &[(u32, u64)]) {
        let (mut all, mut own) = (Vec::new(), Vec::new());
        for &(index, start) in functions.chunks(32).take_while(|_| memory::allows(0)).flatten() {
            let function = &builder.snapshot.functions[index as usize];
            let architecture = builder.snapshot.objects[function.object as usize].architecture();
            instructions(architecture, start, &function.code)
                .filter_map(|instruction| instruction.target.or(instruction.memory))
                .filter(|address| address.wrapping_sub(start) >= function.size)
                .for_each(|address| own.push(address));
            own.sort_unstable();
            own.dedup();
            all.extend(own.drain(..).map(|address| {
                (self.code.name_order(address), address, index, address.wrapping_sub(start) as i64)
            }));
        }
        all.sort_unstable();
        let affordable = all.chunks(4096).take_while(|_| memory::allows(0));
        for uses in affordable.flat_map(|chunk| chunk.chunk_by(|a, b| a.1 == b.1)) {
            let Some(name) = self.name(uses[0].1) else { continue };
            for (&(.., index, distance), name) in uses.iter().zip(repeat_n(name, uses.len())) {
                builder.snapshot.functions[index as usize].references.insert(distance, name);
            }
        }
    }

    fn name(&self, address: u64) -> Option<String> {
        let Some(Symbol { addresses, name }) = self.code.symbol(address) else {
            return self.code.pointee(address);
        };
        Some(if address == addresses.start {
            name
        } else {
            format!("{name}+{:#x}", address - addresses.start)
        })
    }
}
