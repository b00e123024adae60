use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::error::{ContextKind, ErrorKind};
use clap::{Args, Parser};

use super::input::Input;
use super::measure::{self, Measure};
use super::trace::parse_interval;
use super::{Usage, privilege};
use crate::collect::events::KernelTrial;
use crate::collect::plan::Plan;
use crate::resolve::Detail;
use crate::top::{self, Live, Source, terminal};

/// Browse cgroups, their functions and their instructions in a terminal, live or from a file
///
/// With a FILE, --cgroup, --pod, --event and --branch-filter choose a part of it, as for `report`.
#[derive(Args)]
pub struct Top {
    /// A snapshot or a perf.data to browse; - is standard input [default: measure this host]
    file: Option<PathBuf>,
    /// Look here for a perf.data's binaries, by recorded path, file name or build id
    #[arg(long, value_name = "DIR", requires = "file")]
    symfs: Option<PathBuf>,
    /// The time between refreshes
    #[arg(short = 'I', long, value_name = "DURATION", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    #[command(flatten)]
    measure: Measure,
}

/// The options that narrow a file have the names of some that say what to measure, and clap allows
/// a name one meaning. So with a file, the command line is parsed again.
#[derive(Parser)]
#[command(bin_name = "agent top")]
struct Saved {
    #[command(flatten)]
    input: Input,
}

impl Saved {
    fn from_command_line() -> Result<Self, Usage> {
        Self::try_parse_from(std::env::args_os().skip(1)).map_err(|error| {
            match (error.kind(), error.get(ContextKind::InvalidArg)) {
                (ErrorKind::UnknownArgument, Some(option)) => {
                    Usage(anyhow!("{option} is for a live view; leave out either it or the file"))
                }
                _ => error.exit(),
            }
        })
    }
}

impl Top {
    pub fn run(self) -> Result<()> {
        if self.file.is_some() {
            let input = Saved::from_command_line()?.input;
            terminal::require()?;
            return top::run(Source::Saved(input.read(&Detail::All, false)?.into()));
        }
        let pmus = measure::host_pmus();
        let request = self.measure.request(&pmus)?;
        terminal::require()?;
        privilege::require()?;
        privilege::raise_limits();
        let mut trial = KernelTrial::new(&request.selection.subtrees, &pmus)?;
        let live = Live::start(Plan::new(&request, &mut trial)?, request.branches, self.interval)?;
        drop(trial);
        top::run(Source::Live(live.into()))
    }
}
