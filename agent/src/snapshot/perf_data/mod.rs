//! Reads the files of `perf record`.

mod container;
mod layout;
mod replay;

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use bytes::Buf;

use self::container::{BIG_ENDIAN_MAGIC, MAGIC, Outcome, Sink};
use self::layout::{Layout, Sample};
use self::replay::Replay;
pub use self::replay::{Folder, InProcess, Point, Profile};
use super::Snapshot;
use crate::names::{self, until_nul};
use crate::resolve::records::{self, Record};
use crate::sys::perf::abi;

const HEADER_BUILD_ID: u32 = 67;
const FINISHED_ROUND: u32 = 68;
const MOST_EVENTS: usize = 4096;

pub fn has_magic(start: &[u8]) -> bool {
    start.starts_with(MAGIC) || start.starts_with(BIG_ENDIAN_MAGIC)
}

/// A recording, with its addresses turned into offsets in files that have not yet been looked for.
pub struct Import {
    /// It has the events, the losses and the notes.
    pub heading: Snapshot,
    /// For each event, its `branch_sample_type`.
    pub branch_types: Vec<u64>,
    pub profile: Profile,
    pub build_ids: HashMap<Vec<u8>, Vec<u8>>,
    pub cgroups: HashMap<u64, String>,
}

struct Reader<'a> {
    layouts: Vec<Layout>,
    by_id: HashMap<u64, usize>,
    /// The last count of each id, and of each thread where they have their own.
    readings: HashMap<(u64, Option<u32>), u64>,
    replay: Replay<'a>,
    heading: Snapshot,
    build_ids: HashMap<Vec<u8>, Vec<u8>>,
    cgroups: HashMap<u64, String>,
    /// Stands in for the time of a record that has none.
    latest: u64,
}

pub fn read(mut input: impl Read, folder: &dyn Folder, keeps_chains: bool) -> Result<Import> {
    let mut magic = [0; 8];
    input.read_exact(&mut magic)?;
    ensure!(magic == *MAGIC, "it was recorded on a big-endian machine, which is not supported");
    let mut reader = Reader {
        layouts: Vec::new(),
        by_id: HashMap::new(),
        readings: HashMap::new(),
        replay: Replay::new(folder, keeps_chains),
        heading: Snapshot { lost: [("map_full".into(), 0)].into(), ..Snapshot::default() },
        build_ids: HashMap::new(),
        cgroups: HashMap::new(),
        latest: 0,
    };
    let outcome = container::read(Read::chain(magic.as_slice(), input), &mut reader)?;
    let Reader { layouts, replay, mut heading, build_ids, cgroups, .. } = reader;
    let profile = replay.finish()?;
    match outcome {
        Outcome::Partial(error) if profile.samples.is_empty() => return Err(error),
        Outcome::Partial(error) => {
            heading.notes.push(format!("only a part of the recording could be read: {error:#}"))
        }
        Outcome::Whole if layouts.is_empty() => bail!("it describes no event"),
        Outcome::Whole => {}
    }
    if let Some(place) = layouts.iter().find_map(Layout::other_callers).filter(|_| keeps_chains) {
        heading.notes.push(format!(
            "callers in user code are left out, as the recording has them only in {place}; \
             record with `perf record --call-graph fp` or `agent trace -g`"
        ));
    }
    heading.duration_ns = profile.times.map_or(0, |(first, last)| last - first);
    // perf adds dummy events last, only to get records of mappings.
    let used = layouts.iter().enumerate().rposition(|(index, layout)| {
        !layout.is_dummy || profile.samples.keys().any(|key| key.0 as usize == index)
    });
    heading.events = layouts[..used.map_or(0, |last| last + 1)]
        .iter()
        .map(|layout| layout.name.clone())
        .collect();
    let branch_types = layouts.iter().map(|layout| layout.branch_types).collect();
    Ok(Import { heading, branch_types, profile, build_ids, cgroups })
}

fn string(data: &mut &[u8]) -> Result<String> {
    let length = data.try_get_u32_le()? as usize;
    Ok(names::from_bytes(until_nul(data.split_off(..length).context("a name is cut short")?)))
}

impl Reader<'_> {
    /// The events that a sample counts for, each with its period. As in perf, those are the members
    /// of a `:S` group that have counted since the sample before.
    fn periods(&mut self, event: usize, sample: &Sample) -> Vec<(u32, u64)> {
        if sample.readings.is_empty() {
            return vec![(event as u32, sample.period)];
        }
        let thread = self.layouts[event].is_inherited.then_some(sample.thread);
        let gain = |&(id, count): &(u64, u64)| {
            let member = *self.by_id.get(&id)? as u32;
            let last = self.readings.insert((id, thread), count).unwrap_or(0);
            // A thread that gets the id of one that has ended starts from 0.
            Some((member, count.checked_sub(last).unwrap_or(count))).filter(|(_, gain)| *gain > 0)
        };
        sample.readings.iter().filter_map(gain).collect()
    }

    fn add_build_id(&mut self, misc: u16, body: &[u8]) -> Result<()> {
        const HAS_SIZE: u16 = 1 << 15;
        let (id, path) = body
            .get(4..)
            .and_then(|body| body.split_at_checked(24))
            .context("a build id is cut short")?;
        let size = if misc & HAS_SIZE == 0 { 20 } else { usize::from(id[20]).min(20) };
        self.build_ids.insert(until_nul(path).into(), id[..size].into());
        Ok(())
    }

    fn name_events(&mut self, mut data: &[u8]) -> Result<()> {
        let (count, attr_size) = (data.try_get_u32_le()?, data.try_get_u32_le()?);
        for layout in self.layouts.iter_mut().take(count as usize) {
            data.split_off(..attr_size as usize).context("an event is cut short")?;
            let ids = data.try_get_u32_le()?;
            layout.name = string(&mut data)?;
            data.split_off(..8 * ids as usize).context("an event is cut short")?;
        }
        Ok(())
    }
}

impl Sink for Reader<'_> {
    fn attr(&mut self, attr: &[u8], ids: &[u8]) -> Result<()> {
        ensure!(self.layouts.len() < MOST_EVENTS, "it has more than {MOST_EVENTS} events");
        self.by_id.extend(
            ids.as_chunks().0.iter().map(|id| (u64::from_le_bytes(*id), self.layouts.len())),
        );
        self.layouts.push(Layout::new(attr));
        Ok(())
    }

    /// The numbers are those of tools/perf/util/header.h.
    fn feature(&mut self, number: u64, mut data: &[u8]) -> Result<()> {
        match number {
            2 => {
                while let Some(mut header) = data.split_off(..8) {
                    let (_, misc, size) =
                        (header.get_u32_le(), header.get_u16_le(), header.get_u16_le());
                    self.add_build_id(
                        misc,
                        data.split_off(..usize::from(size).wrapping_sub(8)).unwrap_or_default(),
                    )?;
                }
            }
            3 => self.heading.host = string(&mut data)?,
            4 => self.heading.kernel = string(&mut data)?,
            12 => self.name_events(data)?,
            _ => {}
        }
        Ok(())
    }

    fn record(&mut self, kind: u32, misc: u16, mut body: &[u8]) -> Result<()> {
        let is_sample = kind == abi::PERF_RECORD_SAMPLE;
        let id = self
            .layouts
            .first()
            .filter(|_| self.layouts.len() > 1)
            .and_then(|first| first.id(is_sample, body));
        let event = id.and_then(|id| self.by_id.get(&id).copied()).unwrap_or(0);
        let layout = self.layouts.get(event).context("it has records but describes no event")?;
        let mut lose = |kind: &str, number: u64| {
            let lost = self.heading.lost.entry(kind.into()).or_default();
            *lost = lost.saturating_add(number);
        };
        match kind {
            abi::PERF_RECORD_SAMPLE => {
                let sample = layout.sample(body).context("a sample is damaged")?;
                self.latest = sample.time.unwrap_or(self.latest.wrapping_add(1));
                let (rules, periods) = (layout.branch_rules, self.periods(event, &sample));
                self.replay.hold(self.latest, event as u32, misc, &sample, periods, rules)?;
            }
            abi::PERF_RECORD_LOST => {
                lose("perf_records", body.try_get_u64_le().and_then(|_id| body.try_get_u64_le())?)
            }
            abi::PERF_RECORD_LOST_SAMPLES => lose("perf_samples", body.try_get_u64_le()?),
            abi::PERF_RECORD_CGROUP => {
                let id = body.try_get_u64_le()?;
                self.cgroups.insert(
                    id,
                    format!("/{}", names::from_bytes(until_nul(body)).trim_start_matches('/')),
                );
            }
            HEADER_BUILD_ID => self.add_build_id(misc, body)?,
            FINISHED_ROUND => self.replay.end_round()?,
            _ => {
                let time = layout.trailer_time(body).unwrap_or(self.latest.wrapping_add(1));
                if let Some((pid, change)) =
                    records::parse(kind, misc, body).context("a record is damaged")?
                {
                    let has_build_id = kind == abi::PERF_RECORD_MMAP2
                        && u32::from(misc) & abi::PERF_RECORD_MISC_MMAP_BUILD_ID != 0;
                    // It takes the place of the device and the inode, which were found to be there.
                    let build_id = has_build_id
                        .then(|| body[36..56][..usize::from(body[32]).min(20)].to_vec());
                    self.replay.add(Record { time, pid, change }, build_id);
                }
            }
        }
        Ok(())
    }
}
