//! Builds the programs that the end-to-end tests run.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// The rigs are made for an x86-64 host.
    pub const HOST: Self = Self::Amd64;

    pub fn debian_name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}

pub struct Programs {
    /// It has `agent` and the programs of the `tests` package.
    pub directory: PathBuf,
    pub e2e: PathBuf,
}

pub fn target(sh: &Shell) -> PathBuf {
    sh.current_dir().join(sh.var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// All builds use the release profile, so that they share their work and guests are quick.
fn release<'a>(cargo: Cmd<'a>, subcommand: &str) -> Cmd<'a> {
    cargo.args([subcommand, "--release", "--locked", "--workspace", "--bins"])
}

pub fn unit_tests(sh: &Shell) -> Result<()> {
    Ok(release(cmd!(sh, "cargo --quiet"), "test").arg("--lib").run()?)
}

pub fn programs(sh: &Shell, architecture: Architecture) -> Result<Programs> {
    let cargo = match architecture {
        Architecture::Amd64 => release(cmd!(sh, "cargo --quiet"), "build"),
        Architecture::Arm64 => {
            tools::apt(sh, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
            release(tools::cargo_with_std_source(sh)?.arg("--quiet"), "build")
                .args(["--exclude=xtask", "--target=aarch64-unknown-linux-gnu", "-Zbuild-std"])
                .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
                // This build only feeds an emulator, and takes half as long so.
                .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1")
        }
    };
    eprintln!("building for {}", architecture.debian_name());
    let messages = cargo.args(["--test=e2e", "--message-format=json-render-diagnostics"]).read()?;
    let mut messages =
        messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let e2e = messages
        .find(|message| message["target"]["name"] == "e2e" && message["executable"].is_string());
    let e2e = PathBuf::from(
        e2e.as_ref().and_then(|it| it["executable"].as_str()).context("cargo built no e2e")?,
    );
    Ok(Programs { directory: e2e.ancestors().nth(2).context("e2e is not in deps")?.into(), e2e })
}
