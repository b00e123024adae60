//! Which cgroup is spending the CPU, on what, and why. docs/architecture.md is the map of the code.
#![deny(unsafe_code)]

mod analysis;
mod cgroup;
mod cli;
mod collect;
mod demangle;
mod doctor;
mod event;
#[cfg(test)]
mod fuzz;
mod names;
mod recording;
mod render;
mod resolve;
mod serve;
mod snapshot;
mod sys;
mod top;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    sys::nss::use_no_modules();
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("agent=warn")).init();
    cli::Command::parse().run().unwrap_or_else(|error| cli::fail(&error))
}
