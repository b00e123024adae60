//! Perf events of the tests' own, which stand for another user of perf.

use std::fs::{self, File};
use std::os::fd::FromRawFd;

fn open(kind: u64, config: u64, period: u64, flags: u64, pid: i32, cpu: i32) -> File {
    // The first version of `perf_event_attr`.
    let attr = [64 << 32 | kind, config, period, 0, 0, flags, 0, 0];
    // SAFETY: the attributes are as large as they say.
    let fd = unsafe { libc::syscall(libc::SYS_perf_event_open, &attr, pid, cpu, -1, 8) };
    assert!(fd >= 0, "{}", std::io::Error::last_os_error());
    // SAFETY: the call returned a new descriptor.
    unsafe { File::from_raw_fd(fd as i32) }
}

/// Counts `SYSTEM/NAME`. tracefs must be mounted.
pub fn tracepoint(name: &str, pid: i32, cpu: i32) -> File {
    let id = fs::read_to_string(format!("/sys/kernel/tracing/events/{name}/id")).unwrap();
    open(2, id.trim().parse().unwrap(), 0, 0, pid, cpu)
}

/// Holds one of the counters of CPU 0.
pub fn pinned_cycles() -> File {
    open(0, 0, 0, 1 << 2, -1, 0)
}

/// A software event of one CPU, which overflows unless its period is 0.
pub fn software(config: u64, period: u64, cpu: i32) -> File {
    open(1, config, period, 0, -1, cpu)
}
