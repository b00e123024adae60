use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct Merge {}

impl Merge {
    pub fn run(self) -> Result<()> {
        anyhow::bail!("not built yet")
    }
}
