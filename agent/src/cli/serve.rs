use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{Arg, Args};

use super::measure::{self, Measure};
use super::output::Destination;
use super::snapshot::StateDir;
use super::trace::{Signals, parse_duration};
use super::{privilege, say};
use crate::collect::events::KernelTrial;
use crate::collect::plan::Plan;
use crate::recording::Recording;
use crate::resolve::Detail;
use crate::serve::export::{self, Extract, Subject};
use crate::serve::history::{self, Bounds, History};
use crate::serve::series::Series;
use crate::serve::{self, Server, connections};
use crate::snapshot::file;

/// A prime, as in `trace`.
const DEFAULT_FREQUENCY: u64 = 19;

/// Watch cgroups for good: export metrics and profiles, and keep a history for `agent snapshot`
///
/// It ends on Ctrl-C or SIGTERM. Each option can be set by its environment variable too.
#[derive(Args)]
#[command(
    mut_arg("cgroups", |arg| arg.help("A cgroup's directory, or its path in the hierarchy; includes descendants; repeatable [default: the whole host]")),
    mut_arg("freq", |arg| arg.help(format!("Samples a second on each CPU [default: {DEFAULT_FREQUENCY}]"))),
    mut_arg("stacks", |arg| arg.default_value("true").help("Record the call stack of each sample, which is the default")),
    mut_args = with_variable,
)]
pub struct Serve {
    #[command(flatten)]
    measure: Measure,
    /// Record no call stacks
    #[arg(long)]
    no_stacks: bool,
    /// The address and port for HTTP; :PORT is on every address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9742", value_parser = parse_address)]
    listen: SocketAddr,
    /// Let the network have profiles and snapshots, with the bearer token in this file
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    state: StateDir,
    /// The time that each file of the history covers
    #[arg(short = 'I', long, value_name = "DURATION", default_value = "1m", value_parser = parse_interval)]
    interval: Duration,
    /// How far back the history goes
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    history_age: Duration,
    /// The most that the history takes of the disk; 0 keeps none
    #[arg(long, value_name = "BYTES", default_value = "1GiB", value_parser = parse_bytes)]
    history_size: u64,
    /// The most series of cgroups; those past it are summed under cgroup="[overflow]"
    #[arg(long, value_name = "N", default_value = "20000", value_parser = clap::value_parser!(u32).range(1..))]
    max_series: u32,
    /// The least time for which a removed cgroup keeps its series
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_duration)]
    linger: Duration,
    /// At the end, also save what the history has of this run as one snapshot
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// `AGENT_` and the option's name. An empty variable is as none, since templates leave many.
pub fn with_variable(arg: Arg) -> Arg {
    let name =
        format!("AGENT_{}", arg.get_long().unwrap_or_default().replace('-', "_").to_uppercase());
    match std::env::var_os(&name) {
        Some(value) if value.is_empty() => arg,
        _ if arg.get_action().takes_values() => arg.env(name),
        _ => arg.env(name).value_parser(BoolishValueParser::new()),
    }
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let text = text.trim().trim_start_matches("http://").trim_end_matches('/');
    let address = match text {
        _ if text.starts_with(':') => format!("[::]{text}"),
        _ if text.parse::<u16>().is_ok() => format!("127.0.0.1:{text}"),
        _ => text.to_lowercase().replace("localhost:", "127.0.0.1:"),
    };
    let found = address.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.context("give an address and a port, as in 127.0.0.1:9742")
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = parse_duration(text)?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    ensure!(allowed.contains(&interval), "it must be from 100ms to 1h");
    Ok(interval)
}

/// As in Kubernetes, `M` is a million and `Mi` is 2^20.
fn parse_bytes(text: &str) -> Result<u64> {
    const HINT: &str = "give a size such as 500MB or 2GiB";
    let text = text.trim().to_lowercase();
    let number = text.trim_end_matches(|character: char| character.is_ascii_alphabetic());
    let unit = text[number.len()..].trim_end_matches('b');
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000_f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).context(HINT)?;
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0).context(HINT)?;
    Ok((number * base.powi(power as i32)) as u64)
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let destination = self.output.as_deref().map(Destination::for_bytes).transpose()?;
        let (directory, start) = (self.state.state_dir.clone(), history::ago(Duration::ZERO));
        crate::sys::memory::keep_little();
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().max_blocking_threads(2).build()?;
        let served = runtime.block_on(self.serve());
        // An export that is under way is not waited for.
        runtime.shutdown_background();
        served?;
        destination.map_or(Ok(()), |destination| {
            let everyone = Extract::new(Subject::default(), u64::MAX);
            let snapshot = export::history(&directory, None, start, everyone)?;
            destination.write(|out| file::write(&snapshot, out))
        })
    }

    fn open_history(&self) -> Result<Option<History>> {
        let is_full = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        };
        let (path, bounds) =
            (&self.state.state_dir, Bounds { age: self.history_age, bytes: self.history_size });
        match History::open(path, bounds) {
            Err(error) if error.downcast_ref().is_some_and(is_full) => {
                log::warn!(
                    "there is no history until a restart: cannot make {}: {error}",
                    path.display()
                );
                Ok(None)
            }
            opened => opened
                .map(Some)
                .with_context(|| format!("cannot use {} as the --state-dir", path.display())),
        }
    }

    async fn serve(mut self) -> Result<()> {
        ensure!(
            self.output.is_none() || self.history_size > 0,
            "-o is made from the history, and --history-size 0 keeps none"
        );
        let pmus = measure::host_pmus();
        self.measure.set_defaults(DEFAULT_FREQUENCY, !self.no_stacks);
        let request = self.measure.request(&pmus)?;
        privilege::require()?;
        privilege::raise_limits();
        let mut signals = Signals::new()?;
        let token = self.token_file.as_ref().map(|path| {
            connections::read_token(path)
                .with_context(|| format!("cannot read the token in {}", path.display()))
        });
        let (token, history) = (token.transpose()?, self.open_history()?);
        let listener = connections::bind_network(self.listen).with_context(|| {
            format!("cannot listen on {}; give --listen another address or port", self.listen)
        })?;
        let address = listener.local_addr()?;

        let plan = Plan::new(&request, &mut KernelTrial::new(&request.selection.subtrees, &pmus)?)?;
        let heading = plan.heading.clone();
        let recording = Recording::start(plan, Detail::All, serve::TICK, Some(serve::PERIOD))?;
        let series = Series::new(heading, self.max_series as usize, self.linger);
        let server =
            Server::start(recording, series, (self.state.state_dir, history), (listener, token))?;
        say(&format!("tracing {}, with metrics at http://{address}/metrics", request.selection));
        server.run(self.interval, signals.next()).await
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_are_read_as_people_write_them() {
        let sizes = ["0", "4096", " 1.5 GiB", "2Mi", "500MB", "1k", "1 parsec", "-1", "GB"];
        let expected = [0, 4096, 3 << 29, 2 << 20, 500_000_000, 1000].map(Some);
        assert_eq!(
            sizes.map(|size| super::parse_bytes(size).ok())[..],
            [&expected[..], &[None; 3]].concat()
        );
    }
}
