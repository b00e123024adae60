use std::io::Write;

use anyhow::Result;
use clap::Args;

use super::input::Input;
use super::output::{Presentation, Stream};
use crate::analysis::calls::Calls;
use crate::analysis::stacks;
use crate::render;
use crate::resolve::Detail;

/// Show a snapshot's counters, hottest functions and hot spot
#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    presentation: Presentation,
    /// Show only what calls this function; a part of its name will do
    #[arg(long, value_name = "SYMBOL")]
    callers: Option<String>,
}

impl Report {
    pub fn run(self) -> Result<()> {
        if let Some(symbol) = &self.callers {
            let (snapshot, top) = (self.input.read(&Detail::None, true)?, self.presentation.top);
            let calls = Calls::new(&snapshot);
            let trees = stacks::callers_of(&snapshot, &calls, symbol)?;
            let text = |out: &mut dyn Write| {
                render::stacks::write_callers(out, &snapshot, &calls, &trees, top)
            };
            let json = |out: &mut dyn Write| render::json::callers(out, &snapshot, &calls, &trees);
            return self.presentation.format.print(Stream::Output, text, json).map(drop);
        }
        self.presentation
            .report(Stream::Output, &self.input.read(&self.presentation.report_detail(), false)?)
    }
}
