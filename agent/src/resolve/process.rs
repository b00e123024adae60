//! What `/proc` tells of a live process.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, test_kill_process};
use rustix::time::{ClockId, clock_gettime};

use super::records::{FileId, Region};
use crate::sys::clock;

/// Who a process is where it runs.
#[derive(Clone, Copy)]
pub struct Identity {
    /// In its own pid namespace.
    pub inner_pid: u32,
    /// The owner of the files that it makes.
    pub user: u32,
}

/// procfs would refuse the file for a name that is not UTF-8.
pub fn identity(pid: u32) -> Option<Identity> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let last = |key| {
        let values = status.lines().find_map(|line| line.strip_prefix(key))?;
        values.split_whitespace().last()?.parse().ok()
    };
    Some(Identity { inner_pid: last("NStgid:").unwrap_or(pid), user: last("Uid:")? })
}

/// The time of its fork, rounded down to a tick.
pub fn started(pid: u32) -> Option<u64> {
    let ticks = procfs::process::Process::new(pid as i32).ok()?.stat().ok()?.starttime;
    let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?.as_nanos() as u64;
    let age = since_boot.saturating_sub(ticks * (1_000_000_000 / procfs::ticks_per_second()));
    Some(clock::now().saturating_sub(age))
}

pub fn is_alive(pid: u32) -> bool {
    Pid::from_raw(pid as i32)
        .is_some_and(|pid| test_kill_process(pid) != Err(rustix::io::Errno::SRCH))
}

/// The directory of one of its threads that still has the address space. The main one may have gone.
pub fn directory(pid: u32) -> Option<PathBuf> {
    let main = PathBuf::from(format!("/proc/{pid}"));
    let has_memory = |thread: &PathBuf| fs::read_link(thread.join("exe")).is_ok();
    if has_memory(&main) {
        return Some(main);
    }
    let threads = fs::read_dir(main.join("task")).ok()?.flatten();
    threads.map(|thread| PathBuf::from("/proc").join(thread.file_name())).find(has_memory)
}

/// Its mappings of code. procfs would refuse the whole list for one path that is not UTF-8.
pub fn regions(pid: u32) -> Option<Vec<Region>> {
    let maps = fs::read(directory(pid)?.join("maps")).ok()?;
    Some(maps.split(|byte| *byte == b'\n').filter_map(code_region).collect())
}

fn code_region(line: &[u8]) -> Option<Region> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    text().filter(|access| access.contains('x'))?;
    let offset = hex(text()?)?;
    let (major, minor) = text()?.split_once(':')?;
    let device = (hex(major)? as u32, hex(minor)? as u32);
    Some(Region {
        addresses: hex(start)?..hex(end)?,
        offset,
        file: FileId { device, inode: text()?.parse().ok()?, generation: None },
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
    })
}
