//! What a run of a tool costs.

use std::collections::HashMap;
use std::fs;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Usage {
    pub cpu_ms: f64,
    pub wall_ms: f64,
    /// The peak resident size, plus BPF maps.
    pub memory_mib: f64,
    /// Of the last command.
    pub output: String,
}

/// The memory of a process's BPF maps that is not in its resident size already, by being mapped.
pub fn map_bytes(pid: u32) -> u64 {
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
    let maps = infos.filter_map(|info| {
        let info = fs::read_to_string(info.path()).ok()?;
        let field = |name: &str| {
            info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
        };
        field("map_id:").zip(field("memlock:"))
    });
    let all: u64 = maps.collect::<HashMap<_, _>>().values().sum();
    let regions = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap_or_default();
    let resident = regions.split("anon_inode:bpf-map").skip(1).filter_map(|region| {
        region.split_once("\nRss:")?.1.split_whitespace().next()?.parse::<u64>().ok()
    });
    all.saturating_sub(1024 * resident.sum::<u64>())
}

impl Usage {
    pub fn of(command: &mut Command) -> Self {
        Self::default().then(command)
    }

    /// Adds a command that runs after the others.
    pub fn then(self, command: &mut Command) -> Self {
        let mut output = tempfile::tempfile().unwrap();
        // A child starts with its parent's peak, and this resets that.
        fs::write("/proc/self/clear_refs", "5").unwrap();
        let start = Instant::now();
        let pid =
            command.stdout(output.try_clone().unwrap()).stderr(Stdio::null()).spawn().unwrap().id();
        let maps = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(500));
            map_bytes(pid)
        });
        // SAFETY: zeros are a valid `rusage`, and both places outlive the call.
        let (status, used) = unsafe {
            let (mut status, mut used) = (0, std::mem::zeroed::<libc::rusage>());
            assert!(libc::wait4(pid as i32, &mut status, 0, &mut used) > 0);
            (status, used)
        };
        let wall_ms = start.elapsed().as_secs_f64() * 1e3;
        assert_eq!(status, 0, "{command:?}");
        let map_bytes = if wall_ms > 500.0 { maps.join().unwrap() } else { 0 };
        let mut text = Vec::new();
        output.rewind().and_then(|()| output.read_to_end(&mut text)).unwrap();
        let cpu_ms = [used.ru_utime, used.ru_stime]
            .map(|time| time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3);
        Self {
            cpu_ms: self.cpu_ms + cpu_ms[0] + cpu_ms[1],
            wall_ms: self.wall_ms + wall_ms,
            memory_mib: self
                .memory_mib
                .max((used.ru_maxrss as f64 + map_bytes as f64 / 1024.0) / 1024.0),
            output: String::from_utf8_lossy(&text).into(),
        }
    }
}
