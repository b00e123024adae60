use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use super::input::Input;
use super::output::Destination;
use crate::render::{html, pgo, pprof};
use crate::resolve::Detail;

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
enum Format {
    /// For `go tool pprof` and profile stores
    Pprof,
    /// One page with the cgroups, their flame graphs and their annotated functions
    Html,
    /// One binary's branches, for `create_gcov --profiler=text`
    Autofdo,
    /// The same for `llvm-profgen --unsymbolized-profile`
    Llvm,
    /// The same for `perf2bolt --pa`
    Bolt,
}

/// Write a snapshot in another tool's format
#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    input: Input,
    #[arg(long, value_enum, ignore_case = true)]
    format: Format,
    /// For autofdo, llvm and bolt, the binary's recorded path or file name [default: the only one]
    #[arg(long, value_name = "PATH")]
    object: Option<String>,
    /// Where to write it
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
}

impl Export {
    pub fn run(self) -> Result<()> {
        self.input.keep_apart(&self.output)?;
        let destination = Destination::new(&self.output)?;
        let has_lines = matches!(self.format, Format::Pprof | Format::Html);
        let snapshot =
            self.input.read(if has_lines { &Detail::All } else { &Detail::None }, true)?;
        let branches = |format| {
            let text = pgo::export(&snapshot, self.object.as_deref(), format)
                .context("cannot export the recording")?;
            destination.write(|out| Ok(out.write_all(text.as_bytes())?))
        };
        match self.format {
            Format::Pprof => destination.write(|out| pprof::write(out, &snapshot)),
            Format::Html => destination.write(|out| html::write(out, &snapshot)),
            Format::Autofdo => branches(pgo::Format::Autofdo),
            Format::Llvm => branches(pgo::Format::Llvm),
            Format::Bolt => branches(pgo::Format::Bolt),
        }
    }
}
