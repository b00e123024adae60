//! Properties of counter deltas, and of scaling for multiplexing.

use agent_common::counters::advance;
use proptest::collection::vec;
use proptest::prelude::*;

use super::{number, run};
use crate::snapshot::Count;

fn sum(counts: impl IntoIterator<Item = Count>) -> Count {
    counts.into_iter().fold(Count::default(), |mut sum, count| {
        sum += count;
        sum
    })
}

/// The time for which a cgroup ran in an interval, and the part of it with a counter.
fn times() -> impl Strategy<Value = (u64, u64)> {
    (0..1_u64 << 30).prop_flat_map(|all| (Just(all), prop_oneof![Just(0), Just(all), 0..=all]))
}

#[test]
fn deltas_add_up_to_the_last_reading_whichever_reads_fail() {
    let step = (0..1_u64 << 50, prop::option::weighted(0.3, 1..4096_u64));
    run(500, (0..1_u64 << 62, vec(step, 0..50)), |(first, steps)| {
        let (mut last, mut truth, mut credited) = (first, first, first);
        for (gain, error) in steps {
            truth += gain;
            let gained = advance(&mut last, error.map_or(truth, u64::wrapping_neg));
            credited += gained;
            assert!(if error.is_some() { gained == 0 } else { credited == truth });
        }
        true
    });
}

#[test]
fn a_counter_that_starts_again_makes_no_spike() {
    run(500, (1..1_u64 << 62, 0..1_u64 << 62, 0..1_u64 << 40), |(mut last, again, gain)| {
        let again = again % last;
        assert_eq!([again, again + gain].map(|reading| advance(&mut last, reading)), [0, gain]);
        true
    });
}

#[test]
fn a_steady_rate_is_recovered_however_the_counter_was_shared() {
    run(500, (0..8_u64, vec(times(), 0..20)), |(rate, times)| {
        let count = sum(times.iter().map(|&(all, held)| Count::interval(rate * held, all, held)));
        let (all, held) = times.iter().fold((0, 0), |sums, it| (sums.0 + it.0, sums.1 + it.1));
        assert_eq!(count.estimate(), (held > 0 || all == 0).then_some(rate * all));
        assert_eq!((count.enabled_ns, count.running_ns), (all, held));
        true
    });
}

#[test]
fn any_readings_give_a_sum_that_never_decreases() {
    run(500, vec((number(), number(), number()), 0..20), |intervals| {
        let mut total = Count::default();
        for (raw, enabled, running) in intervals {
            let (interval, before) = (Count::interval(raw, enabled, running), total);
            assert!(interval.estimate().is_none_or(|scaled| scaled >= raw));
            total += interval;
            assert!(total.value >= before.value && (0.0..=1.0).contains(&total.running()));
            assert!(total.estimate().is_none_or(|estimate| estimate >= total.value));
        }
        true
    });
}

#[test]
fn a_parent_is_the_sum_of_its_childrens_estimates() {
    let interval = (0..1_u64 << 20, times())
        .prop_map(|(raw, (all, held))| Count::interval(raw.min(held), all, held));
    run(500, vec(vec(interval, 0..5).prop_map(sum), 0..5), |children| {
        let known: Option<u64> = children.iter().map(|child| child.estimate()).sum();
        let parent = sum(children.into_iter().map(Count::settled));
        assert!(known.is_none() || parent.estimate() == known);
        known.is_some()
    });
}
