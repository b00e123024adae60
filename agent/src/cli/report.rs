use anyhow::Result;
use clap::Args;

use super::input::Input;
use super::output::{Presentation, Stream};

/// Show a snapshot's counters, hottest functions and hot spot
#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    presentation: Presentation,
}

impl Report {
    pub fn run(self) -> Result<()> {
        self.presentation
            .report(Stream::Output, &self.input.read(&self.presentation.report_detail(), false)?)
    }
}
