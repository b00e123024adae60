//! Copies the code that is asked for from one snapshot to another, each part once.

use crate::snapshot::builder::Builder;
use crate::snapshot::{Frame, Function, Line, Place, Position, Snapshot};

/// Each list has, by old index, the new index of what has been copied.
pub struct Copier<'a> {
    from: &'a Snapshot,
    pub to: &'a mut Builder,
    objects: Vec<Option<u32>>,
    functions: Vec<Option<u32>>,
    sources: Vec<Option<u32>>,
    positions: Vec<Option<u32>>,
    sites: Vec<Option<u32>>,
    frames: Vec<Option<u32>>,
}

/// `first` and its callers up to the first that has a copy, outermost first.
fn uncopied(
    first: u32,
    copies: &[Option<u32>],
    caller: impl Fn(usize) -> Option<u32>,
) -> Vec<usize> {
    let chain = std::iter::successors(Some(first as usize), |inner| Some(caller(*inner)? as usize));
    let mut chain: Vec<_> = chain.take_while(|index| copies[*index].is_none()).collect();
    chain.reverse();
    chain
}

impl<'a> Copier<'a> {
    pub fn new(from: &'a Snapshot, to: &'a mut Builder) -> Self {
        Self {
            from,
            to,
            objects: vec![None; from.objects.len()],
            functions: vec![None; from.functions.len()],
            sources: vec![None; from.sources.len()],
            positions: vec![None; from.positions.len()],
            sites: vec![None; from.sites.len()],
            frames: vec![None; from.frames.len()],
        }
    }

    pub fn place(&mut self, Place { object, function, offset }: Place) -> Place {
        let function = function.map(|function| self.function(function));
        Place { object: self.object(object), function, offset }
    }

    fn object(&mut self, index: u32) -> u32 {
        *self.objects[index as usize]
            .get_or_insert_with(|| self.to.object(self.from.objects[index as usize].clone()))
    }

    fn function(&mut self, index: u32) -> u32 {
        if let Some(copy) = self.functions[index as usize] {
            return copy;
        }
        let old = &self.from.functions[index as usize];
        let object = self.object(old.object);
        let copy = self.to.function(Function {
            object,
            name: old.name.clone(),
            address: old.address,
            size: old.size,
            code: old.code.clone(),
            why_no_code: old.why_no_code.clone(),
            ..Function::default()
        });
        let known = &mut self.to.snapshot.functions[copy as usize];
        if known.references.is_empty() {
            known.references.clone_from(&old.references);
        }
        if known.lines.is_empty() {
            let lines = old.lines.iter().map(|&Line { offset, position }| Line {
                offset,
                position: position.and_then(|position| self.position(object, position)),
            });
            self.to.snapshot.functions[copy as usize].lines = lines.collect();
        }
        *self.functions[index as usize].insert(copy)
    }

    /// `object` is the new index of the one that the position is in.
    fn position(&mut self, object: u32, index: u32) -> Option<u32> {
        for index in uncopied(index, &self.positions, |inner| self.from.positions[inner].caller) {
            let old = &self.from.positions[index];
            let file = &self.from.sources[old.source as usize];
            let source = *self.sources[old.source as usize]
                .get_or_insert_with(|| self.to.source(object, &file.path));
            if let Some(text) = file.lines.get(&old.line) {
                let lines = &mut self.to.snapshot.sources[source as usize].lines;
                lines.entry(old.line).or_insert_with(|| text.clone());
            }
            let caller = old.caller.and_then(|caller| self.positions[caller as usize]);
            self.positions[index] =
                Some(self.to.position(Position { source, caller, ..old.clone() }));
        }
        self.positions[index as usize]
    }

    fn site(&mut self, index: u32) -> u32 {
        if let Some(copy) = self.sites[index as usize] {
            return copy;
        }
        let old = self.from.sites[index as usize];
        let place = self.place(old.place);
        let copy = self.to.site(place);
        if self.to.snapshot.sites[copy as usize].position.is_none() {
            self.to.snapshot.sites[copy as usize].position =
                old.position.and_then(|position| self.position(place.object, position));
        }
        *self.sites[index as usize].insert(copy)
    }

    pub fn frame(&mut self, index: u32) -> u32 {
        for index in uncopied(index, &self.frames, |inner| self.from.frames[inner].caller) {
            let Frame { site, caller } = self.from.frames[index];
            let caller = caller.and_then(|caller| self.frames[caller as usize]);
            let site = self.site(site);
            self.frames[index] = Some(self.to.frame(Frame { site, caller }));
        }
        self.frames[index as usize].expect("it was the last of the chain")
    }
}
