//! Builds the agent that is released, and the programs that test that very binary.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Cmd, Shell, cmd};

use crate::tools;

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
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

    pub fn triple(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64-unknown-linux-gnu",
            Self::Arm64 => "aarch64-unknown-linux-gnu",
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

/// For a second build of the agent's own crate, whose speed does not matter.
pub const UNOPTIMISED: &str = "--config=profile.release.package.agent.opt-level=0";

/// All builds use the release profile, so that they share their work and guests are quick.
fn cargo<'a>(sh: &'a Shell, subcommand: &str, architecture: Architecture) -> Result<Cmd<'a>> {
    let arguments = [subcommand, "--quiet", "--release", "--locked"];
    Ok(match architecture {
        Architecture::Amd64 => cmd!(sh, "cargo {arguments...}"),
        Architecture::Arm64 => {
            tools::apt(sh, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
            tools::cargo_with_std_source(sh)?
                .args(arguments)
                .args(["--target", architecture.triple(), "-Zbuild-std"])
                .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        }
    })
}

/// Runs `cargo`, and returns where it put the program `name`.
fn executable(cargo: Cmd, name: &str, rustc_flags: &[&str]) -> Result<PathBuf> {
    let cargo = cargo.arg("--message-format=json-render-diagnostics").args(rustc_flags);
    let messages = cargo.read()?;
    let messages =
        messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    messages
        .filter(|message| message["target"]["name"] == name)
        .find_map(|message| Some(message["executable"].as_str()?.into()))
        .with_context(|| format!("cargo built no {name}"))
}

pub fn unit_tests(sh: &Shell) -> Result<()> {
    let cargo = cargo(sh, "test", Architecture::HOST)?;
    Ok(cargo.args([UNOPTIMISED, "--workspace", "--bins", "--lib"]).run()?)
}

/// The static binary. Only the last step differs, so the libraries are those of every other build.
pub fn agent(sh: &Shell, architecture: Architecture) -> Result<PathBuf> {
    eprintln!("building the agent for {}", architecture.debian_name());
    let cargo = cargo(sh, "rustc", architecture)?.args(["--package=agent", "--bin=agent"]);
    executable(cargo, "agent", &["--", "-Ctarget-feature=+crt-static"])
}

pub fn programs(sh: &Shell, architecture: Architecture) -> Result<Programs> {
    let directory = agent(sh, architecture)?.parent().context("it is in no directory")?.into();
    // An integration test brings its package's programs. The workspace decides the libraries' features.
    let cargo = cargo(sh, "build", architecture)?.args(["--workspace", "--test=e2e"]);
    Ok(Programs { directory, e2e: executable(cargo, "e2e", &[])? })
}
