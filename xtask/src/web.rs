//! Lints the script of the HTML export.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::tools;

const SCRIPT: &str = "agent/src/render/html/script";

pub fn lint(sh: &Shell) -> Result<()> {
    tools::apt(sh, &["nodejs", "node-typescript", "eslint"])?;
    cmd!(sh, "/usr/bin/tsc --project {SCRIPT}").run()?;
    // Only Debian's own build of node looks for Debian's modules by itself.
    let eslint = cmd!(sh, "/usr/bin/eslint --format unix --max-warnings 0 {SCRIPT}");
    Ok(eslint.env("NODE_PATH", "/usr/share/nodejs").run()?)
}
