//! A profile for `go tool pprof`. The messages are those of pprof's profile.proto.

use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use prost::Message;

use crate::analysis::calls::{Call, Calls};
use crate::analysis::{functions, profile};
use crate::names::printable;
use crate::snapshot::{Cgroup, Snapshot};

/// Every sample has two values for every event.
const MOST_EVENTS: usize = 64;

/// Here and below, a number that stands for text is an index into `strings`, and ids start at 1.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

/// The tag of a profile's samples, which are written one by one.
const SAMPLES: u32 = 2;

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint32, repeated, tag = "1")]
    locations: Vec<u32>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Clone, Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(uint64, tag = "2")]
    start: u64,
    #[prost(uint64, tag = "3")]
    limit: u64,
    #[prost(uint64, tag = "4")]
    file_offset: u64,
    #[prost(uint64, tag = "5")]
    path: u64,
    #[prost(uint64, tag = "6")]
    build_id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
    #[prost(bool, tag = "8")]
    has_paths: bool,
    #[prost(bool, tag = "9")]
    has_lines: bool,
    #[prost(bool, tag = "10")]
    has_inlined: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(uint32, tag = "2")]
    mapping: u32,
    #[prost(uint64, tag = "3")]
    address: u64,
    /// Innermost first.
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint32, tag = "1")]
    function: u32,
    #[prost(uint32, tag = "2")]
    line: u32,
}

/// It has no system name, since pprof would take one that equals the name for a mangled one.
#[derive(Message)]
struct Function {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    path: u64,
}

/// All of a profile but its samples.
struct Tables<'a> {
    snapshot: &'a Snapshot,
    calls: Calls<'a>,
    profile: Profile,
    strings: HashMap<String, u64>,
    /// By object.
    mappings: HashMap<u32, u32>,
    /// By label and source.
    functions: HashMap<(u32, Option<u32>), u32>,
    /// By site, or 0.
    locations: Vec<u32>,
}

impl Tables<'_> {
    /// pprof prints names to a terminal as they are.
    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry(printable(text)).or_insert_with_key(|text| {
            self.profile.strings.push(text.clone());
            self.profile.strings.len() as u64 - 1
        })
    }

    /// As if the code were loaded at the file's own addresses. It grows to hold each location.
    fn mapping(&mut self, index: u32) -> u32 {
        if let Some(id) = self.mappings.get(&index) {
            return *id;
        }
        let object = &self.snapshot.objects[index as usize];
        let code = object.segments.iter().find(|it| it.executable).copied().unwrap_or_default();
        let mapping = Mapping {
            id: self.profile.mappings.len() as u32 + 1,
            // pprof expects whole pages, as in a real mapping.
            start: code.address & !0xfff,
            limit: code.address.saturating_add(code.size),
            file_offset: code.offset & !0xfff,
            path: self.string(&object.path),
            build_id: self.string(&hex::encode(&object.build_id)),
            // Or pprof would take names from whatever file is at that path where it runs.
            has_functions: true,
            ..Mapping::default()
        };
        self.profile.mappings.push(mapping);
        *self.mappings.entry(index).or_insert(self.profile.mappings.len() as u32)
    }

    fn line(&mut self, call: Call) -> Line {
        let position = call.position.map(|position| &self.snapshot.positions[position as usize]);
        let (source, next) = (position.map(|it| it.source), self.functions.len() as u32 + 1);
        let id = *self.functions.entry((call.label, source)).or_insert(next);
        if id == next {
            let name = self.string(&self.calls.labels[call.label as usize].name.clone());
            let source = source.map(|source| &self.snapshot.sources[source as usize]);
            let path = source.map_or(0, |source| self.string(&source.path));
            self.profile.functions.push(Function { id, name, path });
        }
        Line { function: id, line: position.map_or(0, |position| position.line) }
    }

    fn location(&mut self, index: u32) -> u32 {
        let (index, site) = (index as usize, &self.snapshot.sites[index as usize]);
        if self.locations[index] == 0 {
            let calls = std::mem::take(&mut self.calls.at_site[index]);
            let location = Location {
                id: self.profile.locations.len() as u32 + 1,
                mapping: self.mapping(site.place.object),
                address: self.snapshot.address(site.place).unwrap_or(site.place.offset),
                lines: calls.into_iter().rev().map(|call| self.line(call)).collect(),
            };
            let mapping = &mut self.profile.mappings[location.mapping as usize - 1];
            mapping.limit = mapping.limit.max(location.address.saturating_add(1));
            if site.position.is_some() {
                (mapping.has_paths, mapping.has_lines, mapping.has_inlined) = (true, true, true);
            }
            self.locations[index] = location.id;
            self.profile.locations.push(location);
        }
        self.locations[index]
    }

    fn labels(&mut self, Cgroup { path, pod, .. }: &Cgroup) -> Vec<Label> {
        let of_pod = pod.iter().flat_map(|pod| {
            [("namespace", &pod.namespace), ("pod", &pod.name), ("container", &pod.container)]
        });
        let labels = [("cgroup", path)].into_iter().chain(of_pod).filter(|it| !it.1.is_empty());
        labels.map(|(key, text)| Label { key: self.string(key), text: self.string(text) }).collect()
    }

    fn describe(&mut self) {
        let Snapshot { events, samples, objects, notes, .. } = self.snapshot;
        self.string("");
        for event in events {
            let hits = if events.len() == 1 { "samples" } else { &format!("{event}_samples") };
            let unit = if profile::is_clock(event) { "nanoseconds" } else { "count" };
            for (name, unit) in [(hits, "count"), (event, unit)] {
                let kind = ValueType { name: self.string(name), unit: self.string(unit) };
                self.profile.sample_types.push(kind);
            }
        }
        self.profile.default_sample_type = self.string(&events[0]);
        self.profile.comments = notes.iter().map(|note| self.string(note)).collect();
        self.profile.time_nanos = self.snapshot.start_unix_ns;
        self.profile.duration_nanos = self.snapshot.duration_ns;

        // pprof takes the first mapping for the program's own.
        let mut hits = vec![0; objects.len()];
        samples.iter().for_each(|sample| hits[sample.object as usize] += sample.hits);
        let sampled = (0..objects.len()).filter(|index| hits[*index] > 0);
        let main = sampled.max_by_key(|&index| (!objects[index].is_kernel, hits[index]));
        main.into_iter().for_each(|main| _ = self.mapping(main as u32));
    }
}

/// Gzipped. Where there are no stacks, each sample has the one location.
pub fn write(out: &mut dyn Write, snapshot: &Snapshot) -> Result<()> {
    let snapshot = &*profile::complete(snapshot)?;
    ensure!(
        snapshot.events.len() <= MOST_EVENTS,
        "it has more than the limit of {MOST_EVENTS} events; choose one with --event"
    );
    ensure!(
        functions::totals(snapshot).iter().all(|it| i64::try_from(it.hits | it.period).is_ok()),
        "its samples add up to more than pprof's 63 bits"
    );
    let mut tables = Tables {
        snapshot,
        calls: Calls::new(snapshot),
        profile: Profile::default(),
        strings: HashMap::default(),
        mappings: HashMap::default(),
        functions: HashMap::default(),
        locations: vec![0; snapshot.sites.len()],
    };
    tables.describe();

    let mut out = BufWriter::with_capacity(1 << 16, GzEncoder::new(out, Compression::fast()));
    let (mut labels, mut bytes) = (vec![None; snapshot.cgroups.len()], Vec::new());
    for stack in &snapshot.stacks {
        let mut values = vec![0; 2 * snapshot.events.len()];
        values[2 * stack.event as usize..][..2].copy_from_slice(&[stack.hits, stack.period]);
        let cgroup = stack.cgroup as usize;
        let labels = labels[cgroup].get_or_insert_with(|| tables.labels(&snapshot.cgroups[cgroup]));
        let locations = snapshot.sites_from(stack.frame).map(|site| tables.location(site));
        let sample = Sample { locations: locations.collect(), values, labels: labels.clone() };
        bytes.clear();
        prost::encoding::message::encode(SAMPLES, &sample, &mut bytes);
        out.write_all(&bytes)?;
    }
    out.write_all(&tables.profile.encode_to_vec())?;
    out.into_inner().map_err(|error| error.into_error())?.finish()?;
    Ok(())
}
