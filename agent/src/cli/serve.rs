use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct Serve {}

impl Serve {
    pub fn run(self) -> Result<()> {
        anyhow::bail!("not built yet")
    }
}
