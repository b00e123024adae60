use std::io::Write;

use anyhow::Result;
use clap::Args;

use super::output::{FormatOption, Stream};
use super::{Usage, measure, privilege, say};
use crate::event::listing;
use crate::names::printable;
use crate::render;

/// List the events of this host
#[derive(Args)]
pub struct List {
    /// A part of a name, a glob, SYSTEM:NAME with globs, or one of hw, sw, cache, pmu and tracepoint
    #[arg(value_name = "PATTERN")]
    patterns: Vec<String>,
    /// Show the fields of tracepoints
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    format: FormatOption,
}

impl List {
    pub fn run(self) -> Result<()> {
        let listing = listing::list(
            &self.patterns,
            self.verbose,
            &measure::host_pmus(),
            privilege::can_trace(),
        )
        .map_err(Usage)?;
        let text = |out: &mut dyn Write| render::list::write(out, &listing.events);
        self.format.print(Stream::Output, text, |out| render::json::write_line(out, &listing))?;
        listing.notes.iter().for_each(|note| say(&printable(note)));
        Ok(())
    }
}
