use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct Manual {}

impl Manual {
    pub fn run(self) -> Result<()> {
        anyhow::bail!("not built yet")
    }
}
