//! The first process of a test guest. The kernel passes it `CGROUPS`, and `/arguments` has the tests'.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use rustix::system::{RebootCommand, finit_module, reboot};

fn mount_at(path: &str, kind: &str, options: &str) -> Result<()> {
    fs::create_dir_all(path)?;
    let options = std::ffi::CString::new(options)?;
    mount(kind, path, kind, MountFlags::empty(), options.as_c_str())
        .with_context(|| format!("cannot mount {path}"))
}

fn run_tests() -> Result<bool> {
    for (path, kind) in
        [("/proc", "proc"), ("/sys", "sysfs"), ("/dev", "devtmpfs"), ("/tmp", "tmpfs")]
    {
        mount_at(path, kind, "")?;
    }
    mount_at("/dev/pts", "devpts", "")?;
    mount_at("/sys/kernel/security", "securityfs", "")?;
    finit_module(fs::File::open("/overlay.ko")?, c"", 0)?;
    let layout = std::env::var("CGROUPS")?;
    let v2 = if layout.ends_with("v2") { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/unified" };
    if !layout.ends_with("v2") {
        mount_at("/sys/fs/cgroup", "tmpfs", "")?;
        mount_at("/sys/fs/cgroup/freezer", "cgroup", "freezer")?;
    }
    if layout == "v1" {
        mount_at("/sys/fs/cgroup/perf_event", "cgroup", "perf_event")?;
    } else {
        mount_at(v2, "cgroup2", "")?;
    }
    if layout == "v2" || layout == "hybrid" {
        // Until the root enables some controller, its children have no perf_event state.
        fs::write(format!("{v2}/cgroup.subtree_control"), "+pids")?;
    }
    let arguments = fs::read_to_string("/arguments")?;
    Ok(Command::new("/bin/e2e").args(arguments.lines()).status()?.success())
}

fn main() -> Result<()> {
    match run_tests() {
        Ok(true) => println!("guest: passed"),
        Ok(false) => println!("guest: failed"),
        Err(error) => println!("guest: {error:#}"),
    }
    rustix::termios::tcdrain(std::io::stdout())?;
    Ok(reboot(RebootCommand::Restart)?)
}
