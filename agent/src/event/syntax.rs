//! perf's event syntax: `name:mods`, `rNNN`, `pmu/term=value/mods`, `system:event` and `{a,b}:mods`.

use std::cell::OnceCell;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::catalogue::{self, Generic};
use super::compile::{Query, Tracepoint};
use super::glob::name_matcher;
use super::pmu::Pmu;
use super::tracefs::Tracefs;
use super::{Encoding, Event, Modifiers, Rate};
use crate::names;
use crate::sys::perf::abi;

const NO_MODIFIERS: &str = "a tracepoint takes no modifiers";

pub struct Parser<'a> {
    pmus: &'a [Pmu],
    generic: Vec<Generic>,
    /// With the names of its tracepoints.
    tracefs: OnceCell<Result<(Tracefs, Vec<String>)>>,
}

/// Splits at the commas that are outside braces and slashes.
fn split(list: &str) -> Result<Vec<&str>> {
    let (mut items, mut start) = (Vec::new(), 0);
    let (mut in_group, mut in_terms) = (false, false);
    for (at, character) in list.char_indices() {
        match character {
            '/' => in_terms = !in_terms,
            '{' if in_group => bail!("groups cannot be nested"),
            '}' if !in_group => bail!("a '}}' has no '{{'"),
            '{' | '}' => in_group = !in_group,
            ',' if !in_group && !in_terms => {
                items.push(list[start..at].trim());
                start = at + 1;
            }
            _ => {}
        }
    }
    ensure!(!in_group, "a '{{' is not closed");
    ensure!(!in_terms, "a '/' is not closed, as in msr/tsc/");
    items.push(list[start..].trim());
    items.retain(|item| !item.is_empty());
    ensure!(!items.is_empty(), "it names no event");
    Ok(items)
}

fn add_modifiers(modifiers: &mut Modifiers, letters: &str) -> Result<()> {
    for (at, letter) in letters.char_indices() {
        ensure!(
            letter == 'p' || !letters[..at].contains(letter),
            "the modifier '{letter}' is given twice"
        );
        match letter {
            'u' => modifiers.user = true,
            'k' => modifiers.kernel = true,
            'h' => modifiers.hypervisor = true,
            'G' => modifiers.guest = true,
            'H' => modifiers.host = true,
            'I' => modifiers.not_idle = true,
            'p' if modifiers.precise == 3 => bail!("the highest precision is ppp"),
            'p' => modifiers.precise += 1,
            'P' => modifiers.most_precise = true,
            'D' => modifiers.pinned = true,
            'e' => modifiers.exclusive = true,
            'W' => modifiers.weak_group = true,
            _ => bail!("'{letter}' is not one of the modifiers u, k, h, G, H, I, p, P, D, e and W"),
        }
    }
    Ok(())
}

fn number(text: &str) -> Result<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    }
    .ok()
    .with_context(|| format!("'{text}' is not a decimal or 0x number of at most 64 bits"))
}

fn raw_code(name: &str) -> Option<u64> {
    let digits = name.strip_prefix('r')?;
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
}

impl<'a> Parser<'a> {
    pub fn new(pmus: &'a [Pmu]) -> Self {
        Self { pmus, generic: catalogue::all(), tracefs: OnceCell::new() }
    }

    /// The groups of a list. An event outside braces is a group of one.
    pub fn list(&self, list: &str) -> Result<Vec<Vec<Event>>> {
        self.list_with(list, &Query::default())
    }

    /// `query` applies to the list's tracepoints.
    pub fn list_with(&self, list: &str, query: &Query) -> Result<Vec<Vec<Event>>> {
        let items = split(list).with_context(|| format!("bad event list '{list}'"))?;
        items.into_iter().map(|item| self.group(item, query)).collect()
    }

    fn group(&self, text: &str, query: &Query) -> Result<Vec<Event>> {
        let Some((members, letters)) = text.strip_prefix('{').and_then(|rest| rest.split_once('}'))
        else {
            return match text.split_once(':') {
                Some((system, name))
                    if !system.contains('/') && !self.is_event_with_modifiers(system, name) =>
                {
                    self.tracepoints(text, query)
                }
                _ => Ok(vec![self.event(text)?]),
            };
        };
        let letters = letters.trim().trim_start_matches(':');
        let mut events = self.list_with(members, query)?.concat();
        ensure!(
            letters.is_empty() || events.iter().all(|event| event.tracepoint.is_none()),
            "{NO_MODIFIERS}"
        );
        for event in events.iter_mut().filter(|_| !letters.is_empty()) {
            add_modifiers(&mut event.modifiers, letters)
                .with_context(|| format!("bad group '{text}'"))?;
            if !event.name.contains([':', '/']) {
                event.name.push(':');
            }
            event.name.push_str(letters);
        }
        Ok(events)
    }

    fn is_event_with_modifiers(&self, name: &str, letters: &str) -> bool {
        add_modifiers(&mut Modifiers::default(), letters.trim()).is_ok() && !letters.is_empty()
            || self.named_event(&mut Event::default(), name.trim()).unwrap_or(true)
    }

    fn tracefs(&self) -> &Result<(Tracefs, Vec<String>)> {
        self.tracefs.get_or_init(|| {
            Tracefs::open()
                .and_then(|tracefs| Ok((tracefs.names()?, tracefs)))
                .map(|(names, tracefs)| (tracefs, names))
        })
    }

    /// A glob gives one event for each match.
    fn tracepoints(&self, text: &str, query: &Query) -> Result<Vec<Event>> {
        ensure!(text.matches(':').count() == 1, "bad event '{text}': {NO_MODIFIERS}");
        let (tracefs, all) = self
            .tracefs()
            .as_ref()
            .map_err(|error| anyhow!("cannot look up {text}: {error}; use sudo"))?;
        let matches = name_matcher(text)?;
        let (of_ftrace, names): (Vec<_>, Vec<_>) =
            all.iter().filter(|name| matches(name)).partition(|name| name.starts_with("ftrace:"));
        ensure!(
            !names.is_empty() || of_ftrace.is_empty(),
            "{text} is one of ftrace's own records, which BPF programs cannot see"
        );
        ensure!(!names.is_empty(), "unknown event '{text}'{}", self.hint(text));
        let event = |name: &String| {
            let tracepoint = Some(Tracepoint::new(tracefs.format(name)?, query)?.into());
            Ok(Event {
                name: if name.eq_ignore_ascii_case(text) { text.into() } else { name.clone() },
                tracepoint,
                ..Event::default()
            })
        };
        names.into_iter().map(event).collect()
    }

    fn event(&self, text: &str) -> Result<Event> {
        let mut event = Event { name: text.into(), ..Event::default() };
        let parsed = if let [pmu, terms, letters] = text.split('/').collect::<Vec<_>>()[..] {
            self.pmu_event(&mut event, pmu.trim(), terms).map(|()| letters.trim_start_matches(':'))
        } else {
            let (name, letters) = text.split_once(':').unwrap_or((text, ""));
            ensure!(
                self.named_event(&mut event, name.trim())?,
                "unknown event '{text}'{}",
                self.hint(name)
            );
            Ok(letters)
        };
        parsed
            .and_then(|letters| add_modifiers(&mut event.modifiers, letters.trim()))
            .with_context(|| format!("bad event '{text}'"))?;
        Ok(event)
    }

    fn hint(&self, name: &str) -> String {
        let generic = self.generic.iter().flat_map(Generic::names).map(String::from);
        let mut hint =
            names::suggestion(name, generic.chain(self.pmus.iter().flat_map(Pmu::aliases)));
        if hint.is_empty() {
            hint = names::suggestion(name, self.tracefs().iter().flat_map(|(_, names)| names));
        }
        if hint.is_empty() { "; `agent list` shows the events of this host".into() } else { hint }
    }

    fn find_generic(&self, name: &str) -> Option<&Generic> {
        self.generic
            .iter()
            .find(|generic| generic.names().any(|own| own.eq_ignore_ascii_case(name)))
    }

    /// The PMUs of Intel's performance and efficiency cores, which an event must name. Arm's kernel
    /// driver picks the PMU of the event's CPU by itself.
    fn hybrid_cores(&self) -> impl Iterator<Item = &Pmu> {
        self.pmus.iter().filter(|pmu| pmu.is_core() && pmu.name.starts_with("cpu_"))
    }

    /// Returns whether the name is known.
    fn named_event(&self, event: &mut Event, name: &str) -> Result<bool> {
        let plain = if let Some(generic) = self.find_generic(name) {
            event.generic = Some(generic.name.clone());
            Encoding::new(generic.kind, generic.config)
        } else if let Some(code) = raw_code(name) {
            Encoding::new(abi::PERF_TYPE_RAW, code)
        } else {
            for pmu in self.pmus.iter().filter(|pmu| pmu.alias(name).is_some()) {
                self.pmu_event(event, &pmu.name, name)?;
            }
            return Ok(!event.encodings.is_empty());
        };
        event.hardware = plain.kind != abi::PERF_TYPE_SOFTWARE;
        if event.hardware {
            event.encodings = self.hybrid_cores().map(|pmu| on_pmu(&plain, pmu)).collect();
        }
        if event.encodings.is_empty() {
            event.encodings.push(plain);
        }
        Ok(true)
    }

    fn pmu_event(&self, event: &mut Event, name: &str, terms: &str) -> Result<()> {
        let Some(pmu) = self.pmus.iter().find(|pmu| pmu.name.eq_ignore_ascii_case(name)) else {
            // perf lets a plain event take terms, as in `cycles/period=1000/`.
            let known = self.named_event(event, name)?;
            let pmus = self.pmus.iter().map(|pmu| &pmu.name);
            ensure!(known, "this host has no PMU '{name}'{}", names::suggestion(name, pmus));
            return each_term(terms).try_for_each(|(term, value)| {
                ensure!(
                    general_term(event, term, value)?,
                    "'{name}' takes only the terms name, period and freq"
                );
                Ok(())
            });
        };
        ensure!(
            !pmu.uncore,
            "the PMU {name} counts for a whole socket, so it has no count for a cgroup"
        );
        let mut encoding = pmu.encoding();
        for (term, value) in each_term(terms) {
            if let Some(alias) = pmu.alias(term).filter(|_| value.is_none()) {
                for (term, value) in each_term(&alias) {
                    if value == Some("?") {
                        let given = each_term(terms).any(|(given, _)| given == term);
                        ensure!(given, "it needs a value for the term '{term}'");
                    } else if !general_term(event, term, value)? {
                        pmu.set(&mut encoding, term, value.map(number).transpose()?)?;
                    }
                }
            } else if let Some(code) = raw_code(term).filter(|_| value.is_none()) {
                encoding.config[0] = code;
            } else if let Some(generic) = self.find_generic(term).filter(|_| pmu.is_core()) {
                encoding = on_pmu(&Encoding::new(generic.kind, generic.config), pmu);
            } else if !general_term(event, term, value)? {
                pmu.set(&mut encoding, term, value.map(number).transpose()?)?;
            }
        }
        event.hardware = pmu.is_core() || encoding.kind == abi::PERF_TYPE_HARDWARE;
        event.encodings.push(encoding);
        Ok(())
    }
}

/// A generic or raw event, kept to the cores of one PMU.
fn on_pmu(plain: &Encoding, pmu: &Pmu) -> Encoding {
    let mut encoding = Encoding { cpus: pmu.cpus.clone(), ..plain.clone() };
    if plain.kind == abi::PERF_TYPE_RAW {
        encoding.kind = pmu.kind;
    } else if pmu.name.starts_with("cpu_") {
        encoding.config[0] |= u64::from(pmu.kind) << abi::PERF_PMU_TYPE_SHIFT;
    }
    encoding
}

fn each_term(terms: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    terms.split(',').map(str::trim).filter(|term| !term.is_empty()).map(|term| {
        match term.split_once('=') {
            Some((term, value)) => (term.trim(), Some(value.trim())),
            None => (term, None),
        }
    })
}

/// Applies a term that every event takes, and returns whether it was one.
fn general_term(event: &mut Event, term: &str, value: Option<&str>) -> Result<bool> {
    let positive =
        |value| Some(number(value)?).filter(|rate| *rate > 0).context("a rate must be above 0");
    match (term, value) {
        ("name", Some(name)) => {
            event.name = name.trim_matches('\'').into();
            ensure!(!event.name.is_empty(), "its name is empty");
        }
        ("period", Some(period)) => event.rate = Some(Rate::Period(positive(period)?)),
        ("freq", Some(frequency)) => event.rate = Some(Rate::Frequency(positive(frequency)?)),
        _ => return Ok(false),
    }
    Ok(true)
}

#[cfg(test)]
pub mod tests;
