//! A daemon that has one thread stopped, as a file system that hangs would stop it.

use std::fs;
use std::time::{Duration, Instant};

use agent_tests::cgroup::Cgroup;
use agent_tests::daemon::{self, Daemon};
use agent_tests::{Scratch, eventually};
use rustix::process::Signal;

use super::metrics::{await_faults, touch};
use crate::assert_near;

/// A thread that is stopped by `ptrace` until this is dropped.
struct Stopped(i32);

impl Stopped {
    /// It is stopped while it waits for work, and so holds no lock.
    fn new(daemon: &Daemon, name: &str) -> Self {
        let mut tasks = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
        let task =
            tasks.find(|task| fs::read_to_string(task.path().join("comm")).unwrap().trim() == name);
        let task = task.unwrap();
        eventually("the thread to wait", || {
            let stopped = Self(task.file_name().to_str()?.parse().ok()?);
            // SAFETY: neither call takes a pointer.
            unsafe {
                assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, stopped.0, 0, 0), 0);
                libc::ptrace(libc::PTRACE_INTERRUPT, stopped.0, 0, 0);
            }
            stopped.wait();
            let call = fs::read_to_string(task.path().join("syscall")).ok()?;
            let call = call.split(' ').next()?.parse().ok()?;
            [libc::SYS_futex, libc::SYS_ppoll].contains(&call).then_some(stopped)
        })
    }

    /// Waits for it to stop, or to end.
    fn wait(&self) {
        // SAFETY: the status may be null.
        unsafe { libc::waitpid(self.0, std::ptr::null_mut(), libc::__WALL) };
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0, 0) };
    }
}

pub fn health_fails_while_collection_stalls() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let (child, daemon) = (top.child("child"), Daemon::start(&scratch, &format!("--cgroup {top}")));
    let await_health =
        |status| eventually("health", || (daemon.get("/healthz", None).0 == status).then_some(()));
    await_health(200);
    let collector = Stopped::new(&daemon, "collector");
    touch(&top, &child, 2000);
    await_health(503);
    assert!(daemon.metrics().faults(&child.path) < Some(1));
    drop(collector);
    await_health(200);
    await_faults(&daemon, &child.path, 2000);
}

pub fn a_hung_resolver_costs_no_counts_and_holds_up_no_exit() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let (child, daemon) = (top.child("child"), Daemon::start(&scratch, &format!("--cgroup {top}")));
    daemon.snapshot("");
    let resolver = Stopped::new(&daemon, "resolver");
    touch(&top, &child, 2000);
    await_faults(&daemon, &child.path, 2000);

    let (state, start) = (daemon.state.clone(), Instant::now());
    daemon.trace.process.signal(Signal::TERM);
    resolver.wait();
    // The benchmark holds it to 2 s. This only shows that it did not wait out the resolver.
    assert!(start.elapsed() < Duration::from_secs(10));
    daemon.trace.wait();
    let report = daemon::snapshot(&state, "");
    assert_near("page faults", report.own(&child.path, "page-faults"), 2000, 1.0);
    assert!(report.0["notes"].to_string().contains("late or missing"), "{}", report.0["notes"]);
}
