use std::io::Write;

use anyhow::Result;
use clap::Args;

use super::input::Input;
use super::output::{Presentation, Stream};
use crate::analysis::annotate::{self, PercentType};
use crate::render;
use crate::resolve::Detail;

/// Show the instructions and source lines of a snapshot's functions, with their shares
#[derive(Args)]
pub struct Annotate {
    #[command(flatten)]
    input: Input,
    /// A function, whose path and parameters may be left out [default: all, hottest first]
    symbol: Option<String>,
    /// local-period, global-period, local-hits or global-hits. Local is a share of the function,
    /// and global a share of the event
    #[arg(long, value_name = "TYPE", default_value = "local-period")]
    percent_type: PercentType,
    #[command(flatten)]
    presentation: Presentation,
}

impl Annotate {
    pub fn run(self) -> Result<()> {
        let detail = self.symbol.clone().map_or(Detail::All, Detail::Named);
        let snapshot = self.input.without_stacks().read(&detail, true)?;
        let mut histograms = annotate::histograms(&snapshot);
        match &self.symbol {
            _ if snapshot.events.is_empty() => {
                anyhow::bail!("the snapshot has no samples: trace without `--sample none`")
            }
            Some(symbol) => annotate::keep_symbol(&snapshot, &mut histograms, symbol)?,
            None if histograms.is_empty() => {
                super::say("no sample is in a named function; `agent report` says why")
            }
            None => {}
        }
        let Presentation { format, top } = self.presentation;
        let text = |out: &mut dyn Write| {
            render::annotation::write(out, &snapshot, &histograms, self.percent_type, top)
        };
        format
            .print(Stream::Output, text, |out| {
                render::json::annotations(out, &snapshot, &histograms)
            })
            .map(drop)
    }
}
