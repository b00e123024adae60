//! Set-up, BPF build, tests, VMs, benchmarks and releases: `cargo xtask --help`.

mod bpf;
mod build;
mod debian;
mod guest;
mod image;
mod install;
mod kernels;
mod licences;
mod node;
mod release;
mod rigs;
mod tools;
mod web;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use xshell::{Shell, cmd};

use crate::build::Architecture;
use crate::release::Release;

#[derive(Parser)]
enum Task {
    /// Build the agent, and trace a compiler at work
    Demo,
    /// Install what is missing, check the BPF objects, and run the lints and all tests
    Test {
        /// Run only the end-to-end tests, on this rig; repeatable
        #[arg(long, value_parser = PossibleValuesParser::new(rigs::names()))]
        rig: Vec<String>,
        /// Run only the end-to-end tests that have this in their name
        filter: Option<String>,
    },
    /// Run rustfmt and clippy on all code
    Lint,
    /// Measure the agent beside its peers
    Bench {
        /// Run only the benchmarks that have this in their name
        filter: Option<String>,
    },
    /// Run `agent serve` under churn, and check that it stays flat and right
    Soak {
        /// How long, as in 90s or 30m
        #[arg(default_value = "30m")]
        duration: String,
    },
    /// Remake the committed BPF objects
    BuildEbpf,
    /// Make the release archives, in target/dist
    Dist {
        /// Repeatable
        #[arg(long, default_values = ["amd64", "arm64"])]
        arch: Vec<Architecture>,
    },
    /// Make the container image, as an archive in target/dist
    Image {
        #[arg(long, default_value = "amd64")]
        arch: Architecture,
    },
}

/// A shell at the top of the workspace.
fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(
        Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace"),
    );
    Ok(sh)
}

fn main() -> Result<()> {
    let sh = shell()?;
    match Task::parse() {
        Task::Demo => demo(&sh),
        Task::Test { rig, filter } => test(&sh, &rig, filter.as_deref()),
        Task::Lint => lint(&sh),
        Task::Bench { filter } => {
            let variables = tools::for_host(&sh)?;
            let bench = build::programs(&sh, Architecture::HOST)?.directory.join("bench");
            Ok(tools::as_root(&sh, &variables, bench).args(filter).run()?)
        }
        Task::Soak { duration } => {
            let soak = build::programs(&sh, Architecture::HOST)?.directory.join("soak");
            Ok(tools::as_root(&sh, &[], soak).arg(duration).run()?)
        }
        Task::BuildEbpf => bpf::build(&sh),
        Task::Dist { arch } => arch.into_iter().try_for_each(|architecture| {
            println!("{}", Release::make(&sh, architecture)?.archive.display());
            Ok(())
        }),
        Task::Image { arch } => {
            println!("{}", image::of_agent(&sh, &Release::make(&sh, arch)?)?.display());
            Ok(())
        }
    }
}

fn demo(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo build --release --locked --package agent").run()?;
    let scratch = sh.create_temp_dir()?;
    let build =
        ["cargo", "build", "--quiet", "--release", "--package=agent-common", "--target-dir"];
    let mut trace = tools::as_root(
        sh,
        &tools::toolchain_variables(sh),
        build::target(sh).join("release/agent"),
    );
    trace = trace.args(["trace", "--"]).args(build).arg(scratch.path());
    Ok(trace.run()?)
}

fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --quiet --workspace --all-targets --locked --keep-going -- -Dwarnings")
        .run()?;
    web::lint(sh)?;
    bpf::lint(sh)
}

fn test(sh: &Shell, only: &[String], filter: Option<&str>) -> Result<()> {
    let start = Instant::now();
    bpf::check_fresh(sh)?;
    if only.is_empty() && filter.is_none() {
        lint(sh)?;
    }
    let failed = rigs::run(sh, only, filter)?;
    ensure!(failed.is_empty(), "tests failed on: {}", failed.join(", "));
    println!("all passed in {} s", start.elapsed().as_secs());
    Ok(())
}
