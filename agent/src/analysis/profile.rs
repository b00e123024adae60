//! Stacks for an export: one for every sample, so that its totals are the report's, and not too many.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

use super::functions::Weight;
use crate::snapshot::{Frame, Object, Place, Sample, Site, Snapshot, Stack, TRUNCATED};

/// The frames of all stacks, each of which pprof's format and folded text spell out in full.
const MOST_FRAMES: u64 = 1 << 28;

/// The calls in the trees of all cgroups, each of which has its own.
const MOST_IN_TREES: usize = 1 << 27;

/// Refuses what would take too long to sum by cgroup: many cgroups that share very deep stacks.
pub fn check_trees(snapshot: &Snapshot) -> Result<()> {
    let inlined = |position: u32| snapshot.inlining(&snapshot.positions[position as usize]).count();
    let calls = Vec::from_iter(snapshot.sites.iter().map(|it| 1 + it.position.map_or(0, inlined)));
    let mut stacks = Vec::from_iter(&snapshot.stacks);
    stacks.sort_unstable();
    // For each frame, the last tree that had it.
    let (mut owners, mut all) = (vec![None; snapshot.frames.len()], 0);
    for stack in stacks {
        let (owner, mut next) = (Some((stack.event, stack.cgroup)), Some(stack.frame));
        while let Some(index) = next.filter(|index| owners[*index as usize] != owner) {
            let Frame { site, caller } = snapshot.frames[index as usize];
            (owners[index as usize], next) = (owner, caller);
            all += calls[site as usize];
        }
        ensure!(
            all <= MOST_IN_TREES,
            "its cgroups' call trees have more than the limit of {MOST_IN_TREES} calls; choose a part with --cgroup"
        );
    }
    Ok(())
}

/// Whether the period of a sampled event is in nanoseconds.
pub fn is_clock(event: &str) -> bool {
    ["cpu-clock", "task-clock"].iter().any(|clock| event.to_ascii_lowercase().starts_with(clock))
}

/// Takes from `pool` as much of `wanted` as it has.
fn take(pool: &mut Weight, wanted: Weight) -> Weight {
    let taken = Weight { hits: wanted.hits.min(pool.hits), period: wanted.period.min(pool.period) };
    *pool = Weight { hits: pool.hits - taken.hits, period: pool.period - taken.period };
    taken
}

fn innermost(snapshot: &Snapshot, stack: &Stack) -> Place {
    snapshot.sites[snapshot.frames[stack.frame as usize].site as usize].place
}

/// A stack that was lost is stored as a bare cut, though the samples know its innermost place.
fn is_lost(snapshot: &Snapshot, stack: &Stack) -> bool {
    snapshot.objects[innermost(snapshot, stack).object as usize].path == TRUNCATED
}

/// The samples that no stack accounts for.
fn stackless(snapshot: &Snapshot) -> Vec<Sample> {
    let (mut missing, mut stacked) = (HashMap::<_, Weight>::default(), HashMap::default());
    for sample in &snapshot.samples {
        *missing.entry((sample.event, sample.cgroup)).or_default() += sample;
    }
    for stack in snapshot.stacks.iter().filter(|stack| !is_lost(snapshot, stack)) {
        let (owner, weight) = ((stack.event, stack.cgroup), Weight::from(stack));
        *stacked.entry((owner, innermost(snapshot, stack))).or_default() += weight;
        take(missing.entry(owner).or_default(), weight);
    }
    let rest = |sample: &Sample| {
        let (owner, mut weight) = ((sample.event, sample.cgroup), Weight::from(sample));
        if let Some(stacked) = stacked.get_mut(&(owner, sample.place())) {
            let accounted = take(stacked, weight);
            take(&mut weight, accounted);
        }
        // A stack's innermost place can be unnamed where the sample's is not, or the reverse.
        let Weight { hits, period } = take(missing.get_mut(&owner)?, weight);
        (hits | period != 0).then_some(Sample { hits, period, ..*sample })
    };
    snapshot.samples.iter().filter_map(rest).collect()
}

fn position(snapshot: &Snapshot, place: Place) -> Option<u32> {
    let lines = &snapshot.functions[place.function? as usize].lines;
    lines[..lines.partition_point(|line| line.offset <= place.offset)].last()?.position
}

fn push_frame(snapshot: &mut Snapshot, place: Place, caller: Option<u32>) -> u32 {
    snapshot.sites.push(Site { place, position: position(snapshot, place) });
    snapshot.frames.push(Frame { site: snapshot.sites.len() as u32 - 1, caller });
    snapshot.frames.len() as u32 - 1
}

/// Gives each sample that has no stack one of its own place. If its event has other stacks, then
/// this one was lost or is from a merged snapshot without `-g`, and it counts as cut short.
pub fn complete(snapshot: &Snapshot) -> Result<Cow<'_, Snapshot>> {
    ensure!(!snapshot.events.is_empty(), "it has no samples: trace without `--sample none`");
    let mut depths: Vec<u64> = Vec::with_capacity(snapshot.frames.len());
    for frame in &snapshot.frames {
        depths.push(frame.caller.map_or(0, |caller| depths[caller as usize]) + 1);
    }
    ensure!(
        snapshot.stacks.iter().map(|it| depths[it.frame as usize]).sum::<u64>() <= MOST_FRAMES,
        "its stacks add up to more than the limit of {MOST_FRAMES} frames; choose a part with --cgroup"
    );
    let mut has_stacks = vec![false; snapshot.events.len()];
    snapshot.stacks.iter().for_each(|stack| has_stacks[stack.event as usize] = true);
    let (mut whole, mut frames, mut cut) = (Cow::Borrowed(snapshot), HashMap::default(), None);
    if snapshot.stacks.iter().any(|stack| is_lost(snapshot, stack)) {
        whole.to_mut().stacks.retain(|stack| !is_lost(snapshot, stack));
    }
    for sample in stackless(snapshot) {
        let (whole, Sample { event, cgroup, hits, period, .. }) = (whole.to_mut(), sample);
        let caller = has_stacks[event as usize].then(|| {
            *cut.get_or_insert_with(|| {
                let object = whole.objects.len() as u32;
                whole.objects.push(Object { path: TRUNCATED.into(), ..Object::default() });
                push_frame(whole, Place { object, ..Place::default() }, None)
            })
        });
        let frame = *frames
            .entry((sample.place(), caller))
            .or_insert_with(|| push_frame(whole, sample.place(), caller));
        whole.stacks.push(Stack { event, cgroup, frame, hits, period });
    }
    if let Cow::Owned(whole) = &whole {
        whole.check_work().context("it is past a limit; choose a part with --cgroup")?;
    }
    Ok(whole)
}
