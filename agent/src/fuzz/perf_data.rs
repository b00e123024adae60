//! perf.data: records of the right kinds with odd contents, in each framing, and then damaged.

use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{damage, number, outputs, run};
use crate::resolve::{Detail, recorded};
use crate::snapshot::{Snapshot, perf_data};
use crate::sys::perf::abi::*;

const MAGIC: u64 = u64::from_le_bytes(*b"PERFILE2");
const PID: u64 = 1;
const START: u64 = 0x40_0000;
const PATH: u64 = u64::from_le_bytes(*b"/app\0\0\0\0");

fn record(kind: u32, misc: u16, body: &[u64]) -> Vec<u64> {
    let size = 8 + 8 * body.len() as u64;
    [&[u64::from(kind) | u64::from(misc) << 32 | size << 48], body].concat()
}

fn mapping() -> Vec<u64> {
    record(PERF_RECORD_MMAP, 2, &[PID, START, 0x5000, 0, PATH, 0, 0, 0, 0])
}

/// A sound recording, with a sample at each of these offsets in `/app`.
pub fn recording_of(offsets: &[u64]) -> Vec<u8> {
    let attr = vec![1 | 32 << 32, 0, 1, (PERF_SAMPLE_IP | PERF_SAMPLE_TID).into()];
    let sample = |offset: &u64| record(PERF_RECORD_SAMPLE, 2, &[START + offset, PID]);
    let records = mapping().into_iter().chain(offsets.iter().flat_map(sample));
    bytemuck::cast_slice(&in_pipe_mode(&[attr], &Vec::from_iter(records))).into()
}

/// Most are small, so that a sample is often sound whichever of its words are taken as counts.
fn word() -> impl Strategy<Value = u64> {
    let special = [
        PERF_CONTEXT_KERNEL,
        PERF_CONTEXT_USER,
        PERF_CONTEXT_GUEST,
        PERF_CONTEXT_USER_DEFERRED,
        0xffff_ffff_8100_0000,
        PATH,
        u64::from_le_bytes(*b"[vdso]\0\0"),
        u64::from_le_bytes(*b"/a\x07\xff/../"),
    ];
    prop_oneof![
        12 => 0..5_u64,
        4 => START..START + 0x6000,
        2 => select(special.to_vec()),
        2 => number(),
    ]
}

fn attr() -> impl Strategy<Value = Vec<u64>> {
    let usual = u64::from(PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME);
    let fields = (any::<[u64; 2]>(), prop::bool::weighted(0.9))
        .prop_map(move |([a, b], is_usual)| a & b | if is_usual { usual } else { 0 });
    (0..2_u64, 0..11_u64, number(), fields, any::<[u64; 3]>(), 0..4_u64).prop_map(
        |(kind, config, period, fields, [read, flags, branches], registers)| {
            let start = [kind | 104 << 32, config, period, fields, read, flags];
            [&start[..], &[0, 0, 0, branches, registers, 0, registers]].concat()
        },
    )
}

fn any_record() -> impl Strategy<Value = Vec<u64>> {
    let misc = || prop_oneof![4 => Just(2), 1 => any::<u16>()];
    let kinds = vec![1, 2, 3, 4, 7, 10, 13, 19, 64, 66, 67, 68, 68, 71, 80, 81, 83];
    prop_oneof![
        4 => (misc(), word(), vec(word(), 30..50)).prop_map(|(misc, address, rest)| {
            record(PERF_RECORD_SAMPLE, misc, &[vec![address, PID], rest].concat())
        }),
        1 => (select(kinds), misc(), vec(word(), 0..16))
            .prop_map(|(kind, misc, body)| record(kind, misc, &body)),
    ]
}

/// The events have the ids from 0.
fn in_pipe_mode(attrs: &[Vec<u64>], records: &[u64]) -> Vec<u64> {
    let attrs =
        attrs.iter().zip(0..).flat_map(|(attr, id)| record(64, 0, &[attr, &[id][..]].concat()));
    [MAGIC, 16].into_iter().chain(attrs).chain(records.iter().copied()).collect()
}

/// It has the features that are read: build ids, the host, the kernel and the events' names.
fn in_file_mode(attrs: &[Vec<u64>], records: &[u64], features: &[Vec<u64>; 4]) -> Vec<u64> {
    let (count, size) = (attrs.len() as u64, 8 * records.len() as u64);
    let (first_attr, data) = (104 + 8 * count, 104 + 128 * count);
    let mut words = vec![MAGIC, 104, 120, first_attr, 120 * count, data, size, 0, 0];
    words.extend([0b1_0000_0001_1100, 0, 0, 0].into_iter().chain(0..count));
    words.extend(attrs.iter().zip(0..).flat_map(|(it, id)| [it, &[104 + 8 * id, 8][..]].concat()));
    words.extend(records);
    let mut next = data + size + 64;
    for size in features.iter().map(|feature| 8 * feature.len() as u64) {
        words.extend([next, size]);
        next += size;
    }
    [words, features.concat()].concat()
}

fn compressed(records: &[u64]) -> Vec<u64> {
    let packed = zstd::encode_all(bytemuck::cast_slice::<_, u8>(records), 1).unwrap();
    let part = |part: &[u8]| {
        record(83, 0, &[vec![part.len() as u64], bytemuck::pod_collect_to_vec(part)].concat())
    };
    packed.chunks(300).flat_map(part).collect()
}

fn recording() -> impl Strategy<Value = Vec<u64>> {
    let build_id = vec(word(), 4..8).prop_map(|body| record(0, 1 << 15, &body));
    let names = vec(word(), 0..9).prop_map(|rest| [vec![1, 1 | 8 << 32], rest].concat());
    let features = (build_id, vec(word(), 1..3), vec(word(), 1..3), names);
    (vec(attr(), 1..4), vec(any_record(), 0..12), prop::option::of(features), any::<bool>())
        .prop_map(|(attrs, records, features, is_compressed)| {
            let records = [mapping(), records.concat()].concat();
            let records = if is_compressed { compressed(&records) } else { records };
            match features {
                Some(features) => in_file_mode(&attrs, &records, &features.into()),
                None => in_pipe_mode(&attrs, &records),
            }
        })
}

pub fn import(bytes: &[u8], symfs: &Path) -> anyhow::Result<Snapshot> {
    let import = perf_data::read(bytes, &perf_data::InProcess, true)?;
    recorded::resolve(&import, Some(symfs), None, &Detail::All)
}

#[test]
fn recordings() {
    let symfs = tempfile::tempdir().unwrap();
    std::fs::copy("/bin/true", symfs.path().join("app")).unwrap();
    run(300, (recording(), damage()), |(words, damage)| {
        let mut bytes = bytemuck::cast_slice(&words).into();
        damage.apply(&mut bytes);
        import(&bytes, symfs.path()).map(outputs::check).is_ok()
    });
}
