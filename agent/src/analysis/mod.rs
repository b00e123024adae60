//! Values in, values out: nothing here reads a file or knows the kernel.

pub mod annotate;
pub mod branches;
pub mod breakdowns;
pub mod calls;
pub mod counters;
pub mod diff;
pub mod disassemble;
pub mod flames;
pub mod functions;
pub mod losses;
pub mod narrow;
pub mod profile;
pub mod stacks;
pub mod subtrees;

/// Perf's rule: a share of nothing is 0.
pub fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { 100.0 * part as f64 / whole as f64 }
}
