//! What the end-to-end tests and the benchmarks share. They know the agent only as a user does.

pub mod agent;
pub mod cgroup;
pub mod crafted;
pub mod daemon;
pub mod kubelet;
pub mod perf_event;
pub mod real;
pub mod rig;
pub mod stepper;
pub mod workload;

use std::path::PathBuf;
use std::process::Command;

/// A program of this workspace. Tests are in `deps`, one level below the programs.
pub fn program(name: &str) -> PathBuf {
    let own = std::env::current_exe().unwrap();
    let directory = own.ancestors().skip(1).find(|directory| !directory.ends_with("deps")).unwrap();
    directory.join(name)
}

/// Runs a tool that must succeed, and returns its output.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{}from {command:?}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Tries until `attempt` gives something. A loaded machine may take long, but not for ever.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed().as_secs() < 60, "waited in vain for {what}");
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}

/// Splits a command line at its blanks. Single quotes keep blanks in a word.
pub fn words(line: &str) -> Vec<String> {
    let parts = line.split('\'').enumerate();
    let words =
        parts.flat_map(
            |(index, part)| {
                if index % 2 == 1 { vec![part] } else { part.split_whitespace().collect() }
            },
        );
    words.map(String::from).collect()
}

/// A command line, as [`words`] splits it.
pub fn command(line: &str) -> Command {
    let words = words(line);
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// A directory that is removed when it is dropped, and that shows as its path.
pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Self {
        use std::os::unix::fs::PermissionsExt;
        Self(
            tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o755))
                .tempdir()
                .unwrap(),
        )
    }
}

impl std::fmt::Display for Scratch {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.path().display().fmt(formatter)
    }
}
