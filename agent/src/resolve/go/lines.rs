//! Files, lines and inlined calls from a Go program's tables.

use std::collections::HashMap;
use std::ops::Range;

use super::module::Version;
use super::{Function, Go, Values};
use crate::resolve::lines::{DEEPEST_INLINING, LineTable, SourceFrame};

/// The table of values that gives a node of the inlining tree, and the function data that is the tree.
const INLINING_INDEX: u32 = 2;
const INLINING_TREE: u32 = 3;

struct Decoded {
    function: Function,
    files: Values,
    lines: Values,
    nodes: Values,
    tree: Option<u64>,
}

pub struct Lines<'a> {
    go: &'a Go,
    /// The function that was asked about last.
    decoded: Option<Decoded>,
    /// By their index in the table of units.
    files: HashMap<u32, String>,
    /// By the address of a node: the function that was inlined, and the offset of its call.
    calls: HashMap<u64, Option<(String, u32)>>,
}

impl Go {
    pub fn lines(&self) -> Lines<'_> {
        Lines { go: self, decoded: None, files: HashMap::new(), calls: HashMap::new() }
    }

    fn decode(&self, address: u64) -> Option<Decoded> {
        let function = self.function(address)?;
        let [tables, data] = function.lengths;
        let element = |index: u64| {
            self.image.numbers(function.arrays.wrapping_add(4 * index)).map(|[offset]| offset)
        };
        let nodes = (INLINING_INDEX < tables).then(|| element(INLINING_INDEX.into())).flatten();
        let tree = (INLINING_TREE < data)
            .then(|| element(u64::from(tables) + u64::from(INLINING_TREE)))
            .flatten()
            .filter(|offset| *offset != u32::MAX);
        Some(Decoded {
            files: self.values(&function, function.files)?,
            lines: self.values(&function, function.lines)?,
            nodes: nodes.and_then(|table| self.values(&function, table)).unwrap_or_default(),
            tree: self.module.function_data.zip(tree).map(|(all, it)| all.wrapping_add(it.into())),
            function,
        })
    }

    fn file(&self, index: u32) -> Option<String> {
        let [name] = self.image.numbers(self.module.units.wrapping_add(4 * u64::from(index)))?;
        self.image.text(self.module.files, name)
    }

    /// The size of the runtime's `inlinedCall`, and where it has the name and the call's offset.
    fn node_layout(&self) -> (u64, u64) {
        if self.module.version == Version::Go118 { (20, 12) } else { (16, 4) }
    }
}

impl Lines<'_> {
    fn go_to(&mut self, address: u64) -> Option<&Decoded> {
        if !self.decoded.as_ref().is_some_and(|it| it.function.addresses.contains(&address)) {
            self.decoded = self.go.decode(address);
        }
        self.decoded.as_ref()
    }
}

impl LineTable for Lines<'_> {
    fn edges(&mut self, addresses: Range<u64>) -> Vec<u64> {
        let Some(Decoded { files, lines, nodes, .. }) = self.go_to(addresses.start) else {
            return Vec::new();
        };
        let ends = [files, lines, nodes].into_iter().flat_map(|values| &values.0);
        ends.map(|(end, _)| *end).chain([addresses.start]).collect()
    }

    fn frames(&mut self, mut address: u64) -> Option<Vec<SourceFrame>> {
        self.go_to(address)?;
        let (go, Decoded { function, files, lines, nodes, tree }) =
            (self.go, self.decoded.as_ref()?);
        let mut frames = Vec::new();
        while frames.len() < DEEPEST_INLINING {
            let file = function.unit.checked_add(files.at(address)?)?;
            let file = self.files.entry(file).or_insert_with(|| go.file(file).unwrap_or_default());
            let frame =
                SourceFrame { file: file.clone(), line: lines.at(address)?, name: String::new() };
            let Some(node) = nodes.at(address) else {
                frames.push(frame);
                break;
            };
            let (size, field) = go.node_layout();
            let node = (*tree)?.wrapping_add(u64::from(node) * size + field);
            let call = self.calls.entry(node).or_insert_with(|| {
                let [name, call] = go.image.numbers(node)?;
                Some((go.image.text(go.module.names, name)?, call))
            });
            let (name, call) = call.clone()?;
            frames.push(SourceFrame { name, ..frame });
            address = function.addresses.start.wrapping_add(call.into());
        }
        Some(frames)
    }
}
