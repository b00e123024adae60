//! A baseline in the design of `perf stat --bpf-counters`, which Debian's perf lacks.
//!
//! At each `cgroup-switches` event of CPU 1, a program reads four counters and adds their gains to
//! the cgroup's. perf's own also walks the cgroup's ancestors, so it costs at least this much.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use agent_tests::cgroup::Cgroup;
use agent_tests::perf_event;

use crate::peers::{attach, bpf, map, program};

/// `context-switches`, `cpu-clock`, `cpu-migrations` and `page-faults`.
const COUNTED: [u64; 4] = [3, 0, 4, 2];
const CGROUP_SWITCHES: u64 = 11;
/// The count, and the times enabled and running.
const WORDS: usize = 3 * COUNTED.len();

pub struct Counters {
    sums: OwnedFd,
    ids: Vec<u64>,
    /// Closing the array would take the counters out of it.
    _held: (OwnedFd, Vec<File>),
}

fn op(code: u8, to: u8, from: u8, offset: i16, value: i32) -> u64 {
    u64::from(code)
        | u64::from(from << 4 | to) << 8
        | u64::from(offset as u16) << 16
        | u64::from(value as u32) << 32
}

fn instructions(events: &OwnedFd, last: &OwnedFd, sums: &OwnedFd) -> Vec<u64> {
    let of_map = |map: &OwnedFd| [op(0x18, 1, 1, 0, map.as_raw_fd()), 0];
    let (call, set) =
        (|helper| op(0x85, 0, 0, 0, helper), |register, value| op(0xb7, register, 0, 0, value));
    let on_stack =
        |register, offset| [op(0xbf, register, 10, 0, 0), op(0x07, register, 0, 0, offset)];
    let (load, store) =
        (|to, from, at| op(0x79, to, from, at, 0), |to, at, from| op(0x7b, to, from, at, 0));
    // The value of the key on the stack goes to `register`; without one, the program ends.
    let look_up = |map, register| {
        [
            &of_map(map)[..],
            &on_stack(2, -8),
            &[call(1), op(0x55, 0, 0, 1, 0), 0x95, op(0xbf, register, 0, 0, 0)],
        ]
        .concat()
    };
    let mut code = [
        &[op(0x7a, 10, 0, -8, 0)],
        &*look_up(last, 6),
        &[call(80), store(10, -8, 0)],
        &look_up(sums, 7),
    ]
    .concat();
    for counter in 0..COUNTED.len() as i16 {
        code.extend(
            [
                &of_map(events)[..],
                &[set(2, counter.into())],
                &on_stack(3, -32),
                &[set(4, 24), call(55)],
            ]
            .concat(),
        );
        for word in 0..3 {
            let at = 8 * (3 * counter + word);
            code.extend([
                load(1, 10, 8 * word - 32),
                load(2, 6, at),
                store(6, at, 1),
                op(0x1f, 1, 2, 0, 0),
            ]);
            code.extend([load(2, 7, at), op(0x0f, 2, 1, 0, 0), store(7, at, 2)]);
        }
    }
    [&*code, &[set(0, 0), 0x95]].concat()
}

/// Looks an element up (1) or updates it (2).
fn element<K, V>(command: u32, map: &OwnedFd, key: K, mut value: V) -> V {
    let attr = [map.as_raw_fd() as u64, &raw const key as u64, &raw mut value as u64, 0];
    // SAFETY: each caller gives a key and a value of the map's sizes.
    assert_eq!(unsafe { bpf(command, &attr) }, 0);
    value
}

impl Counters {
    pub fn start(cgroups: &[Cgroup]) -> Self {
        let size = 8 * WORDS as u64;
        let (events, last, sums) =
            (map(4, 4, 4, 4), map(2, 4, size, 1), map(1, 8, size, cgroups.len() as u64));
        let ids: Vec<_> =
            cgroups.iter().map(|cgroup| cgroup.directory.metadata().unwrap().ino()).collect();
        ids.iter().for_each(|id| _ = element(2, &sums, *id, [0_u64; WORDS]));
        let mut open = Vec::from(COUNTED.map(|config| perf_event::software(config, 0, 1)));
        open.iter()
            .zip(0_u32..)
            .for_each(|(event, index)| _ = element(2, &events, index, event.as_raw_fd()));
        let program = program(7, &instructions(&events, &last, &sums));
        open.push(attach(perf_event::software(CGROUP_SWITCHES, 1, 1), &program));
        Self { sums, ids, _held: (events, open) }
    }

    pub fn switches(&self) -> u64 {
        self.ids.iter().map(|id| element(1, &self.sums, *id, [0_u64; WORDS])[0]).sum()
    }
}
