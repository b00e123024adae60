//! Runs the peers in the background.

use std::ffi::CStr;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::process::Stdio;
use std::time::Duration;

use agent_tests::workload::Process;
use agent_tests::{command, perf_event};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

pub fn mount_tracefs_privately() {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    if !std::path::Path::new("/sys/kernel/tracing/events").exists() {
        mount("none", "/sys/kernel/tracing", "tracefs", MountFlags::empty(), None).unwrap();
    }
}

/// Runs a tool while `work` does. Returns the result of `work`, and all that the tool printed.
pub fn beside<T>(line: &str, work: impl FnOnce() -> T) -> (T, String) {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut tool = Process::spawn(
        command(line).stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer),
    );
    // Neither perf nor bpftrace says when it is ready.
    std::thread::sleep(Duration::from_millis(1500));
    let result = work();
    tool.signal(rustix::process::Signal::INT);
    let mut printed = String::new();
    reader.read_to_string(&mut printed).unwrap();
    tool.0.wait().unwrap();
    (result, printed)
}

/// The sum of an event's counts in the output of `perf stat -x ;`.
pub fn perf_count(printed: &str, event: &str) -> u64 {
    printed
        .lines()
        .filter(|line| line.contains(event))
        .filter_map(|line| line.split(';').next()?.parse::<u64>().ok())
        .sum()
}

fn descriptor(result: i64) -> OwnedFd {
    assert!(result >= 0, "{}", std::io::Error::last_os_error());
    // SAFETY: the call returned a new descriptor.
    unsafe { OwnedFd::from_raw_fd(result as i32) }
}

/// # Safety
///
/// `attr` must be the first fields of the command, with pointers that outlive the call.
pub unsafe fn bpf(command: u32, attr: &[u64]) -> i64 {
    // SAFETY: as the caller says.
    unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_ptr(), size_of_val(attr)) }
}

pub fn map(kind: u64, key_size: u64, value_size: u64, entries: u64) -> OwnedFd {
    // SAFETY: these are the first fields of `BPF_MAP_CREATE`.
    descriptor(unsafe { bpf(0, &[kind | key_size << 32, value_size | entries << 32]) })
}

pub fn program(kind: u64, instructions: &[u64]) -> OwnedFd {
    let attr = [
        kind | (instructions.len() as u64) << 32,
        instructions.as_ptr() as u64,
        c"GPL".as_ptr() as u64,
    ];
    // SAFETY: these are the first fields of `BPF_PROG_LOAD`.
    descriptor(unsafe { bpf(5, &attr) })
}

/// `return 1`, as a program of this type.
fn empty_program(kind: u64) -> OwnedFd {
    program(kind, &[0xb7 | 1 << 32, 0x95])
}

/// Runs `program` at each overflow of `event`, until the result is dropped.
pub fn attach(event: File, program: &OwnedFd) -> File {
    const PERF_EVENT_IOC_SET_BPF: u64 = 0x4004_2408;
    // SAFETY: the argument is not a pointer.
    let result =
        unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) };
    assert_eq!(result, 0);
    event
}

/// Attaches an empty program until the result is dropped.
pub fn empty_on_raw_tracepoint(name: &CStr) -> OwnedFd {
    let program = empty_program(17);
    // SAFETY: these are the fields of `BPF_RAW_TRACEPOINT_OPEN`.
    descriptor(unsafe { bpf(17, &[name.as_ptr() as u64, program.as_raw_fd() as u64]) })
}

/// The same for `SYSTEM/NAME`, through a perf event.
pub fn empty_on_tracepoint(name: &str) -> File {
    attach(perf_event::tracepoint(name, -1, 0), &empty_program(5))
}

/// The same for a timer of one CPU.
pub fn empty_on_timer(cpu: i32, hertz: u64) -> File {
    attach(perf_event::software(0, 1_000_000_000 / hertz, cpu), &empty_program(7))
}
