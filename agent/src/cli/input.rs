//! The snapshot or perf.data that a command reads.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;

use super::{Usage, privilege, say};
use crate::analysis::narrow;
use crate::collect::branches::KernelFolder;
use crate::event::branches::Filter;
use crate::names::printable;
use crate::resolve::{Detail, Kernel, recorded};
use crate::snapshot::{Snapshot, file, perf_data};

#[derive(Args)]
pub struct Input {
    /// A snapshot from `agent trace -o`, or a perf.data; - is standard input
    file: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

/// How files are read, and which part of them is kept.
#[derive(Args)]
pub struct Reading {
    /// Take this cgroup and its descendants as the whole
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// Take this pod as the whole
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "cgroup")]
    pod: Option<String>,
    /// Use only the samples of this event
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,
    /// Use only these branches: any, cond, any_call, any_ret, ind_call, ind_jmp, call, u, k
    #[arg(short = 'j', long, value_name = "LIST")]
    branch_filter: Option<Filter>,
    /// Look here for a perf.data's binaries, by recorded path, file name or build id
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// Fold a perf.data's branch stacks with the live BPF code, to test that code
    #[arg(long, hide = true)]
    fold_in_kernel: bool,
    #[arg(skip)]
    skips_stacks: bool,
}

/// Refuses to replace a recording with what is made from it, or to read standard input twice.
pub fn keep_apart(inputs: &[impl AsRef<Path>], output: &Path) -> Result<()> {
    let inputs = inputs.iter().map(AsRef::as_ref);
    ensure!(
        inputs.clone().filter(|input| *input == "-").count() <= 1,
        Usage(anyhow!("only one of the files can be -, which is standard input"))
    );
    let Ok(real) = output.canonicalize() else { return Ok(()) };
    let is_input = inputs.flat_map(Path::canonicalize).any(|input| input == real);
    ensure!(!is_input, "{} is the input; give -o another file", output.display());
    Ok(())
}

pub fn say_notes(snapshot: &Snapshot) {
    snapshot.notes.iter().for_each(|note| say(&format!("warning: {}", printable(note))));
}

impl Input {
    /// For an output that shows none. They are most of the work of reading a perf.data.
    pub fn without_stacks(mut self) -> Self {
        self.reading.skips_stacks = true;
        self
    }

    pub fn keep_apart(&self, output: &Path) -> Result<()> {
        keep_apart(&[&self.file], output)
    }

    /// With `says_notes`, the notes go to standard error, for an output that has no place for them.
    pub fn read(&self, detail: &Detail, says_notes: bool) -> Result<Snapshot> {
        let mut snapshot = self.reading.whole(&self.file, detail)?;
        self.reading.narrow(&mut snapshot)?;
        if says_notes {
            say_notes(&snapshot);
        }
        Ok(snapshot)
    }

    /// For an output of counters alone, where `--event` names one of those.
    pub fn read_counters(&self) -> Result<Snapshot> {
        let mut snapshot = self.reading.whole(&self.file, &Detail::None)?;
        self.reading.narrow_cgroups(&mut snapshot)?;
        self.reading.event.iter().try_for_each(|event| narrow::to_counter(&mut snapshot, event))?;
        say_notes(&snapshot);
        Ok(snapshot)
    }
}

impl Reading {
    pub fn whole(&self, path: &Path, detail: &Detail) -> Result<Snapshot> {
        // Which function is the hottest depends on what is kept.
        let is_narrowed = self.cgroup.is_some() && *detail == Detail::Hottest;
        let detail = if is_narrowed { &Detail::All } else { detail };
        if path == "-" {
            ensure!(!io::stdin().is_terminal(), "standard input is a terminal, not a snapshot");
            return self.decode(io::stdin(), detail).context("cannot read standard input");
        }
        let read = File::open(path).map_err(Into::into).and_then(|file| self.decode(file, detail));
        read.with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn narrows(&self) -> bool {
        [&self.cgroup, &self.pod, &self.event].iter().any(|option| option.is_some())
            || self.branch_filter.is_some()
    }

    fn narrow_cgroups(&self, snapshot: &mut Snapshot) -> Result<()> {
        self.cgroup.iter().try_for_each(|cgroup| narrow::to_cgroup(snapshot, cgroup))?;
        self.pod.iter().try_for_each(|pod| narrow::to_pod(snapshot, pod))
    }

    pub fn narrow(&self, snapshot: &mut Snapshot) -> Result<()> {
        self.narrow_cgroups(snapshot)?;
        self.event.iter().try_for_each(|event| narrow::to_event(snapshot, event))?;
        self.branch_filter.iter().for_each(|filter| narrow::to_branches(snapshot, *filter));
        Ok(())
    }

    fn decode(&self, mut input: impl Read, detail: &Detail) -> Result<Snapshot> {
        let mut start = Vec::new();
        input.by_ref().take(8).read_to_end(&mut start)?;
        let input = start.as_slice().chain(input);
        if !perf_data::has_magic(&start) {
            return file::read(input);
        }
        // Every binary that has a sample stays open.
        privilege::raise_limits();
        // It takes as long as 50 MB of records do, and is not waited for unless it is needed.
        let kernel = std::thread::spawn(Kernel::load);
        let import = if self.fold_in_kernel {
            privilege::require()?;
            perf_data::read(input, &KernelFolder::new()?, !self.skips_stacks)
        } else {
            perf_data::read(input, &perf_data::InProcess, !self.skips_stacks)
        };
        recorded::resolve(&import?, self.symfs.as_deref(), kernel, detail)
    }
}
