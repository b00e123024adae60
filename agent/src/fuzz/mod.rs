//! Random input for the parsers that the project wrote, and for what takes their results.
//!
//! Each test runs one round with a fixed seed. `cargo fuzz-parsers` goes on with new seeds for
//! `AGENT_FUZZ_SECONDS`, and has overflow checks on. A finding becomes a test beside its parser.

mod counts;
mod events;
mod go;
mod outputs;
mod perf_data;
mod snapshots;

use std::cell::Cell;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::time::{ClockId, clock_gettime};

/// The inputs are small, so one that takes this much CPU time has found a cost that they do not bound.
const SLOWEST: Duration = Duration::from_secs(10);

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

/// `check` panics on a finding, and otherwise returns whether the parser accepted the input.
fn run<S: Strategy>(cases: u32, inputs: S, check: impl Fn(S::Value) -> bool) {
    let seconds = std::env::var("AGENT_FUZZ_SECONDS").map_or(0, |text| text.parse().unwrap());
    let (start, cpu_start, accepted) = (Instant::now(), cpu_time(), Cell::new(0));
    let mut tried = 0;
    for seed in 0.. {
        let config = Config {
            cases,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            max_shrink_iters: 2000,
            ..Config::default()
        };
        let result = TestRunner::new(config).run(&inputs, |input| {
            let before = cpu_time();
            accepted.set(accepted.get() + u32::from(check(input)));
            prop_assert!(cpu_time() - before < SLOWEST, "it is slow");
            Ok(())
        });
        result.unwrap_or_else(|finding| panic!("with the seed {seed}: {finding}"));
        tried += cases;
        if start.elapsed().as_secs() >= seconds {
            break;
        }
    }
    let (accepted, cpu) = (accepted.get(), cpu_time() - cpu_start);
    println!("{tried} inputs in {cpu:.0?} of CPU time, of which {accepted} were accepted");
    assert!(accepted > tried / 20, "too few inputs get past the parser to test what follows it");
}

/// Mostly the numbers at which indices, sizes and sums go wrong.
fn number() -> impl Strategy<Value = u64> {
    prop_oneof![
        4 => 0..5_u64,
        1 => 0..300_u64,
        2 => (select(&[8, 16, 31, 32, 62, 63, 64][..]), -2..2_i128)
            .prop_map(|(bit, distance)| ((1_i128 << bit) + distance) as u64),
        1 => any::<u64>(),
    ]
}

/// Up to `most` of `pieces` in a row, with some other characters among them.
fn text(pieces: &'static [&str], most: usize) -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        20 => select(pieces).prop_map(String::from),
        1 => any::<char>().prop_map(String::from),
        1 => number().prop_map(|number| number.to_string()),
    ];
    prop::collection::vec(piece, 0..=most).prop_map(|pieces| pieces.concat())
}

/// Places at which the low bytes of a number overwrite a file, and perhaps one at which it ends.
#[derive(Clone, Debug)]
struct Damage(Vec<(Index, u64, usize)>, Option<Index>);

fn damage() -> impl Strategy<Value = Damage> {
    let writes = prop::collection::vec((any::<Index>(), number(), select(&[1, 2, 4, 8][..])), 0..4);
    (writes, prop::option::weighted(0.1, any::<Index>())).prop_map(|(all, end)| Damage(all, end))
}

impl Damage {
    fn overwrite(&self, bytes: &mut [u8]) {
        for (place, number, size) in &self.0 {
            let start = place.index(bytes.len() / size) * size;
            bytes[start..][..*size].copy_from_slice(&number.to_le_bytes()[..*size]);
        }
    }

    fn apply(&self, bytes: &mut Vec<u8>) {
        self.overwrite(bytes);
        bytes.truncate(self.1.map_or(usize::MAX, |end| end.index(bytes.len())));
    }
}
