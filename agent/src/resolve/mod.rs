//! Turns sampled addresses into objects, functions, code and source lines.
//!
//! A wrong name is worse than none, so whatever cannot be shown to be right stays unnamed.

mod binary;
mod code;
mod contents;
mod debug;
mod files;
mod go;
mod handle;
mod host;
mod jit;
mod kernel;
mod lines;
mod linkage;
mod live;
mod mini;
mod process;
pub mod reader;
pub mod recorded;
pub mod records;
mod root;
pub mod spaces;
mod spans;
mod symbols;
mod targets;
pub mod unwind;

use std::collections::HashSet;

pub use self::kernel::Kernel;
pub use self::live::Resolver;
pub use self::targets::Target;
use crate::snapshot::builder::Builder;

/// Which functions get source lines and the names of what they call.
#[derive(Eq, PartialEq)]
pub enum Detail {
    None,
    /// Those that a report shows: for each event, the hottest that has code.
    Hottest,
    /// Those that have this in their name, in any case of letters.
    Named(String),
    All,
}

impl Detail {
    fn choose(&self, builder: &Builder, candidates: impl Iterator<Item = u32>) -> HashSet<u32> {
        match self {
            Self::None => HashSet::new(),
            Self::All => candidates.collect(),
            Self::Named(part) => {
                let name = |index: u32| {
                    builder.snapshot.functions[index as usize].name.to_ascii_lowercase()
                };
                candidates
                    .filter(|index| name(*index).contains(&part.trim().to_ascii_lowercase()))
                    .collect()
            }
            Self::Hottest => {
                let with_code: Vec<_> = candidates
                    .filter(|index| !builder.snapshot.functions[*index as usize].code.is_empty())
                    .collect();
                let hottest = |event| {
                    with_code
                        .iter()
                        .copied()
                        .max_by_key(|index| (builder.period(event, *index), !index))
                };
                (0..builder.snapshot.events.len() as u32).filter_map(hottest).collect()
            }
        }
    }
}
