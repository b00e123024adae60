//! Resolves branch records and the hits of probes.

use agent_common::branches::{BranchKey, BranchSum, shape};

use super::super::code::Need;
use super::super::records::RecordSource;
use super::super::spans;
use super::Resolver;
use crate::analysis::disassemble::holds;
use crate::snapshot::{BranchKind, Outcomes, Span};

impl<R: RecordSource> Resolver<R> {
    pub(super) fn add_branch(
        &mut self,
        cgroup: u32,
        BranchKey { origin, span }: BranchKey,
        BranchSum { outcomes, first, .. }: BranchSum,
    ) {
        let is_probe = span.shape == shape::PROBED;
        let from = self.end(origin.pid, span.from, first, spans::need(span.shape));
        if !is_probe {
            let (ends, implied) = (
                [from, self.end(origin.pid, span.to, first, Need::Code)],
                self.implied_kinds[origin.event as usize],
            );
            return spans::add(
                &mut self.builder,
                (origin.event, cgroup),
                ends,
                span.shape,
                implied,
                outcomes.into(),
            );
        }
        // The instruction is decoded again, since the address may no longer hold the one chosen.
        let Some((condition, distance)) =
            from.instruction.and_then(|branch| branch.condition.zip(branch.target))
        else {
            return;
        };
        let to = self.end(origin.pid, span.from.wrapping_add(distance), first, Need::Code).place;
        let span_there = Span {
            event: origin.event,
            cgroup,
            from: from.place,
            to,
            kind: BranchKind::Cond.into(),
        };
        let taken = if holds(condition, span.to) { outcomes.count } else { 0 };
        self.builder.add_edge(
            span_there,
            Outcomes { taken, probed: outcomes.count, ..Outcomes::default() },
        );
    }
}
