//! Runs the agent, and reads its JSON.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::process::{ChildStderr, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use serde_json::Value;

use crate::workload::Process;

pub const NOBODY: u32 = 65534;

/// Set when a report says that the kernel kept context switches from the agent.
pub static SAW_UNSEEN_SWITCHES: AtomicBool = AtomicBool::new(false);

pub fn agent(arguments: &str) -> Command {
    let mut command = Command::new(crate::program("agent"));
    command.args(crate::words(arguments));
    for inherited in ["SUDO_UID", "SUDO_GID", "RUST_LOG", "NO_COLOR", "CLICOLOR_FORCE"] {
        command.env_remove(inherited);
    }
    command
}

/// The same command as a user without privileges, who may not be able to reach the build directory.
pub fn unprivileged(arguments: &str, scratch: &crate::Scratch) -> Command {
    if !rustix::process::geteuid().is_root() {
        return agent(arguments);
    }
    std::fs::copy(crate::program("agent"), format!("{scratch}/agent")).unwrap();
    let mut command = crate::command(&format!("{scratch}/agent {arguments}"));
    std::os::unix::process::CommandExt::uid(&mut command, NOBODY).current_dir("/");
    command
}

#[track_caller]
pub fn text(arguments: &str) -> String {
    crate::output(&mut agent(arguments))
}

/// Runs `SUBCOMMAND --format json REST`.
#[track_caller]
pub fn json(arguments: &str) -> Report {
    let (subcommand, rest) = arguments.split_once(' ').unwrap_or((arguments, ""));
    Report::parse(&text(&format!("{subcommand} --format json {rest}")))
}

/// Checks that a command fails with this status and one message, which has each of `phrases`.
#[track_caller]
pub fn assert_fails(command: &mut Command, status: i32, phrases: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {message}");
    assert!(
        message.starts_with("error: ") && message.matches("error: ").count() == 1,
        "{command:?}: {message}"
    );
    assert!(
        phrases.iter().all(|phrase| message.contains(phrase)),
        "{command:?}: {message} lacks one of {phrases:?}"
    );
    assert!(output.stdout.is_empty(), "{command:?} wrote results");
}

/// A trace that has attached.
pub struct Trace {
    pub process: Process,
    /// Its standard error, up to the line that starts with `tracing`.
    pub said: String,
    stdout: File,
    stderr: BufReader<ChildStderr>,
}

impl Trace {
    #[track_caller]
    pub fn start(options: &str) -> Self {
        Self::spawn(&mut agent(&format!("trace --format json {options}")))
    }

    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let stdout = tempfile::tempfile().unwrap();
        let mut process =
            Process::spawn(command.stdout(stdout.try_clone().unwrap()).stderr(Stdio::piped()));
        let mut stderr = BufReader::new(process.0.stderr.take().unwrap());
        let mut said = String::new();
        while !said.lines().any(|line| line.starts_with("tracing")) {
            assert!(stderr.read_line(&mut said).unwrap() > 0, "{said}from {command:?}");
        }
        Self { process, said, stdout, stderr }
    }

    /// Waits for it to succeed. Returns its standard output and the rest of its standard error.
    #[track_caller]
    pub fn wait(mut self) -> (String, String) {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.stderr.read_to_string(&mut stderr).unwrap();
        assert!(self.process.0.wait().unwrap().success(), "{stderr}");
        self.stdout.rewind().unwrap();
        self.stdout.read_to_string(&mut stdout).unwrap();
        (stdout, stderr)
    }

    #[track_caller]
    pub fn interrupt(self) -> (String, String) {
        self.process.signal(Signal::INT);
        self.wait()
    }

    #[track_caller]
    pub fn stop(self) -> Report {
        Report::parse(&self.interrupt().0)
    }
}

/// Any of the agent's JSON objects.
#[derive(Debug, PartialEq)]
pub struct Report(pub Value);

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

impl Report {
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let value: Value =
            serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"));
        SAW_UNSEEN_SWITCHES
            .fetch_or(value["lost"]["unseen_switches"].as_u64() > Some(0), Ordering::Relaxed);
        Self(value)
    }

    #[track_caller]
    pub fn list(&self, key: &str) -> &[Value] {
        self.0[key].as_array().unwrap_or_else(|| panic!("no array {key} in {}", self.0))
    }

    pub fn paths(&self) -> Vec<&str> {
        self.list("cgroups").iter().map(|cgroup| cgroup["path"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn cgroup(&self, path: &str) -> &Value {
        let found = self.list("cgroups").iter().find(|cgroup| cgroup["path"] == path);
        found.unwrap_or_else(|| panic!("no {path} among {:?}", self.paths()))
    }

    #[track_caller]
    pub fn own(&self, path: &str, event: &str) -> u64 {
        number(&self.cgroup(path)["counts"][event]["self"])
    }

    #[track_caller]
    pub fn total(&self, path: &str, event: &str) -> u64 {
        number(&self.cgroup(path)["counts"][event]["total"])
    }

    /// The samples of the functions that `wanted` accepts.
    pub fn hits(&self, wanted: impl Fn(&Value) -> bool) -> u64 {
        self.list("functions")
            .iter()
            .filter(|row| wanted(row))
            .map(|row| number(&row["hits"]))
            .sum()
    }

    pub fn hits_in(&self, symbol: &str) -> u64 {
        self.hits(|row| row["symbol"] == symbol)
    }

    /// The share of the samples in user code that `wanted` accepts.
    #[track_caller]
    pub fn user_share(&self, wanted: impl Fn(&Value) -> bool) -> f64 {
        // Under emulation, starting a program takes as many samples as running it.
        let starts_it = |row: &Value| {
            row["symbol"].is_null() && row["object"].as_str().unwrap().starts_with("/lib/")
        };
        let in_user = |row: &Value| row["object"] != "[kernel]" && !starts_it(row);
        let all = self.hits(in_user);
        assert!(all >= 30, "only {all} samples in user code: {}", self.0);
        self.hits(|row| in_user(row) && wanted(row)) as f64 / all as f64
    }

    /// Checks that nearly all samples in user code are in `symbol`.
    #[track_caller]
    pub fn assert_hot(&self, symbol: &str) {
        let share = self.user_share(|row| row["symbol"] == symbol);
        assert!(share > 0.8, "{symbol} has {share:.2} of the samples: {}", self.0["functions"]);
    }
}
