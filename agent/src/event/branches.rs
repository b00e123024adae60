//! Which branches are recorded: perf's names for them, and what each kind of hardware accepts.

use std::str::FromStr;

use agent_common::branches::rule;
use anyhow::{Context, Error};

use super::{Encoding, Event, Rate};
use crate::snapshot::BranchKind::{self, *};
use crate::sys::perf::abi::*;

const LEVELS: u32 = PERF_SAMPLE_BRANCH_USER | PERF_SAMPLE_BRANCH_KERNEL | PERF_SAMPLE_BRANCH_HV;

/// Each name, its bit, and the kinds of branch that it stands for.
const NAMES: [(&str, u32, &[BranchKind]); 10] = [
    ("any", PERF_SAMPLE_BRANCH_ANY, &[]),
    ("cond", PERF_SAMPLE_BRANCH_COND, &[Cond]),
    ("any_call", PERF_SAMPLE_BRANCH_ANY_CALL, &[Call, IndCall, CondCall, Syscall, Irq]),
    ("any_ret", PERF_SAMPLE_BRANCH_ANY_RETURN, &[Ret, CondRet, Sysret, Eret]),
    ("ind_call", PERF_SAMPLE_BRANCH_IND_CALL, &[IndCall]),
    ("ind_jmp", PERF_SAMPLE_BRANCH_IND_JUMP, &[Ind]),
    ("call", PERF_SAMPLE_BRANCH_CALL, &[Call, CondCall]),
    ("u", PERF_SAMPLE_BRANCH_USER, &[]),
    ("k", PERF_SAMPLE_BRANCH_KERNEL, &[]),
    ("hv", PERF_SAMPLE_BRANCH_HV, &[]),
];

/// A `branch_sample_type` that names some kind of branch.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Filter(u32);

impl FromStr for Filter {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        let bit = |given: &str| {
            let found = NAMES.iter().find(|(name, ..)| name.eq_ignore_ascii_case(given.trim()));
            found.map(|(_, bit, _)| *bit).with_context(|| {
                format!("'{given}' is not one of {}", NAMES.map(|(name, ..)| name).join(", "))
            })
        };
        let bits = list.split(',').try_fold(0, |bits, given| bit(given).map(|bit| bits | bit))?;
        Ok(Self(if bits & !LEVELS == 0 { bits | PERF_SAMPLE_BRANCH_ANY } else { bits }))
    }
}

impl Filter {
    pub const ANY: Self = Self(PERF_SAMPLE_BRANCH_ANY);

    pub fn wants_every_kind(self) -> bool {
        self.0 & PERF_SAMPLE_BRANCH_ANY != 0
    }

    pub fn accepts_kind(self, kind: BranchKind) -> bool {
        self.wants_every_kind()
            || NAMES.iter().any(|(_, bit, kinds)| self.0 & bit != 0 && kinds.contains(&kind))
    }

    pub fn accepts_level(self, in_kernel: bool) -> bool {
        self.0 & LEVELS == 0
            || self.0 & if in_kernel { PERF_SAMPLE_BRANCH_KERNEL } else { PERF_SAMPLE_BRANCH_USER }
                != 0
    }

    /// The ways to record these branches with an event, best first. What the hardware does not
    /// filter is filtered later, by the record's type or the instruction.
    ///
    /// With `may_replace`, the last way uses another event.
    pub fn attempts(self, event: &Event, rate: Rate, may_replace: bool) -> Vec<(Event, Rate)> {
        let all = self.0 & LEVELS | PERF_SAMPLE_BRANCH_ANY;
        let mut types = vec![self.0 | PERF_SAMPLE_BRANCH_TYPE_SAVE, self.0];
        types.extend(
            [all | PERF_SAMPLE_BRANCH_TYPE_SAVE, all].into_iter().filter(|_| all != self.0),
        );
        let mut attempts: Vec<_> = types
            .into_iter()
            .map(|types| (Event { branch_types: types.into(), ..event.clone() }, rate))
            .collect();
        if may_replace {
            // AMD's BRS takes only retired taken branches, unfiltered, at a period above its depth of 16.
            const TAKEN_A_SECOND: u64 = 500_000_000;
            let period = match rate {
                Rate::Period(period) => period,
                Rate::Frequency(frequency) => (TAKEN_A_SECOND / frequency) | 1,
            };
            let encodings = vec![Encoding::new(PERF_TYPE_RAW, 0xc4)];
            let brs = Event {
                name: "rc4".into(),
                generic: None,
                encodings,
                branch_types: all.into(),
                ..event.clone()
            };
            attempts.push((brs, Rate::Period(period.max(17))));
        }
        attempts
    }
}

/// How to fold the stacks of an event with this `branch_sample_type`.
pub fn rules(types: u64, excludes_kernel: bool) -> u32 {
    let has = |bits: u32| types & u64::from(bits) != 0;
    let is_complete = has(PERF_SAMPLE_BRANCH_ANY) && !has(PERF_SAMPLE_BRANCH_CALL_STACK);
    // Without levels of their own, branches have those of the event.
    let is_user_only = if has(LEVELS) { !has(PERF_SAMPLE_BRANCH_KERNEL) } else { excludes_kernel };
    rule::RECORDED
        | if is_complete { rule::COMPLETE } else { 0 }
        | if is_user_only { rule::USER_ONLY } else { 0 }
}

/// The kind of every branch, if this `branch_sample_type` records only one.
pub fn only_kind(types: u64) -> Option<BranchKind> {
    let named: Vec<_> =
        NAMES.iter().filter(|(_, bit, _)| types & u64::from(bit & !LEVELS) != 0).collect();
    if let [(_, _, [kind])] = named[..] { Some(*kind) } else { None }
}

#[cfg(test)]
mod tests {
    use super::super::syntax::Parser;
    use super::*;

    /// The `branch_sample_type`, `config` and period of the first way that `accepts` opens.
    fn opened(
        filter: &str,
        accepts: impl Fn(&crate::sys::perf::Attr, Rate) -> bool,
    ) -> Option<(u64, u64, Rate)> {
        let cycles = Parser::new(&[]).list("cycles").unwrap().concat().remove(0);
        let attempts =
            filter.parse::<Filter>().unwrap().attempts(&cycles, Rate::Frequency(1000), true);
        let attrs = attempts.into_iter().map(|(event, rate)| (event.attr(0).unwrap(), rate));
        let mut attrs = attrs.inspect(|(attr, _)| {
            // Without this bit the kernel ignores the filter, and it refuses one of levels alone.
            assert!(attr.sample_type == 1 << 11 && attr.branch_sample_type & !(7 | 1 << 16) != 0);
        });
        attrs
            .find(|(attr, rate)| accepts(attr, *rate))
            .map(|(attr, rate)| (attr.branch_sample_type, attr.config, rate))
    }

    #[test]
    fn each_kind_of_hardware_gets_attributes_that_it_accepts() {
        let frequency = Rate::Frequency(1000);
        assert_eq!(
            opened("cond,u", |_, _| true),
            Some((1 | 1 << 10 | 1 << 16, 0, frequency)),
            "Intel's LBR"
        );
        assert_eq!(opened("K", |_, _| true), Some((2 | 1 << 3 | 1 << 16, 0, frequency)));
        let cannot_filter =
            |attr: &crate::sys::perf::Attr, _| attr.branch_sample_type & 1 << 10 == 0;
        assert_eq!(opened("cond,u", cannot_filter), Some((1 | 1 << 3 | 1 << 16, 0, frequency)));
        let brs = |attr: &crate::sys::perf::Attr, rate| {
            (attr.type_, attr.config, attr.branch_sample_type & !7) == (4, 0xc4, 1 << 3)
                && matches!(rate, Rate::Period(17..))
        };
        assert_eq!(opened("cond,u", brs), Some((1 | 1 << 3, 0xc4, Rate::Period(500_001))));
    }

    #[test]
    fn only_stacks_of_every_branch_give_runs() {
        let complete = |types| rules(types, false) & rule::COMPLETE != 0;
        assert_eq!(
            [1 << 3, 1 << 10, 1 << 3 | 1 << 11, 1 << 4].map(complete),
            [true, false, false, false]
        );
        let user_only =
            |(types, excludes_kernel)| rules(types, excludes_kernel) & rule::USER_ONLY != 0;
        assert_eq!(
            [(8, true), (8, false), (9, false), (10, true)].map(user_only),
            [true, false, true, false]
        );
    }
}
