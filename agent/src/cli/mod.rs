//! The command line: one file for each command, and a few for what they share.

mod annotate;
mod child;
mod diff;
mod doctor;
mod events;
mod export;
mod input;
mod list;
mod manual;
mod measure;
mod merge;
mod output;
mod privilege;
mod report;
mod serve;
mod snapshot;
mod top;
mod trace;

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Error, Result};
use clap::Parser;

use crate::names::printable;

/// Shows which cgroup is spending the CPU, on what, and why, down to the instruction
#[derive(Parser)]
#[command(name = "agent", version, max_term_width = 110)]
pub enum Command {
    Trace(Box<trace::Trace>),
    List(list::List),
    Report(report::Report),
    Annotate(annotate::Annotate),
    Diff(diff::Diff),
    Merge(merge::Merge),
    Export(export::Export),
    Serve(Box<serve::Serve>),
    Snapshot(snapshot::Snapshot),
    Top(Box<top::Top>),
    Doctor(doctor::Doctor),
    #[command(hide = true)]
    Manual(manual::Manual),
    /// The process through which the agent reads files whose file system may hang
    #[command(hide = true)]
    ReadFiles,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Trace(trace) => return trace.run(),
            Self::List(list) => list.run(),
            Self::Report(report) => report.run(),
            Self::Annotate(annotate) => annotate.run(),
            Self::Export(export) => export.run(),
            Self::Diff(diff) => diff.run(),
            Self::Merge(merge) => merge.run(),
            Self::Serve(serve) => serve.run(),
            Self::Snapshot(snapshot) => snapshot.run(),
            Self::Top(top) => top.run(),
            Self::Manual(manual) => manual.run(),
            Self::ReadFiles => crate::resolve::reader::serve(),
            Self::Doctor(doctor) => doctor.run(),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

/// An error in the arguments, which has the exit status 2.
#[derive(Debug)]
struct Usage(Error);

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:#}", self.0)
    }
}

impl std::error::Error for Usage {}

/// Writes a line to standard error. Losing it is no reason to lose a trace.
fn say(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn fail(error: &Error) -> ExitCode {
    let lines: Vec<_> = format!("error: {error:#}").lines().map(printable).collect();
    say(&lines.join("\n"));
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}
