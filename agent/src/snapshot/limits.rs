//! Bounds on the memory and the work that a snapshot can ask for, however small its file is.

use anyhow::{Result, ensure};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::{
    Cgroup, Count, Counter, Flow, Frame, Function, Line, Object, Place, Position, Sample, Segment,
    Site, Snapshot, Source, Stack, Tally, Value,
};

/// The memory of a decoded snapshot. Two bytes of a message can stand for a hundred.
pub const MOST_MEMORY: usize = 2 << 30;
/// Counters, ratios and sampled events, of each.
const MOST_EVENTS: usize = 4096;
/// Twice what the unwinder makes, which leaves room for the kernel's part.
const DEEPEST_STACK: u32 = 32_768;
const DEEPEST_INLINING: u64 = 128;
/// The sites and frames, each with the functions that are inlined at it.
const MOST_CALLS: u64 = 32 << 20;
/// The names, as often as a report or an export has to spell them out.
const MOST_TEXT: u64 = 8 << 30;

/// The tag and the bytes of each field that has a length. It ends at damage, which decoding names.
fn fields(mut message: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        // The end would be an error too, but one that allocates.
        while !message.is_empty() {
            let (tag, kind) = decode_key(&mut message).ok()?;
            if kind == WireType::LengthDelimited {
                let length = decode_varint(&mut message).ok()?;
                return Some((tag, message.split_off(..usize::try_from(length).ok()?)?));
            }
            skip_field(kind, tag, &mut message, DecodeContext::default()).ok()?;
        }
        None
    })
}

/// For a field of [`Snapshot`], the size of an item, and the tag and item size of each list in it.
fn sizes(tag: u32) -> (usize, &'static [(u32, usize)]) {
    /// A string, or an entry of a map with its share of a half-full node.
    const TEXT: usize = 96;
    match tag {
        5 => (size_of::<Counter>(), &[(3, TEXT)]),
        7 => (size_of::<Cgroup>(), const { &[(2, size_of::<Count>())] }),
        9 => (size_of::<Object>(), const { &[(6, size_of::<Segment>())] }),
        10 => (size_of::<Function>(), const { &[(7, size_of::<Line>()), (8, TEXT)] }),
        11 => (size_of::<Sample>(), &[]),
        12 => (size_of::<Source>(), &[(2, TEXT)]),
        13 => (size_of::<Position>(), &[]),
        17 => (size_of::<Tally>(), const { &[(3, size_of::<Value>())] }),
        18 | 19 => (size_of::<Flow>(), &[]),
        20 => (size_of::<Site>(), &[]),
        21 => (size_of::<Frame>(), &[]),
        22 => (size_of::<Stack>(), &[]),
        _ => (TEXT, &[]),
    }
}

/// Refuses a message, before it is decoded, whose items would take too much memory.
pub fn check_message(message: &[u8]) -> Result<()> {
    let mut memory = 0;
    for (tag, item) in fields(message) {
        let (size, lists) = sizes(tag);
        memory += size;
        for &(list, size) in lists {
            let items = fields(item).filter(|(tag, _)| *tag == list).count();
            // A list starts with room for four.
            memory += size * if items == 0 { 0 } else { items.max(4) };
        }
        ensure!(memory <= MOST_MEMORY, "it needs more than {} GiB of memory", MOST_MEMORY >> 30);
    }
    Ok(())
}

/// What it takes to show something: the functions that are running there, and the bytes of names.
#[derive(Clone, Copy, Default)]
struct Cost {
    calls: u64,
    text: u64,
}

fn length(text: &str) -> u64 {
    text.len() as u64
}

impl Snapshot {
    fn place_text(&self, place: Place) -> u64 {
        let object = &self.objects[place.object as usize];
        let name = place.function.map_or(0, |it| length(&self.functions[it as usize].name));
        name + length(&object.path) + length(&object.why_unnamed)
    }

    fn owner_text(&self, event: u32, cgroup: u32) -> u64 {
        length(&self.events[event as usize]) + length(&self.cgroups[cgroup as usize].path)
    }

    fn position_costs(&self) -> Result<Vec<Cost>> {
        let mut costs: Vec<Cost> = Vec::with_capacity(self.positions.len());
        for Position { source, line, inlined, caller } in &self.positions {
            let Cost { calls, text } = caller.map_or(Cost::default(), |it| costs[it as usize]);
            ensure!(
                calls < DEEPEST_INLINING,
                "it has more than {DEEPEST_INLINING} levels of inlining"
            );
            let Source { path, lines } = &self.sources[*source as usize];
            let own = length(inlined) + length(path) + lines.get(line).map_or(0, |it| length(it));
            // Even an empty name has its keys and its numbers.
            costs.push(Cost { calls: calls + 1, text: text + own + 32 });
        }
        Ok(costs)
    }

    /// Of the rows of a report.
    fn row_texts(&self) -> impl Iterator<Item = u64> {
        let counters = self.counters.iter().map(|it| &it.name);
        let columns = counters.chain(self.ratios.iter().map(|it| &it.name)).chain(&self.events);
        let (count, names) = columns.fold((0, 0), |sum, name| (sum.0 + 1, sum.1 + length(name)));
        let cgroups = self.cgroups.iter().map(move |Cgroup { path, pod, .. }| {
            let pod = pod.iter().flat_map(|pod| [&pod.namespace, &pod.name, &pod.container]);
            names + count * (pod.chain([path]).map(|name| length(name)).sum::<u64>() + 64)
        });
        let key = |sample: &Sample| (sample.event, sample.cgroup, sample.object, sample.function);
        let functions = self.samples.chunk_by(move |a, b| key(a) == key(b)).map(|samples| {
            self.owner_text(samples[0].event, samples[0].cgroup)
                + self.place_text(samples[0].place())
        });
        let flows = self.edges.iter().chain(&self.runs).map(|Flow { span, .. }| {
            let ends = self.place_text(span.from) + self.place_text(span.to);
            self.owner_text(span.event, span.cgroup) + ends
        });
        let tallies = self.tallies.iter().map(|tally| {
            let Counter { name, by, histogram, .. } = &self.counters[tally.counter as usize];
            let cgroup = &self.cgroups[tally.cgroup as usize].path;
            by.iter().chain([name, histogram, cgroup]).map(|name| length(name)).sum()
        });
        cgroups.chain(functions).chain(flows).chain(tallies)
    }

    /// Its indices are in range.
    pub fn check_work(&self) -> Result<()> {
        let events = self.counters.len().max(self.ratios.len()).max(self.events.len());
        ensure!(events <= MOST_EVENTS, "it has more than {MOST_EVENTS} events");
        let mut depths: Vec<u32> = Vec::with_capacity(self.frames.len());
        for frame in &self.frames {
            let depth = frame.caller.map_or(0, |caller| depths[caller as usize]);
            ensure!(depth < DEEPEST_STACK, "it has a stack of more than {DEEPEST_STACK} frames");
            depths.push(depth + 1);
        }

        let positions = self.position_costs()?;
        let at = |position: Option<u32>| {
            position.map_or(Cost { calls: 1, text: 0 }, |position| positions[position as usize])
        };
        let in_frames = self.frames.iter().map(|frame| &self.sites[frame.site as usize]);
        let calls: u64 = self.sites.iter().chain(in_frames).map(|it| at(it.position).calls).sum();
        ensure!(calls <= MOST_CALLS, "its stacks have more than {MOST_CALLS} distinct calls");

        let sites = self.sites.iter().map(|it| self.place_text(it.place) + at(it.position).text);
        // A line is shown with each of its instructions, here taken to be of the longest kind.
        let lines = self.functions.iter().flat_map(|function| {
            let size = function.code.len() as u64;
            let ends = function.lines.iter().skip(1).map(|line| line.offset).chain([size]);
            function.lines.iter().zip(ends).map(move |(line, end)| {
                let instructions = end.min(size).saturating_sub(line.offset) / 16 + 1;
                at(line.position).text.saturating_mul(instructions)
            })
        });
        let text = self.row_texts().chain(sites).chain(lines).fold(0, u64::saturating_add);
        ensure!(text <= MOST_TEXT, "its names come to more than {} GiB of text", MOST_TEXT >> 30);
        Ok(())
    }
}
