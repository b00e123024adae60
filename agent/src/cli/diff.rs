use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use super::export::{Weighing, stacked_event};
use super::input::{Reading, keep_apart, say_notes};
use super::output::{self, Destination, FormatOption, Stream};
use crate::analysis::diff::{self, Sides};
use crate::analysis::flames;
use crate::render;
use crate::resolve::Detail;
use crate::snapshot::Snapshot;

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
enum Format {
    /// For people
    Text,
    /// Every row
    Json,
    /// An SVG with the widths of AFTER, in red for what costs more and blue for less; needs -g
    Flamegraph,
}

/// Show what changed between two snapshots, by cgroup and by function, as rates
#[derive(Args)]
pub struct Diff {
    /// A snapshot or a perf.data; - is standard input
    before: PathBuf,
    /// The one to compare with it
    after: PathBuf,
    #[command(flatten)]
    reading: Reading,
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
    /// How many cgroups and functions text shows
    #[arg(long, value_name = "N|all", default_value = "15", value_parser = output::parse_top)]
    top: usize,
    #[command(flatten)]
    weighing: Weighing,
    /// Where to write it
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
}

impl Diff {
    fn read(&self, path: &Path) -> Result<Snapshot> {
        let detail = if self.format == Format::Flamegraph { Detail::All } else { Detail::None };
        let mut snapshot = self.reading.whole(path, &detail)?;
        let context = || format!("cannot compare {}", path.display());
        self.reading.narrow(&mut snapshot).with_context(context)?;
        ensure!(snapshot.duration_ns > 0, "{}: it has no duration, and so no rates", context());
        if self.format == Format::Flamegraph {
            say_notes(&snapshot);
            flames::event(&snapshot).with_context(context)?;
        }
        Ok(snapshot)
    }

    pub fn run(self) -> Result<()> {
        keep_apart(&[&self.before, &self.after], &self.output)?;
        let measure = self.weighing.measure(self.format == Format::Flamegraph)?;
        let destination = Destination::new(&self.output)?;
        let sides = Sides { before: &self.read(&self.before)?, after: &self.read(&self.after)? };
        if self.format == Format::Flamegraph {
            let event = stacked_event(sides.after)?;
            ensure!(
                sides.before.events.iter().any(|sampled| sampled == event),
                "{} has no samples of {event}; choose an event of both with --event",
                self.before.display()
            );
            return destination
                .write(|out| render::flamegraph::write_diff(out, sides, event, measure));
        }

        let diff = diff::Diff::new(sides).context("cannot compare the snapshots")?;
        let text = |out: &mut dyn Write| render::diff::write(out, &diff, self.top);
        let json = |out: &mut dyn Write| render::json::diff(out, &diff);
        match (self.format, &destination) {
            (Format::Json, _) => destination.write(|out| Ok(json(out)?)),
            (_, Destination::StandardOutput) => FormatOption { format: output::Format::Text }
                .print(Stream::Output, text, json)
                .map(drop),
            _ => destination.write(|out| {
                let mut styled = Vec::new();
                text(&mut styled)?;
                Ok(out.write_all(&anstream::adapter::strip_bytes(&styled).into_vec())?)
            }),
        }
    }
}
