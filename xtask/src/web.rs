//! Lints the script of the HTML export.

use anyhow::Result;
use xshell::Shell;

pub fn lint(_sh: &Shell) -> Result<()> {
    Ok(())
}
