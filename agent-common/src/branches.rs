//! Folds the hardware's stacks of taken branches into edges and straight runs.

use bytemuck::{Pod, Zeroable};

use crate::limits;
use crate::samples::{Origin, is_kernel};

/// The kernel's `struct perf_branch_entry`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Entry {
    pub from: u64,
    pub to: u64,
    pub flags: u64,
}

/// How the stacks of an event are read.
pub mod rule {
    /// The event has stacks.
    pub const RECORDED: u32 = 1;
    /// They have every taken branch, so the code between two neighbours ran straight through.
    pub const COMPLETE: u32 = 2;
    /// Kernel addresses in them are leaks.
    pub const USER_ONLY: u32 = 4;
}

/// The meaning of [`Span::shape`], besides the kernel's branch types of 0 to 15.
pub mod shape {
    /// The code from `from` to `to`, both included, ran without a taken branch but the last.
    pub const RUN: u64 = 16;
    /// A breakpoint at `from` was hit, with the condition flags in `to`.
    pub const PROBED: u64 = 17;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, Pod, Zeroable)]
pub struct Span {
    pub from: u64,
    pub to: u64,
    pub shape: u64,
}

/// Of an edge, or of the branch that ends a run.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
pub struct Outcomes {
    pub count: u64,
    /// Some hardware tells neither.
    pub predicted: u64,
    pub mispredicted: u64,
    /// The cycles since the branch before, summed over the `timed` entries that have them.
    pub cycles: u64,
    pub timed: u64,
}

impl Outcomes {
    /// Adds each field of `more` in the given way.
    #[inline(always)]
    pub fn merge(&mut self, more: &Self, add: impl Fn(&mut u64, u64)) {
        add(&mut self.count, more.count);
        add(&mut self.predicted, more.predicted);
        add(&mut self.mispredicted, more.mispredicted);
        add(&mut self.cycles, more.cycles);
        add(&mut self.timed, more.timed);
    }

    #[inline(always)]
    pub const fn of(flags: u64) -> Self {
        let cycles = flags >> 4 & 0xffff;
        Self {
            count: 1,
            predicted: flags >> 1 & 1,
            mispredicted: flags & 1,
            cycles,
            timed: (cycles + 0xffff) >> 16,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct BranchKey {
    pub origin: Origin,
    pub span: Span,
}

/// The times are as in [`crate::samples::SampleSum`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct BranchSum {
    pub outcomes: Outcomes,
    pub first: u64,
    pub last: u64,
}

/// A sample's stack, while one CPU folds it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Stack {
    pub origin: Origin,
    pub time: u64,
    pub depth: u32,
    pub rules: u32,
    pub newer: Entry,
    /// Newest first.
    pub entries: [Entry; limits::BRANCH_DEPTH],
}

/// AutoFDO's bound. Anything longer comes from entries that the hardware dropped.
const LONGEST_RUN: u64 = 1 << 20;

/// Takes a stack's entries newest first, and passes each edge and run to `emit` with its flags.
///
/// `newer` carries the state from one entry to the next, and starts as zeros.
#[inline(always)]
pub fn fold(newer: &mut Entry, entry: Entry, rules: u32, mut emit: impl FnMut(Span, u64)) {
    const WRONG_PATH: u64 = 1;
    // A branch on the wrong path never ran, so its neighbours are each other's.
    if entry.flags >> 24 & 3 == WRONG_PATH {
        return;
    }
    let closing = core::mem::take(newer);
    let leaked = rules & rule::USER_ONLY != 0 && is_kernel(entry.from | entry.to);
    if entry.from == 0 || entry.to == 0 || leaked {
        return;
    }
    emit(Span { from: entry.from, to: entry.to, shape: entry.flags >> 20 & 15 }, entry.flags);
    if rules & rule::COMPLETE != 0
        && closing.from >= entry.to
        && closing.from - entry.to <= LONGEST_RUN
    {
        emit(Span { from: entry.to, to: closing.from, shape: shape::RUN }, closing.flags);
    }
    *newer = entry;
}

const _: () = assert!(
    size_of::<Entry>() == 24 && size_of::<BranchKey>() == 56 && size_of::<BranchSum>() == 56
);

#[cfg(test)]
mod tests {
    extern crate std;
    use std::vec::Vec;

    use super::*;

    fn spans(rules: u32, stack: &[(u64, u64, u64)]) -> Vec<(u64, u64, bool)> {
        let (mut newer, mut spans) = (Entry::default(), Vec::new());
        for &(from, to, flags) in stack {
            fold(&mut newer, Entry { from, to, flags }, rules, |span, _| {
                spans.push((span.from, span.to, span.shape == shape::RUN))
            });
        }
        spans
    }

    #[test]
    fn a_run_lies_between_neighbours_of_a_complete_stack() {
        let stack = [(50, 10, 0), (44, 99, 1 << 24), (30, 40, 0), (5, 31, 0)];
        assert_eq!(
            spans(rule::COMPLETE, &stack),
            [(50, 10, false), (30, 40, false), (40, 50, true), (5, 31, false)]
        );
        assert!(spans(0, &stack).iter().all(|(_, _, is_run)| !is_run));
    }

    #[test]
    fn no_run_crosses_an_empty_or_leaked_entry() {
        for gap in [(0, 0, 0), (u64::MAX, 45, 0)] {
            let spans = spans(rule::COMPLETE | rule::USER_ONLY, &[(50, 10, 0), gap, (30, 40, 0)]);
            assert_eq!(spans, [(50, 10, false), (30, 40, false)]);
        }
    }
}
