//! The globs of perf and the kernel, as automata that a BPF program can run too.
//!
//! They have `*`, `?`, `[a-z]`, `[!a]` and `\`. Unlike globset's, `^` and braces are plain.

use std::collections::HashMap;

use agent_common::probe::{MATCH, MISMATCH, Transitions};
use anyhow::{Result, ensure};

/// Each state takes 512 bytes of a map.
pub const MOST_STATES: usize = 4096;

#[derive(Clone, PartialEq)]
enum Token {
    Star,
    OneOf(Box<[bool; 256]>),
}

fn one_of(accepts: impl Fn(u8) -> bool) -> Token {
    Token::OneOf(Box::new(std::array::from_fn(|byte| accepts(byte as u8))))
}

/// Parses what follows a `[`. `None` if it is not closed, which makes the `[` plain.
fn class(text: &[u8]) -> Option<(Token, &[u8])> {
    let (negated, mut rest) = text.strip_prefix(b"!").map_or((false, text), |rest| (true, rest));
    let mut ranges = Vec::new();
    loop {
        let (range, after) = match rest {
            [b']', after @ ..] if !ranges.is_empty() => {
                return Some((
                    one_of(|byte| {
                        ranges.iter().any(|range| std::ops::RangeInclusive::contains(range, &byte))
                            != negated
                    }),
                    after,
                ));
            }
            [low, b'-', high, after @ ..] if *high != b']' => (*low..=*high, after),
            [only, after @ ..] => (*only..=*only, after),
            [] => return None,
        };
        ranges.push(range);
        rest = after;
    }
}

fn tokens(mut pattern: &[u8]) -> Vec<Token> {
    let mut tokens = Vec::new();
    while let [first, rest @ ..] = pattern {
        let plain = |wanted: u8| one_of(|byte| byte == wanted);
        let (token, rest) = match (first, rest) {
            (b'*', _) => (Token::Star, rest),
            (b'?', _) => (one_of(|_| true), rest),
            (b'[', _) => class(rest).unwrap_or_else(|| (plain(b'['), rest)),
            (b'\\', [escaped, rest @ ..]) => (plain(*escaped), rest),
            _ => (plain(*first), rest),
        };
        if token != Token::Star || tokens.last() != Some(&Token::Star) {
            tokens.push(token);
        }
        pattern = rest;
    }
    tokens
}

/// The states of any number of patterns.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Automaton(pub Vec<Transitions>);

impl Default for Automaton {
    fn default() -> Self {
        Self(vec![[MISMATCH; 256], [MATCH; 256]])
    }
}

impl Automaton {
    /// Returns the first state of a glob, or of its opposite.
    pub fn add_glob(&mut self, pattern: &str, negated: bool) -> Result<u16> {
        self.add(&tokens(pattern.as_bytes()), negated)
    }

    pub fn add_literal(&mut self, text: &str, negated: bool) -> Result<u16> {
        self.add(
            &text.bytes().map(|wanted| one_of(|byte| byte == wanted)).collect::<Vec<_>>(),
            negated,
        )
    }

    /// A state is the set of places in the pattern that the text so far can have reached.
    fn add(&mut self, tokens: &[Token], negated: bool) -> Result<u16> {
        let verdict = |matched: bool| if matched != negated { MATCH } else { MISMATCH };
        let is_star = |place: usize| tokens.get(place) == Some(&Token::Star);
        let settle = |mut places: Vec<usize>| {
            // Whatever an earlier place could match, the last star can.
            if let Some(star) = places.iter().copied().filter(|place| is_star(*place)).max() {
                places.retain(|place| *place >= star);
                places.push(star + 1);
            }
            places.sort_unstable();
            places.dedup();
            places
        };
        let first = self.0.len();
        let mut sets = vec![settle(vec![0])];
        let mut numbers = HashMap::from([(sets[0].clone(), first)]);
        while let Some(places) = sets.get(self.0.len() - first).cloned() {
            let mut next = [verdict(places.contains(&tokens.len())); 256];
            for (byte, next) in next.iter_mut().enumerate().skip(1) {
                let step = |place: &usize| match tokens.get(*place)? {
                    Token::Star => Some(*place),
                    Token::OneOf(accepts) => accepts[byte].then_some(place + 1),
                };
                let reached = settle(places.iter().filter_map(step).collect());
                *next = match reached[..] {
                    [] => verdict(false),
                    [star, ..] if is_star(star) && star + 1 == tokens.len() => verdict(true),
                    _ => *numbers.entry(reached).or_insert_with_key(|new| {
                        sets.push(new.clone());
                        first + sets.len() - 1
                    }) as u16,
                };
            }
            ensure!(
                first + sets.len() <= MOST_STATES,
                "the patterns need more than {MOST_STATES} states; use fewer ? and [] after a *"
            );
            self.0.push(next);
        }
        Ok(first as u16)
    }

    pub fn matches(&self, first: u16, text: impl IntoIterator<Item = u8>) -> bool {
        text.into_iter()
            .chain([0])
            .fold(first, |state, byte| self.0[usize::from(state)][usize::from(byte)])
            == MATCH
    }
}

/// A test of whole names that ignores the case of letters.
pub fn name_matcher(pattern: &str) -> Result<impl Fn(&str) -> bool + use<>> {
    ensure!(pattern.len() <= 255, "a pattern has at most 255 bytes");
    let mut automaton = Automaton::default();
    let first = automaton.add_glob(&pattern.to_ascii_lowercase(), false)?;
    Ok(move |name: &str| {
        automaton.matches(first, name.bytes().map(|byte| byte.to_ascii_lowercase()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_are_the_kernels() {
        for (pattern, yes, no) in [
            ("*", "", None),
            ("a*b*c", "abbxbc", Some("abcb")),
            ("*a?b", "aaxb", Some("aab_")),
            ("[a-c][!a-c]", "bd", Some("bb")),
            ("[^a]", "^", Some("b")),
            ("[]a-]", "-", Some("b")),
            ("[ab", "[ab", Some("a")),
            (r"\*{a,b}", "*{a,b}", Some("xa")),
            ("7up*", "7up_worker", Some("7u")),
        ] {
            let mut automaton = Automaton::default();
            for negated in [false, true] {
                let first = automaton.add_glob(pattern, negated).unwrap();
                assert_eq!(automaton.matches(first, yes.bytes()), !negated, "{pattern} on {yes}");
                assert!(
                    no.is_none_or(|no| automaton.matches(first, no.bytes()) == negated),
                    "{pattern} on {no:?}"
                );
            }
        }
    }

    #[test]
    fn an_explosive_pattern_is_refused() {
        assert!(Automaton::default().add_glob(&format!("*a{}", "?".repeat(40)), false).is_err());
    }
}
