//! A function's instructions as people read them, whatever was sampled.

use foldhash::{HashMap, HashSet};

use crate::analysis::disassemble::{decode, texts};
use crate::demangle::demangle;
use crate::snapshot::{BranchKind, Snapshot};

/// Of a name in an instruction, which any number of them can repeat.
const LONGEST_OPERAND: usize = 4096;

#[derive(Default)]
pub struct Instruction {
    pub offset: u64,
    /// `None` where the snapshot has no code.
    pub text: Option<String>,
    pub kind: Option<BranchKind>,
    /// The offset that a direct branch leads to, if that is in the function.
    pub target: Option<u64>,
    pub is_jump_target: bool,
    pub position: Option<u32>,
}

/// What it takes to give an instruction its samples and branches.
pub struct Outline {
    pub offset: u64,
    pub kind: Option<BranchKind>,
}

pub fn outline(listing: &[Instruction]) -> Vec<Outline> {
    listing.iter().map(|&Instruction { offset, kind, .. }| Outline { offset, kind }).collect()
}

fn operand(name: &str) -> String {
    let name = demangle(name);
    match name.len() {
        ..=LONGEST_OPERAND => name,
        _ => format!("{}…", &name[..name.floor_char_boundary(LONGEST_OPERAND)]),
    }
}

/// Where there is no code, each of the `sampled` offsets stands for an instruction. They ascend.
pub fn listing(
    snapshot: &Snapshot,
    function: u32,
    sampled: impl IntoIterator<Item = u64>,
) -> Vec<Instruction> {
    let function = &snapshot.functions[function as usize];
    let at = |offset| {
        let line = function.lines.partition_point(|line| line.offset <= offset).checked_sub(1);
        let position = line.and_then(|line| function.lines[line].position);
        Instruction { offset, position, ..Instruction::default() }
    };
    let architecture = snapshot.objects[function.object as usize].architecture();
    let decoded = decode(architecture, function.address, &function.code);
    if decoded.is_empty() {
        return sampled.into_iter().map(at).collect();
    }
    let distance = |address: u64| address.wrapping_sub(function.address);
    let names: HashMap<_, _> =
        function.references.iter().map(|(at, name)| (*at as u64, operand(name))).collect();
    let name = |address| names.get(&distance(address));
    let targets: HashSet<_> =
        decoded.iter().filter_map(|instruction| instruction.target).map(distance).collect();
    let texts = texts(architecture, function.address, &function.code);
    let instructions = decoded.iter().zip(texts).map(|(instruction, mut text)| {
        if let Some(target) = instruction.target.filter(|_| !text.starts_with(".inst")) {
            text.truncate(text.rfind(' ').map_or(0, |space| space + 1));
            text += &match name(target) {
                _ if distance(target) < function.size => format!("{:#x}", distance(target)),
                Some(name) => name.clone(),
                None => format!("@{target:#x}"),
            };
        } else if let Some(name) = instruction.memory.and_then(name) {
            text = format!("{text}  # {name}");
        }
        Instruction {
            text: Some(text),
            kind: instruction.kind,
            target: instruction.target.map(distance).filter(|target| *target < function.size),
            is_jump_target: targets.contains(&instruction.offset),
            ..at(instruction.offset)
        }
    });
    instructions.collect()
}
