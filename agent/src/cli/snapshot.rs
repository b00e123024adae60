use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct Snapshot {}

impl Snapshot {
    pub fn run(self) -> Result<()> {
        anyhow::bail!("not built yet")
    }
}
