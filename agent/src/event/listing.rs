//! The events that this host has, as `perf list` chooses them.

use std::io::ErrorKind;

use anyhow::Result;
use serde::Serialize;

use super::catalogue;
use super::glob::name_matcher;
use super::pmu::Pmu;
use super::syntax::Parser;
use super::tracefs::Tracefs;
use crate::names;
use crate::sys::perf::{PerfEvent, Target, abi};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Hardware,
    Software,
    Cache,
    Pmu,
    Tracepoint,
}

#[derive(Serialize)]
pub struct Field {
    pub name: String,
    #[serde(rename = "type")]
    pub declared: String,
    pub kind: &'static str,
}

#[derive(Serialize)]
pub struct Entry {
    pub name: String,
    pub aliases: Vec<String>,
    pub kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<Vec<Field>>,
}

#[derive(Serialize)]
pub struct Listing {
    pub events: Vec<Entry>,
    /// What could not be seen, and the patterns that found nothing.
    pub notes: Vec<String>,
}

fn category(word: &str) -> Option<Kind> {
    match word.to_lowercase().as_str() {
        "hw" | "hardware" => Some(Kind::Hardware),
        "sw" | "software" => Some(Kind::Software),
        "cache" | "hwcache" => Some(Kind::Cache),
        "pmu" => Some(Kind::Pmu),
        "tracepoint" | "tracepoints" => Some(Kind::Tracepoint),
        _ => None,
    }
}

fn candidates(pmus: &[Pmu], tracepoints: Vec<String>) -> Vec<Entry> {
    let entry = |kind, name, alias: Option<String>| Entry {
        name,
        aliases: alias.into_iter().collect(),
        kind,
        fields: None,
    };
    let generic = catalogue::all().into_iter().map(|generic| {
        let kind = match generic.kind {
            abi::PERF_TYPE_HARDWARE => Kind::Hardware,
            abi::PERF_TYPE_SOFTWARE => Kind::Software,
            _ => Kind::Cache,
        };
        entry(kind, generic.name, generic.alias.map(String::from))
    });
    let of_pmus = pmus.iter().flat_map(|pmu| {
        pmu.aliases()
            .into_iter()
            .map(move |name| entry(Kind::Pmu, format!("{}/{name}/", pmu.name), None))
    });
    let mut all: Vec<_> = generic
        .chain(of_pmus)
        .chain(tracepoints.into_iter().map(|name| entry(Kind::Tracepoint, name, None)))
        .collect();
    all.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
    all
}

/// The indices of the events that a pattern names.
fn select(all: &[Entry], pattern: &str) -> Result<Vec<usize>> {
    let those = |wanted: &dyn Fn(&Entry) -> bool| {
        (0..all.len()).filter(|index| wanted(&all[*index])).collect::<Vec<_>>()
    };
    if let Some(kind) = category(pattern) {
        return Ok(those(&|entry| entry.kind == kind));
    }
    if pattern.contains(':') {
        let matches = name_matcher(pattern)?;
        return Ok(those(&|entry| entry.kind == Kind::Tracepoint && matches(&entry.name)));
    }
    let matches = name_matcher(&format!("*{pattern}*"))?;
    let by_name = those(&|entry| {
        matches(entry.name.rsplit(':').next().unwrap_or_default())
            || entry.aliases.iter().any(|alias| matches(alias))
    });
    // A system's name, such as `syscalls`, need not be part of its events' names.
    Ok(if by_name.is_empty() { those(&|entry| matches(&entry.name)) } else { by_name })
}

/// Whether an event opens, or `None` if this user may not try.
fn opens(parser: &Parser, entry: &Entry, privileged: bool) -> Option<bool> {
    let Ok(Some(mut event)) = parser.list(&entry.name).map(|groups| groups.concat().pop()) else {
        // It is a whole socket's, or needs a term's value, and `trace` says so.
        return Some(true);
    };
    let cpu = event.encodings[0]
        .cpus
        .iter()
        .flatten()
        .next()
        .copied()
        .unwrap_or(rustix::thread::sched_getcpu() as u32);
    event.modifiers.user = !privileged && (event.hardware || entry.kind == Kind::Software);
    // The first event of a thread makes the kernel wait for RCU, and that of a CPU does not.
    match PerfEvent::open(
        event.attr(cpu)?,
        if privileged { Target::Cpu(cpu) } else { Target::Thread(0) },
        None,
    ) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
        opened => Some(opened.is_ok()),
    }
}

pub fn list(
    patterns: &[String],
    with_fields: bool,
    pmus: &[Pmu],
    privileged: bool,
) -> Result<Listing> {
    let patterns: Vec<_> = if patterns.is_empty() {
        vec!["*"]
    } else {
        patterns.iter().map(|pattern| pattern.trim()).collect()
    };
    let mut notes = Vec::new();
    let wants_tracepoints = patterns
        .iter()
        .any(|pattern| category(pattern).is_none_or(|kind| kind == Kind::Tracepoint));
    let tracefs = wants_tracepoints.then(Tracefs::open).and_then(|opened| {
        opened.inspect_err(|error| notes.push(format!("tracepoints are not listed: {error}"))).ok()
    });
    let all =
        candidates(pmus, tracefs.as_ref().map(Tracefs::names).transpose()?.unwrap_or_default());

    let parser = Parser::new(pmus);
    let mut tried: Vec<Option<Option<bool>>> = vec![None; all.len()];
    for pattern in patterns {
        let mut verdict = |index: usize| {
            let entry = &all[index];
            *tried[index].get_or_insert_with(|| {
                if entry.kind == Kind::Tracepoint {
                    Some(true)
                } else {
                    opens(&parser, entry, privileged)
                }
            })
        };
        let verdicts: Vec<_> = select(&all, pattern)?.into_iter().map(&mut verdict).collect();
        if verdicts.is_empty() {
            let names =
                all.iter().flat_map(|entry| [&entry.name].into_iter().chain(&entry.aliases));
            notes.push(format!(
                "no event matches '{pattern}'{}",
                names::suggestion(&pattern.replace('*', ""), names)
            ));
        } else if verdicts.iter().all(|opens| *opens == Some(false)) {
            notes.push(format!(
                "no event that matches '{pattern}' opens on this host; `agent doctor` says why"
            ));
        }
    }
    match tried.iter().filter(|verdict| **verdict == Some(None)).count() {
        0 => {}
        hidden => {
            notes.push(format!("{hidden} events are not listed, since only root may try them"))
        }
    }
    let mut events: Vec<_> = all
        .into_iter()
        .zip(tried)
        .filter(|(_, opens)| *opens == Some(Some(true)))
        .map(|(entry, _)| entry)
        .collect();
    for entry in events.iter_mut().filter(|entry| with_fields && entry.kind == Kind::Tracepoint) {
        let members = tracefs
            .as_ref()
            .map(|tracefs| tracefs.format(&entry.name))
            .transpose()?
            .map(|format| format.members);
        entry.fields = members.map(|all| {
            all.into_iter()
                .map(|it| Field { kind: it.kind(), name: it.name, declared: it.declared })
                .collect()
        });
    }
    Ok(Listing { events, notes })
}
