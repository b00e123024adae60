//! Steps from a function to its caller, in a copy of a stack. Values in, values out.
//!
//! framehop would do most of it, but it follows only the stack and frame pointers and reads no
//! memory in an expression, which signal frames, realigned stacks and the dynamic linker need.

mod rule;
pub mod table;

use agent_common::stacks::{Head, Summary, register};

pub use self::rule::Rule;
use self::rule::{FP, PC, SP, X86};

/// What a program copied for one sample.
pub trait Captured {
    fn summary(&self) -> &Summary;
    fn head(&self) -> Head;
    /// `None` outside the copy of the stack.
    fn word(&self, address: u64) -> Option<u64>;
}

/// By DWARF's numbers. On arm64 the program counter follows the stack pointer.
type Registers = [Option<u64>; PC + 1];

/// Where `pt_regs` has each of them on x86-64.
const X86_ORDER: [usize; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
/// The dynamic linker's entry point has no unwind rule, and pushes no more than this.
const ENTRY_FRAME: u64 = 32;

#[derive(Debug, Eq, PartialEq)]
pub enum Step {
    Caller,
    Root,
    Stuck,
}

/// One frame of a user stack.
pub struct Cursor<'a, C> {
    captured: &'a C,
    head: &'a Head,
    registers: Registers,
    /// Whether the frame was interrupted, and not making a call.
    pub is_interrupted: bool,
    /// Whether a frame pointer led here, which shows that this stack keeps them.
    came_by_link: bool,
}

impl<'a, C: Captured> Cursor<'a, C> {
    pub fn new(captured: &'a C, head: &'a Head) -> Self {
        let registers = std::array::from_fn(|number| {
            Some(head.registers[if X86 { X86_ORDER[number] } else { number }])
        });
        Self { captured, head, registers, is_interrupted: true, came_by_link: false }
    }

    /// The next instruction that the frame would run.
    pub fn instruction(&self) -> u64 {
        self.registers[PC].unwrap_or(0)
    }

    /// An address in the instruction that the frame is running.
    pub fn address(&self) -> u64 {
        self.instruction().wrapping_sub(u64::from(!self.is_interrupted))
    }

    fn read(&self, address: u64) -> Option<u64> {
        self.captured.word(address).or_else(|| {
            let links = self.head.links.get(..self.head.summary.link_count as usize)?;
            let frames = [self.head.registers[register::FRAME]].into_iter();
            let mut records = frames.chain(links.iter().map(|link| link[0])).zip(links);
            records.find_map(|(frame, link)| match address.wrapping_sub(frame) {
                0 => Some(link[0]),
                8 => Some(link[1]),
                _ => None,
            })
        })
    }

    fn is_entry_point(&self) -> bool {
        let start = self.head.summary.process_start;
        self.registers[SP].is_some_and(|pointer| start.abs_diff(pointer) <= ENTRY_FRAME)
    }

    pub fn step(&mut self, rule: &Rule) -> Step {
        let ends_links = rule.is_link() && self.registers[FP] == Some(0);
        if rule.is_root()
            || (ends_links && (self.came_by_link || !rule.is_guess))
            || (rule.is_guess && self.is_entry_point())
        {
            return Step::Root;
        }
        let Some(caller) = rule.apply(&self.registers, |address| self.read(address)) else {
            return Step::Stuck;
        };
        // Only a function that has not yet made its frame shares its caller's stack pointer.
        let moved_back = match (self.registers[SP], caller[SP]) {
            (Some(own), Some(callers)) => callers < own || (callers == own && !self.is_interrupted),
            _ => rule.is_link() && caller[FP] <= self.registers[FP] && caller[FP] != Some(0),
        };
        if moved_back && !rule.may_change_stack {
            return Step::Stuck;
        }
        (self.registers, self.is_interrupted, self.came_by_link) =
            (caller, rule.is_signal, rule.is_link());
        Step::Caller
    }
}
