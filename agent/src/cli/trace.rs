use std::collections::BTreeSet;
use std::ffi::OsString;
use std::future::pending;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use tokio::signal::unix::{self, SignalKind};

use super::child::Child;
use super::measure::{self, Measure};
use super::output::{Destination, Format, Presentation, Reader, Stream};
use super::{privilege, say};
use crate::analysis::narrow;
use crate::cgroup::temporary::Temporary;
use crate::collect::events::KernelTrial;
use crate::collect::pids::Pids;
use crate::collect::plan::Plan;
use crate::recording::{Recording, TICK, Update};
use crate::render;
use crate::resolve::Detail;
use crate::snapshot::file;

const PATIENCE: Duration = Duration::from_secs(10);
const DURATIONS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(366 * 86_400);

/// Count and sample cgroups, a command or the whole host, and report
///
/// It ends after the duration, on Ctrl-C or SIGTERM, or with the command. Without a duration or a
/// command, it also ends with the last process of --pid.
#[derive(Args)]
pub struct Trace {
    #[command(flatten)]
    measure: Measure,
    /// How long to trace, as in 500ms, 10s or 2m
    #[arg(short, long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Also print the counters of each period of this length
    #[arg(short = 'I', long, value_name = "DURATION", value_parser = parse_interval)]
    interval: Option<Duration>,
    /// Save the snapshot. With -, it goes to standard output and the report to standard error
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    presentation: Presentation,
    /// Run this in a fresh cgroup, as the user who called sudo
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// A bare number is seconds, as for `sleep`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let text = text.trim().to_lowercase();
    let duration =
        humantime::parse_duration(&if text.parse::<f64>().is_ok() { text + "s" } else { text })?;
    ensure!(DURATIONS.contains(&duration), "it must be from 1ms to a year");
    Ok(duration)
}

/// perf reads a bare number as milliseconds here, and other tools as seconds.
pub fn parse_interval(text: &str) -> Result<Duration> {
    match text.trim() {
        number if number.parse::<f64>().is_ok() => bail!("give a unit: {number}ms or {number}s"),
        text => parse_duration(text),
    }
}

pub struct Signals([unix::Signal; 2]);

impl Signals {
    pub fn new() -> Result<Self> {
        Ok(Self([unix::signal(SignalKind::interrupt())?, unix::signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
        }
    }
}

enum End {
    Signal(Signal),
    Command(u8),
    /// The time is up, the reader has left, or collection has failed.
    Other,
}

async fn all_ended(pids: &BTreeSet<u32>) {
    let open = |pid: &u32| pidfd_open(Pid::from_raw(*pid as i32)?, PidfdFlags::empty()).ok();
    for process in pids.iter().filter_map(open).collect::<Vec<_>>() {
        while poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Default::default())) == Ok(0)
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Trace {
    pub fn run(self) -> Result<ExitCode> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.trace())
    }

    fn stream(&self) -> Stream {
        if self.output.as_ref().is_some_and(|output| output == "-") {
            Stream::Error
        } else {
            Stream::Output
        }
    }

    async fn trace(self) -> Result<ExitCode> {
        let pmus = measure::host_pmus();
        let mut request = self.measure.request(&pmus)?;
        let destination = self.output.as_deref().map(Destination::for_bytes).transpose()?;
        privilege::require()?;
        let limits = privilege::raise_limits();
        let mut signals = Signals::new()?;

        let selection = &mut request.selection;
        let cgroup = (!self.command.is_empty())
            .then(|| Temporary::new(&selection.hierarchy, selection.first_named.as_deref()));
        let cgroup = cgroup.transpose()?;
        // With `--pid`, as in perf, the command only sets the time.
        let is_subject = selection.first_named.is_none() && !matches!(request.pids, Pids::Only(_));
        if let Some(cgroup) = cgroup.as_ref().filter(|_| is_subject) {
            *selection = selection.only(&cgroup.directory)?;
        }
        let is_json = self.presentation.format.format == Format::Json;
        let detail =
            if destination.is_some() { Detail::All } else { self.presentation.report_detail() };
        let mut trial = KernelTrial::new(&request.selection.subtrees, &pmus)?;
        let mut recording =
            Recording::start(Plan::new(&request, &mut trial)?, detail, TICK, self.interval)?;
        drop(trial);
        say(&format!("tracing {}{}", request.selection, self.until()));

        let quiet = is_json || matches!(self.stream(), Stream::Error);
        let mut child = cgroup
            .as_ref()
            .map(|cgroup| Child::spawn(&self.command, cgroup, limits, quiet))
            .transpose()?;
        let progress = self.progress()?;
        let end = self
            .watch(&mut recording, &mut signals, child.as_mut(), &request.pids, &progress)
            .await;
        recording.stop()?;
        // The snapshot is saved even if the intervals could not be printed.
        let status = match (&end, &mut child) {
            (Ok(End::Command(status)), _) => *status,
            (Ok(End::Signal(signal)), Some(child)) => child.end(*signal).await?.unwrap_or(0),
            (_, Some(child)) => child.end(Signal::TERM).await.map(|_| 0)?,
            (_, None) => 0,
        };
        progress.set_message("reading symbols");
        self.await_snapshot(&mut recording, &mut signals).await?;
        let mut snapshot = recording.finish()?;
        // The hardware may have recorded more than was asked for.
        request.branches.into_iter().for_each(|filter| narrow::to_branches(&mut snapshot, filter));
        progress.finish_and_clear();

        let saved = destination
            .map_or(Ok(()), |destination| destination.write(|out| file::write(&snapshot, out)));
        self.presentation.report(self.stream(), &snapshot).and(saved).and(end)?;
        Ok(status.into())
    }

    fn until(&self) -> String {
        match self.duration {
            Some(duration) => format!(" for {}", humantime::format_duration(duration)),
            None if self.command.is_empty() => " until Ctrl-C".into(),
            None => " until the command ends".into(),
        }
    }

    /// It draws only on a terminal, and only where no other output would cut into it.
    fn progress(&self) -> Result<ProgressBar> {
        let alone = self.command.is_empty() && self.interval.is_none();
        let bar = if alone { ProgressBar::new_spinner() } else { ProgressBar::hidden() };
        Ok(bar.with_style(ProgressStyle::with_template("{spinner} {elapsed}, {msg}")?))
    }

    async fn watch(
        &self,
        recording: &mut Recording,
        signals: &mut Signals,
        mut child: Option<&mut Child>,
        pids: &Pids,
        progress: &ProgressBar,
    ) -> Result<End> {
        let deadline = async {
            match (self.duration, pids) {
                (Some(duration), _) => tokio::time::sleep(duration).await,
                (None, Pids::Only(pids)) if self.command.is_empty() => all_ended(pids).await,
                _ => pending().await,
            }
        };
        tokio::pin!(deadline);
        loop {
            let command = async {
                match &mut child {
                    Some(child) => child.wait().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                () = &mut deadline => return Ok(End::Other),
                signal = signals.next() => return Ok(End::Signal(signal)),
                status = command => return status.map(End::Command),
                update = recording.updates.recv() => {
                    if update.map_or(Ok(Reader::Gone), |update| self.show(update, progress))? == Reader::Gone {
                        return Ok(End::Other);
                    }
                }
            }
        }
    }

    /// A file system that hangs can keep the resolver for ever. A signal that comes soon is only
    /// the echo of the one that ended the trace.
    async fn await_snapshot(&self, recording: &mut Recording, signals: &mut Signals) -> Result<()> {
        let stopped = Instant::now();
        loop {
            tokio::select! {
                _ = signals.next() => ensure!(stopped.elapsed() < PATIENCE, "interrupted while reading symbols"),
                update = recording.updates.recv() => match update {
                    Some(update) => drop(self.show(update, &ProgressBar::hidden())),
                    None => return Ok(()),
                },
            }
        }
    }

    fn show(&self, update: Update, progress: &ProgressBar) -> Result<Reader> {
        match update {
            Update::Progress { samples } => {
                progress.set_message(format!("{} samples", HumanCount(samples)));
                progress.tick();
                Ok(Reader::Present)
            }
            Update::Cut(_) => Ok(Reader::Present),
            Update::Period { counters, elapsed_ns } => {
                let Presentation { format, top } = &self.presentation;
                let text = |out: &mut dyn Write| {
                    render::report::write_interval(out, &counters, elapsed_ns, *top)
                };
                format.print(self.stream(), text, |out| {
                    render::json::interval(out, &counters, elapsed_ns)
                })
            }
        }
    }
}
