//! The clock of BPF programs and perf records.

use std::sync::LazyLock;

use rustix::time::{ClockId, clock_gettime};

/// How far this process's time namespace shifts `CLOCK_MONOTONIC`.
static OFFSET: LazyLock<i64> = LazyLock::new(|| {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let mut numbers = offsets.split_whitespace().skip(1).map_while(|word| word.parse::<i64>().ok());
    numbers.next().unwrap_or(0) * 1_000_000_000 + numbers.next().unwrap_or(0)
});

fn nanoseconds(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// Nanoseconds of the kernel's own `CLOCK_MONOTONIC`.
pub fn now() -> u64 {
    (nanoseconds(ClockId::Monotonic) - *OFFSET) as u64
}

/// The nanoseconds since 1970 at a time given by [`now`].
pub fn to_unix(time: u64) -> i64 {
    nanoseconds(ClockId::Realtime) - (now() as i64 - time as i64)
}
