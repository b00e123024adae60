use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::input::say_notes;
use super::output::Destination;
use super::say;
use super::trace::parse_duration;
use crate::serve::export::{self, Extract, Subject};
use crate::serve::{self, client, history};
use crate::snapshot::file;

#[derive(Args)]
pub struct StateDir {
    /// The directory of the daemon's history and socket
    #[arg(long, value_name = "DIR", default_value = "/var/lib/agent")]
    pub state_dir: PathBuf,
}

/// Save the recent past of `agent serve` as a snapshot, up to this moment
///
/// It also reads the history of a daemon that is not running.
#[derive(Args)]
#[command(mut_arg("state_dir", super::serve::with_variable))]
pub struct Snapshot {
    #[command(flatten)]
    state: StateDir,
    /// How far back to go, as in 90s, 10m or 1day; the interval that this falls in is taken whole
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = humantime::format_duration(serve::DEFAULT_SINCE).to_string())]
    since: Duration,
    /// Keep only this cgroup and its descendants
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// Keep only this pod, which may have gone
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "cgroup")]
    pod: Option<String>,
    /// Where to save it; - is standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

impl Snapshot {
    pub fn run(self) -> Result<()> {
        let destination = Destination::for_bytes(&self.output)?;
        let (directory, since) = (&self.state.state_dir, history::ago(self.since));
        let unsaved = match client::connect(directory)?.map(client::unsaved) {
            Some(Ok(unsaved)) => Ok(unsaved),
            Some(Err(error)) => Err(format!("`agent serve` does not answer ({error:#})")),
            None => Err("`agent serve` is not running".into()),
        };
        let unsaved = unsaved.unwrap_or_else(|why| {
            say(&format!("warning: {why}, so this has only the intervals that it saved"));
            None
        });
        let subject = Subject { cgroup: self.cgroup, pod: self.pod };
        let snapshot = export::history(directory, unsaved, since, Extract::new(subject, u64::MAX))?;
        say_notes(&snapshot);
        destination.write(|out| file::write(&snapshot, out))
    }
}
