//! The options that say what is measured, and where.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::Usage;
use super::events::EventOptions;
use crate::cgroup::pods;
use crate::cgroup::selection::Selection;
use crate::collect::events;
use crate::collect::pids::Pids;
use crate::collect::plan::{Request, Scope};
use crate::event::Rate;
use crate::event::branches::Filter;
use crate::event::pmu::Pmu;
use crate::event::syntax::Parser;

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
    /// A Kubernetes pod on this node, in place of its cgroup; repeatable
    #[arg(long = "pod", value_name = "NAMESPACE/NAME", value_delimiter = ',')]
    pods: Vec<String>,
    /// The directory that has the kubelet's pods and containers folders, which tell pods' names
    #[arg(long, value_name = "DIR", default_value = pods::DEFAULT_LOGS)]
    pod_logs: PathBuf,
    /// Trace only these processes, with all their threads
    #[arg(short, long, value_name = "LIST", value_parser = parse_pids)]
    pid: Vec<PidList>,
    /// Leave out these processes
    #[arg(long, value_name = "LIST", value_parser = parse_pids)]
    exclude_pid: Vec<PidList>,
    #[command(flatten)]
    events: EventOptions,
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
    /// Record the kernel and user call stack of each sample
    #[arg(short = 'g', long)]
    stacks: bool,
    /// Record every taken branch with each sample, as `-j any`
    #[arg(short = 'b', long, conflicts_with = "branch_filter")]
    branch_any: bool,
    /// Record these branches with each sample: any, cond, any_call, any_ret, ind_call, ind_jmp, call, u, k
    #[arg(short = 'j', long, value_name = "LIST")]
    branch_filter: Option<Filter>,
    /// Measure how often hot conditional branches are taken, with breakpoints in place of branch records
    #[arg(long, conflicts_with_all = ["branch_any", "branch_filter"])]
    probe_branches: bool,
    /// How perf events are opened
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    scope: ScopeOption,
    /// Entries in each BPF table, if the report says that one was full [default: by rate and CPUs]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    map_entries: Option<u32>,
}

type PidList = Vec<u32>;

/// Commas or blanks part the ids, so the output of `pidof` and `pgrep` will do.
fn parse_pids(text: &str) -> Result<PidList> {
    let ids: PidList =
        text.replace(',', " ").split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    anyhow::ensure!(!ids.is_empty(), "it names no process");
    Ok(ids)
}

impl Measure {
    /// For a command in which stacks are on by default.
    pub fn set_defaults(&mut self, frequency: u64, allows_stacks: bool) {
        self.freq.get_or_insert(frequency);
        self.stacks &= allows_stacks && !self.samples_nothing();
    }

    fn samples_nothing(&self) -> bool {
        matches!(&self.sample[..], [only] if only.trim().eq_ignore_ascii_case("none"))
    }

    pub fn request(&self, pmus: &[Pmu]) -> Result<Request> {
        let parser = Parser::new(pmus);
        let counted = self.events.groups(&parser).map_err(Usage)?;
        let sampled = match &self.sample[..] {
            _ if self.samples_nothing() => Vec::new(),
            [] => parser.list(DEFAULT_SAMPLED)?.concat(),
            lists => parser.list(&lists.join(",")).map_err(Usage)?.concat(),
        };
        let branches = self.branch_filter.or(self.branch_any.then_some(Filter::ANY));
        let has_branches = branches.is_some() || self.probe_branches;
        if sampled.is_empty() && (has_branches || self.stacks) {
            let what = if has_branches { "branches" } else { "stacks" };
            let why =
                anyhow::anyhow!("{what} are found through samples, so `--sample none` leaves none");
            return Err(Usage(why).into());
        }
        let allowed = || DEFAULT_FREQUENCY.min(events::highest_frequency().unwrap_or(u64::MAX));
        Ok(Request {
            counted,
            counted_by_default: self.events.is_default(),
            pids: Pids::new(&self.pid.concat(), &self.exclude_pid.concat())?,
            sampled,
            stacks: self.stacks,
            branches,
            probes_branches: self.probe_branches,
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
            selection: Selection::with_pods(&self.cgroups, &self.pods, &self.pod_logs)?,
        })
    }
}

pub fn host_pmus() -> Vec<Pmu> {
    crate::event::pmu::discover(Path::new(crate::event::pmu::DEVICES))
}
