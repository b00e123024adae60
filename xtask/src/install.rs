//! Runs `cargo install --git` as a user would who has only stable Rust and a C compiler.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{build, tools};

/// The compiler, and the parts of binutils that it and the `cc` crate run.
const C_TOOLS: [&str; 4] = ["cc", "as", "ld", "ar"];

/// A repository whose one commit is the working tree, with what is not yet committed.
fn repository(sh: &Shell, place: &Path) -> Result<()> {
    let git = || {
        let mut git = cmd!(sh, "git --git-dir {place}").env("GIT_CONFIG_GLOBAL", "/dev/null");
        // The same files then make the same commit, which cargo builds only once.
        for role in ["AUTHOR", "COMMITTER"] {
            for (key, value) in [("NAME", "test"), ("EMAIL", "test"), ("DATE", "@0 +0000")] {
                git = git.env(format!("GIT_{role}_{key}"), value);
            }
        }
        git.quiet()
    };
    git().args(["init", "--quiet", "--bare"]).run()?;
    git().args(["--work-tree=.", "add", "--all"]).run()?;
    Ok(git().args(["--work-tree=.", "commit", "--quiet", "--message=test"]).run()?)
}

/// Installs the agent under `root`, and returns that.
pub fn from_git(sh: &Shell, root: &Path) -> Result<PathBuf> {
    tools::apt(sh, &["git"])?;
    let target = build::target(sh);
    let work = target.join("install");
    sh.remove_path(&work)?;
    let path = sh.create_dir(work.join("bin"))?;
    let sysroot = cmd!(sh, "rustc --print sysroot").read()?;
    for tool in ["cargo", "rustc"] {
        symlink(format!("{sysroot}/bin/{tool}"), path.join(tool))?;
    }
    for tool in C_TOOLS {
        symlink(
            tools::find(tool).with_context(|| format!("there is no {tool}"))?,
            path.join(tool),
        )?;
    }
    repository(sh, &work.join("agent.git"))?;

    // The libraries are built where the other builds find them. The agent's own crate cannot be shared.
    let url = format!("file://{}/agent.git", work.display());
    let _outside = sh.push_dir(sh.create_dir(root)?);
    cmd!(sh, "{path}/cargo install --quiet --locked --git {url} agent --root {root}")
        .args([build::UNOPTIMISED, "--target-dir"])
        .arg(target)
        .env("PATH", format!("{}:{}/bin", path.display(), root.display()))
        .env_remove("RUSTC_BOOTSTRAP")
        .run()?;
    Ok(root.into())
}
