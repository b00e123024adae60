use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::input::Input;
use super::output::Destination;
use crate::render::pgo;
use crate::resolve::Detail;

/// Write one binary's branches for a compiler's profile-guided optimisation
#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    input: Input,
    #[arg(long, value_enum, ignore_case = true)]
    format: pgo::Format,
    /// The binary's recorded path or file name [default: the only one]
    #[arg(long, value_name = "PATH")]
    object: Option<String>,
    /// Where to write it
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
}

impl Export {
    pub fn run(self) -> Result<()> {
        ensure!(
            !self.input.is_at(&self.output),
            "{} is the input; give -o another file",
            self.output.display()
        );
        let destination = Destination::new(&self.output)?;
        let snapshot = self.input.read(&Detail::None, true)?;
        let text = pgo::export(&snapshot, self.object.as_deref(), self.format)
            .context("cannot export the recording")?;
        destination.write(|out| Ok(out.write_all(text.as_bytes())?))
    }
}
