//! Filters and event syntax.

use agent_common::probe::{Event, Field};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{number, run, text};
use crate::event::compile::{Query, Tracepoint};
use crate::event::format::Format;
use crate::event::glob::Automaton;
use crate::event::pmu;
use crate::event::syntax::{self, Parser};

const FORMAT: &str = "name: event\nID: 7\nformat:\n\
    \tfield:u8 byte;\toffset:8;\tsize:1;\tsigned:0;\n\
    \tfield:short half;\toffset:10;\tsize:2;\tsigned:1;\n\
    \tfield:__data_loc char[] path;\toffset:12;\tsize:4;\tsigned:0;\n\
    \tfield:long wide[9];\toffset:16;\tsize:72;\tsigned:1;\n\
    \tfield:char name[16];\toffset:88;\tsize:16;\tsigned:0;\n\
    \tfield:const char * user;\toffset:104;\tsize:8;\tsigned:0;\n\
    \tfield:struct odd odd;\toffset:112;\tsize:3;\tsigned:0;\n";
const NUMBERS: &[&str] = &["byte", "half", "wide[0]", "wide[6]", "wide[8]", "user", "cpu", "PID"];
const TEXTS: &[&str] = &["path", "name", "user.ustring", "comm"];
const GLOB: &[&str] = &["a", "b", "é", "*", "?", "[", "]", "[a-c]", "[!b]", "-", "!", "\\"];
#[rustfmt::skip]
const FILTER: &[&str] = &[
    "(", ")", "!", "&&", "||", "&", "==", "~", "<", "'", "\"", " ", "\n", "\u{a0}", "-", "0", "0x",
    "[", "]", ".", "odd", "wide", "byte", "path", "é", "((((((((((((((((",
];
#[rustfmt::skip]
const SYNTAX: &[&str] = &[
    "{", "}", ",", "/", ":", "=", " ", "'", "?", "*", "[", "r", "0x", "u", "p", "é", "cycles",
    "cpu_core", "event", "asks", "config3", "name", "period", "sched", "..",
];

/// A sound text, often with a part of it replaced by some of `pieces`.
fn spoiled(
    sound: impl Strategy<Value = String>,
    pieces: &'static [&str],
) -> impl Strategy<Value = String> {
    let edits = prop::collection::vec((any::<Index>(), 0..4_usize, text(pieces, 3)), 0..3);
    (sound, edits).prop_map(|(mut text, edits)| {
        for (place, length, new) in edits {
            let start = text.floor_char_boundary(place.index(text.len() + 1));
            text.replace_range(start..text.floor_char_boundary(start + length), &new);
        }
        text
    })
}

fn filter() -> impl Strategy<Value = String> {
    let operator = select(&["==", "!=", "<", "<=", ">", ">=", "&"][..]);
    let comparison = prop_oneof![
        3 => (select(NUMBERS), operator, number())
            .prop_map(|(field, operator, number)| format!("{field} {operator} {}", number as i64)),
        1 => (select(TEXTS), select(&["==", "!=", "~", "~"][..]), text(GLOB, 10))
            .prop_map(|(field, operator, glob)| format!("{field} {operator} '{glob}'")),
    ];
    let expression = comparison.prop_recursive(6, 24, 2, |inner| {
        (select(&["", "!"][..]), inner.clone(), select(&["&&", "||"][..]), inner)
            .prop_map(|(not, left, operator, right)| format!("{not}({left} {operator} {right})"))
    });
    spoiled(expression, FILTER)
}

/// An event whose numbers are all alike, as are its texts.
struct Uniform<'a>(&'a Automaton, u64, &'a str);

impl Event for Uniform<'_> {
    fn number(&self, _: &Field) -> u64 {
        self.1
    }

    fn matches(&self, _: &Field, first_state: u32) -> bool {
        self.0.matches(first_state as u16, self.2.bytes())
    }
}

#[test]
fn filters() {
    let format = Format::parse("test:event", FORMAT).unwrap();
    let field = || spoiled(select([NUMBERS, TEXTS].concat()).prop_map(String::from), FILTER);
    let keys = (prop::collection::vec(field(), 0..6), prop::option::of(field()));
    let inputs = (filter(), keys, number(), text(GLOB, 4));
    run(500, inputs, |(filter, (by, histogram), number, text)| {
        let _ = Tracepoint::new(format.clone(), &Query { filter: None, by, histogram });
        let verdict = |filter: String| {
            let query = Query { filter: Some(filter), ..Query::default() };
            let Tracepoint { probe, automaton, .. } = Tracepoint::new(format.clone(), &query)?;
            for (test, index) in probe.tests.iter().zip(0..probe.test_count) {
                assert!(test.if_true.min(test.if_false) > index, "a test jumps back");
            }
            anyhow::Ok(probe.accepts(&Uniform(&automaton, number, &text)))
        };
        match (verdict(format!("!({filter})")), verdict(filter)) {
            (Ok(opposite), Ok(plain)) => assert_ne!(opposite, plain),
            (Err(error), Ok(_)) => assert!(error.to_string().contains("limit"), "{error}"),
            (_, Err(error)) => {
                assert!(error.to_string().contains('^'), "{error}");
                return false;
            }
        }
        true
    });
}

fn event_list() -> impl Strategy<Value = String> {
    let letters = || select(&["", "", "u", "kpp", "GH", "DeW", "P"][..]);
    let names = ["cycles", "cs", "LLC-store-misses", "r1a2", "mem-loads", "tsc", "cpu-clock"];
    let terms = ["event", "umask", "ldlat", "config", "config3", "period", "freq", "name"];
    let term = prop_oneof![
        3 => (select(terms.to_vec()), number()).prop_map(|(term, value)| format!("{term}={value}")),
        1 => select(&["edge", "asks", "mem-loads", "cycles", "r0x1"][..]).prop_map(String::from),
    ];
    let pmu = select(&["cpu_core", "cpu_core", "cpu_atom", "msr", "faults"][..]);
    let event = prop_oneof![
        10 => (select(names.to_vec()), letters())
            .prop_map(|(name, letters)| format!("{name}:{letters}")),
        10 => (pmu, prop::collection::vec(term, 0..3), letters())
            .prop_map(|(pmu, terms, letters)| format!("{pmu}/{}/{letters}", terms.join(","))),
        1 => Just("sched:sched_wak*".to_owned()),
    ]
    .boxed();
    let group = (prop::collection::vec(event.clone(), 1..3), letters())
        .prop_map(|(events, letters)| format!("{{{}}}:{letters}", events.join(",")));
    let list = prop::collection::vec(prop_oneof![event, group], 1..3);
    spoiled(list.prop_map(|items| items.join(",")), SYNTAX)
}

#[test]
fn syntax() {
    let devices = syntax::tests::hybrid_devices();
    let pmus = pmu::discover(devices.path());
    let parser = Parser::new(&pmus);
    run(300, event_list(), |list| {
        let Ok(groups) = parser.list(&list) else { return false };
        assert!(!groups.is_empty() && groups.iter().all(|group| !group.is_empty()));
        for event in groups.concat() {
            assert!(!event.name.is_empty());
            assert!(event.tracepoint.is_some() || event.attr(0).or(event.attr(8)).is_some());
        }
        true
    });
}
