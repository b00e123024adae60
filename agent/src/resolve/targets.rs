//! Chooses the conditional branches that are worth a breakpoint.

use std::collections::HashMap;

use crate::analysis::disassemble::decode;
use crate::snapshot::{Place, Snapshot};

/// A branch that a thread has been running, at its address in that thread.
pub struct Target {
    pub thread: u32,
    pub address: u64,
    /// The samples in the block that it ends.
    pub heat: u64,
}

/// `samples` has the thread, the run-time address, the place and the hits of each.
pub fn find(snapshot: &Snapshot, samples: &[(u32, u64, Place, u64)]) -> Vec<Target> {
    let mut decoded = HashMap::new();
    let mut heat: HashMap<(u32, u64), u64> = HashMap::new();
    for &(thread, address, Place { object, function, offset }, hits) in samples {
        let Some(function) = function else { continue };
        let branches = decoded.entry(function).or_insert_with(|| {
            let (architecture, function) = (
                snapshot.objects[object as usize].architecture(),
                &snapshot.functions[function as usize],
            );
            decode(architecture, function.address, &function.code)
                .into_iter()
                .filter(|it| it.kind.is_some())
                .collect::<Vec<_>>()
        });
        // A sample lands just after the instruction that it is due to, which may be a branch too.
        let next = branches.partition_point(|branch| branch.offset + branch.length < offset);
        let is_just_after = branches.get(next).is_some_and(|branch| branch.offset < offset);
        for branch in branches[next..]
            .iter()
            .take(1 + usize::from(is_just_after))
            .filter(|it| it.condition.is_some())
        {
            *heat.entry((thread, address - offset + branch.offset)).or_default() += hits;
        }
    }
    heat.into_iter().map(|((thread, address), heat)| Target { thread, address, heat }).collect()
}
