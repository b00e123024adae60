//! Drives the `workload` program, whose steps are listed in its source.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::cgroup::Cgroup;

pub fn path() -> String {
    crate::program("workload").display().to_string()
}

/// A process that is killed when it is dropped.
pub struct Process(pub Child);

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Workload {
    pub process: Process,
    lines: BufReader<ChildStdout>,
}

impl Workload {
    /// Starts the steps in `cgroup`, and returns when they reach their first `wait`.
    #[track_caller]
    pub fn start(cgroup: &Cgroup, steps: &str) -> Self {
        Self::start_program(cgroup, &format!("{} {steps}", path()))
    }

    #[track_caller]
    pub fn start_program(cgroup: &Cgroup, line: &str) -> Self {
        let mut process = Process::spawn(
            cgroup.adopt(crate::command(line).stdin(Stdio::piped()).stdout(Stdio::piped())),
        );
        let mut workload =
            Self { lines: BufReader::new(process.0.stdout.take().unwrap()), process };
        workload.await_pause();
        workload
    }

    /// Runs the steps in `cgroup` to their end.
    #[track_caller]
    pub fn run(cgroup: &Cgroup, steps: &str) {
        crate::output(cgroup.adopt(&mut crate::command(&format!("{} {steps}", path()))));
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// Lets it go on from a `wait`.
    pub fn release(&mut self) -> &mut Self {
        self.process.0.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        self
    }

    /// Returns what it printed on the way to its next `wait`.
    #[track_caller]
    pub fn await_pause(&mut self) -> String {
        let mut printed = String::new();
        while !printed.ends_with("waiting\n") {
            assert!(
                self.lines.read_line(&mut printed).unwrap() > 0,
                "the workload ended early: {printed}"
            );
        }
        printed.trim_end_matches("waiting\n").trim().into()
    }

    /// Runs it to its next `wait`.
    #[track_caller]
    pub fn step(&mut self) -> String {
        self.release().await_pause()
    }

    /// Runs each to its next `wait`, at the same time.
    #[track_caller]
    pub fn step_together(workloads: &mut [Self]) {
        workloads.iter_mut().for_each(|workload| _ = workload.release());
        workloads.iter_mut().for_each(|workload| _ = workload.await_pause());
    }

    /// Runs it to its end.
    #[track_caller]
    pub fn finish(&mut self) {
        assert!(self.release().process.0.wait().unwrap().success());
    }
}
