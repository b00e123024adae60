//! The options that say what is measured, and where.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::Usage;
use crate::cgroup::selection::Selection;
use crate::collect::events;
use crate::collect::plan::{Request, Scope};
use crate::event::pmu::Pmu;
use crate::event::syntax::Parser;
use crate::event::{Event, Rate};

const DEFAULT_COUNTED: &str = "cpu-clock,context-switches,cpu-migrations,page-faults,cycles,instructions,branches,branch-misses";
/// The first of these that the host has.
const DEFAULT_SAMPLED: &str = "cycles,cpu-clock";
/// A prime, so that samples do not keep step with a timer of the workload.
const DEFAULT_FREQUENCY: u64 = 997;

#[derive(Clone, Copy, ValueEnum)]
enum ScopeOption {
    /// Cgroup scope for hardware events when one to four cgroups are named, else CPU scope
    Auto,
    /// The kernel runs each event only while a selected cgroup does
    Cgroup,
    /// Each event runs all the time, and BPF drops what was not selected
    Cpu,
}

#[derive(Args)]
pub struct Measure {
    /// A cgroup's directory, or its path in the hierarchy; includes descendants; repeatable
    /// [default: the command's cgroup, or else the whole host]
    #[arg(long = "cgroup", value_name = "PATH")]
    cgroups: Vec<PathBuf>,
    #[arg(short, long = "event", value_name = "LIST")]
    #[arg(help = format!("Events to count, in perf's syntax; repeatable [default: {DEFAULT_COUNTED}]"))]
    events: Vec<String>,
    /// Events to sample, or `none` [default: cycles, or cpu-clock without a PMU]
    #[arg(long, value_name = "LIST")]
    sample: Vec<String>,
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..))]
    #[arg(help = format!("Samples a second on each CPU [default: {DEFAULT_FREQUENCY}]"))]
    freq: Option<u64>,
    /// Sample once in N events; for a clock, N nanoseconds
    #[arg(short = 'c', long, value_name = "N", conflicts_with = "freq")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..1 << 63))]
    period: Option<u64>,
    /// How perf events are opened
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    scope: ScopeOption,
    /// Entries in each BPF table, if the report says that one was full [default: by rate and CPUs]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    map_entries: Option<u32>,
}

impl Measure {
    pub fn request(&self, pmus: &[Pmu]) -> Result<Request> {
        let parser = Parser::new(pmus);
        let parse = |lists: &[String], default: &str| -> Result<Vec<Vec<Event>>> {
            let groups = match lists {
                [] => parser.list(default),
                _ => lists
                    .iter()
                    .map(|list| parser.list(list))
                    .collect::<Result<Vec<_>>>()
                    .map(|all| all.concat()),
            };
            Ok(groups.map_err(Usage)?)
        };
        let counted = parse(&self.events, DEFAULT_COUNTED)?;
        let sampled = match &self.sample[..] {
            [only] if only.trim().eq_ignore_ascii_case("none") => Vec::new(),
            lists => parse(lists, DEFAULT_SAMPLED)?.concat(),
        };
        let allowed = || DEFAULT_FREQUENCY.min(events::highest_frequency().unwrap_or(u64::MAX));
        Ok(Request {
            counted,
            counted_by_default: self.events.is_empty(),
            sampled,
            sampled_by_default: self.sample.is_empty(),
            rate: self
                .period
                .map_or_else(|| Rate::Frequency(self.freq.unwrap_or_else(allowed)), Rate::Period),
            scope: match self.scope {
                ScopeOption::Auto => None,
                ScopeOption::Cgroup => Some(Scope::Cgroup),
                ScopeOption::Cpu => Some(Scope::Cpu),
            },
            map_entries: self.map_entries.map(|entries| entries as usize),
            selection: Selection::new(&self.cgroups)?,
        })
    }
}

pub fn host_pmus() -> Vec<Pmu> {
    crate::event::pmu::discover(Path::new(crate::event::pmu::DEVICES))
}
