//! The snapshot that a command reads.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::analysis::narrow;
use crate::snapshot::{Snapshot, file};

#[derive(Args)]
pub struct Input {
    /// A snapshot from `agent trace -o`, or - for standard input
    file: PathBuf,
    /// Take this cgroup and its descendants as the whole
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// Use only the samples of this event
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,
}

impl Input {
    pub fn read(&self) -> Result<Snapshot> {
        let mut snapshot = if self.file == *"-" {
            ensure!(!io::stdin().is_terminal(), "standard input is a terminal, not a snapshot");
            file::read(io::stdin()).context("cannot read standard input")?
        } else {
            let read = File::open(&self.file).map_err(Into::into).and_then(file::read);
            read.with_context(|| format!("cannot read {}", self.file.display()))?
        };
        self.cgroup.iter().try_for_each(|cgroup| narrow::to_cgroup(&mut snapshot, cgroup))?;
        self.event.iter().try_for_each(|event| narrow::to_event(&mut snapshot, event))?;
        Ok(snapshot)
    }
}
