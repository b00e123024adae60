use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct Diff {}

impl Diff {
    pub fn run(self) -> Result<()> {
        anyhow::bail!("not built yet")
    }
}
