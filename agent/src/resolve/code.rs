//! Puts the functions of an object into the snapshot, whether it is a file or the kernel.

use std::collections::HashMap;

use super::symbols::Symbol;
use crate::analysis::disassemble::decode;
use crate::snapshot::builder::Builder;
use crate::snapshot::{Function, Object};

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
    /// Gives the functions their source lines.
    fn add_lines(&self, _builder: &mut Builder, _functions: &[u32]) {}
}

/// Where a sample is, in the snapshot's terms.
#[derive(Clone, Copy)]
pub struct Place {
    pub object: u32,
    pub function: Option<u32>,
    pub offset: u64,
}

/// An object, and those of its functions that have been sampled.
pub struct Sampled<C> {
    pub code: C,
    /// The index in the snapshot, by start address.
    functions: HashMap<u64, u32>,
}

impl<C: Code> Sampled<C> {
    pub fn new(code: C) -> Self {
        Self { code, functions: HashMap::new() }
    }

    /// `None` if no function is known there.
    pub fn place(&mut self, builder: &mut Builder, address: u64) -> Option<Place> {
        let start = self.code.start(address)?;
        let index = match self.functions.get(&start) {
            Some(index) => *index,
            None => {
                let index = self.add(builder, self.code.symbol(address)?);
                *self.functions.entry(start).or_insert(index)
            }
        };
        let object = builder.snapshot.functions[index as usize].object;
        Some(Place { object, function: Some(index), offset: address - start })
    }

    fn add(&self, builder: &mut Builder, Symbol { addresses, name }: Symbol) -> u32 {
        let (object, base) = self.code.object(addresses.start);
        let size = addresses.end - addresses.start;
        let code = if size > LARGEST_FUNCTION {
            Err("the function is larger than the limit of 4 MiB")
        } else {
            let mut code = vec![0; size as usize];
            self.code.read(addresses.start, &mut code).map(|()| code)
        };
        let object = builder.object(object);
        builder.function(Function {
            object,
            name,
            address: addresses.start - base,
            size,
            why_no_code: code.as_ref().err().copied().unwrap_or_default().into(),
            code: code.unwrap_or_default(),
            ..Function::default()
        })
    }

    pub fn functions(&self) -> impl Iterator<Item = u32> {
        self.functions.values().copied()
    }

    /// Gives the chosen functions their source lines, and the names of what they refer to.
    pub fn describe(&self, builder: &mut Builder, chosen: impl Fn(u32) -> bool) {
        let mut described = Vec::new();
        let mut names = HashMap::new();
        for (&start, &index) in self.functions.iter().filter(|(_, index)| chosen(**index)) {
            let function = &mut builder.snapshot.functions[index as usize];
            let architecture = builder.snapshot.objects[function.object as usize].architecture();
            let mut references = Vec::new();
            for instruction in decode(architecture, start, &function.code) {
                let outside = |target: &u64| target.wrapping_sub(start) >= function.size;
                let Some(address) = instruction.target.or(instruction.memory).filter(outside)
                else {
                    continue;
                };
                let name = names.entry(address).or_insert_with(|| self.name(address));
                references
                    .extend(name.clone().map(|name| (address.wrapping_sub(start) as i64, name)));
            }
            function.references.extend(references);
            if function.lines.is_empty() {
                described.push(index);
            }
        }
        if !described.is_empty() {
            described.sort_unstable();
            self.code.add_lines(builder, &described);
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
