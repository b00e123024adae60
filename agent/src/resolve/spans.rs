//! Puts a branch or a run into the snapshot, once its ends are known.

use agent_common::branches::shape;

use super::code::{End, Need};
use crate::snapshot::builder::Builder;
use crate::snapshot::{BranchKind, Outcomes, Span};

/// Of the start of a span. A probe's condition, and a kind that was not recorded, come from its
/// instruction.
pub fn need(shape: u64) -> Need {
    if [BranchKind::Unknown as u64, shape::PROBED].contains(&shape) {
        Need::Instruction
    } else {
        Need::Code
    }
}

/// `implied` is the kind of every branch of the event, if it recorded only one kind.
pub fn add(
    builder: &mut Builder,
    (event, cgroup): (u32, u32),
    [from, to]: [End; 2],
    shape: u64,
    implied: Option<BranchKind>,
    outcomes: Outcomes,
) {
    let span = Span { event, cgroup, from: from.place, to: to.place, kind: 0 };
    if shape != shape::RUN {
        let recorded =
            BranchKind::try_from(shape as i32).ok().filter(|kind| *kind != BranchKind::Unknown);
        let kind =
            recorded.or(implied).or(from.instruction.and_then(|instruction| instruction.kind));
        builder
            .add_edge(Span { kind: kind.unwrap_or(BranchKind::Unknown).into(), ..span }, outcomes);
    } else if from.place.object == to.place.object {
        builder.add_run(span, outcomes);
    }
}
