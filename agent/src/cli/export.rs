use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};

use super::input::Input;
use super::output::Destination;
use super::{Usage, say};
use crate::analysis::functions::Measure;
use crate::analysis::{flames, profile};
use crate::names::printable;
use crate::render::{csv, flamegraph, folded, html, pgo, pprof};
use crate::resolve::Detail;
use crate::snapshot::Snapshot;

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
enum Format {
    /// For `go tool pprof` and profile stores
    Pprof,
    /// A line for each stack; needs -g
    Folded,
    /// An interactive SVG; needs -g
    Flamegraph,
    /// One page with the cgroups, their flame graphs and their annotated functions
    Html,
    /// The counters, with a row for each cgroup and event
    Csv,
    /// One binary's branches, for `create_gcov --profiler=text`; needs -b
    Autofdo,
    /// The same for `llvm-profgen --unsymbolized-profile`
    Llvm,
    /// The same for `perf2bolt --pa`
    Bolt,
}

/// Write a snapshot as a profile, a flame graph, a web page, a table, or input for a compiler
#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    input: Input,
    #[arg(long, value_enum, ignore_case = true)]
    format: Format,
    #[command(flatten)]
    weighing: Weighing,
    /// For autofdo, llvm and bolt, the binary's recorded path or file name [default: the only one]
    #[arg(long, value_name = "PATH")]
    object: Option<String>,
    /// Where to write it
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
}

#[derive(Args)]
pub struct Weighing {
    /// What a stack counts for in a flame graph or in folded text [default: period]
    #[arg(long, value_enum, ignore_case = true)]
    weight: Option<Measure>,
}

impl Weighing {
    pub fn measure(&self, applies: bool) -> Result<Measure> {
        ensure!(
            applies || self.weight.is_none(),
            Usage(anyhow!("--weight is only for flame graphs and folded stacks"))
        );
        Ok(self.weight.unwrap_or(Measure::Period))
    }
}

/// The event for a format that has room for one.
pub fn stacked_event(snapshot: &Snapshot) -> Result<&str> {
    let event = flames::event(snapshot)?;
    if snapshot.events.len() > 1 {
        let all = snapshot.events.join(", ");
        say(&printable(&format!("showing {event}; --event chooses among {all}")));
    }
    Ok(event)
}

impl Export {
    pub fn run(self) -> Result<()> {
        use Format::{Autofdo, Bolt, Csv, Flamegraph, Folded, Html, Llvm, Pprof};
        let measure = self.weighing.measure(matches!(self.format, Folded | Flamegraph))?;
        ensure!(
            self.object.is_none() || matches!(self.format, Autofdo | Llvm | Bolt),
            Usage(anyhow!("--object is only for the formats autofdo, llvm and bolt"))
        );
        self.input.keep_apart(&self.output)?;
        let open = if self.format == Pprof { Destination::for_bytes } else { Destination::new };
        let destination = open(&self.output)?;
        let snapshot = &match self.format {
            Csv => self.input.read_counters(),
            Pprof | Folded | Flamegraph | Html => self.input.read(&Detail::All, true),
            Autofdo | Llvm | Bolt => self.input.without_stacks().read(&Detail::None, true),
        }?;
        let branches = |out: &mut dyn Write, format| {
            Ok(out.write_all(pgo::export(snapshot, self.object.as_deref(), format)?.as_bytes())?)
        };
        let written = destination.write(|out| match self.format {
            Pprof => pprof::write(out, snapshot),
            Folded => folded::write(out, snapshot, stacked_event(snapshot)?, measure),
            Flamegraph => flamegraph::write(out, snapshot, stacked_event(snapshot)?, measure),
            Html => profile::check_trees(snapshot).and_then(|()| html::write(out, snapshot)),
            Csv => csv::write(out, snapshot),
            Autofdo => branches(out, pgo::Format::Autofdo),
            Llvm => branches(out, pgo::Format::Llvm),
            Bolt => branches(out, pgo::Format::Bolt),
        });
        written.context("cannot export the recording")
    }
}
