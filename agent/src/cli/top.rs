use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct Top {}

impl Top {
    pub fn run(self) -> Result<()> {
        anyhow::bail!("not built yet")
    }
}
