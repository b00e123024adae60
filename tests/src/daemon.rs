//! Runs `agent serve`, and reads its metrics.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;

use crate::agent::{self, Report, Trace};
use crate::rig::Feature;
use crate::{Scratch, eventually};

pub const CPU: &str = "agent_cgroup_cpu_seconds_total";
pub const EVENTS: &str = "agent_cgroup_events_total";
pub const TOKEN: &str = "s3cret";

pub struct Daemon {
    pub trace: Trace,
    pub address: String,
    pub state: String,
}

/// Writes [`TOKEN`] as an editor on Windows would, and returns the option that names the file.
pub fn token_option(scratch: &Scratch) -> String {
    fs::write(format!("{scratch}/token"), format!("{TOKEN}\r\n")).unwrap();
    format!("--token-file {scratch}/token")
}

/// Returns the status and the body.
#[track_caller]
pub fn get(url: &str, token: Option<&str>) -> (u16, Vec<u8>) {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    let client = config.timeout_global(Some(Duration::from_secs(60))).build().new_agent();
    let request = token.into_iter().fold(client.get(url), |request, token| {
        request.header("Authorization", format!("Bearer {token}"))
    });
    let mut response = request.call().unwrap_or_else(|error| panic!("{url}: {error}"));
    let body = response.body_mut().with_config().limit(1 << 30).read_to_vec().unwrap();
    (response.status().as_u16(), body)
}

/// A guest starts with its loopback device down.
fn raise_loopback() {
    use rustix::net::{AddressFamily, SocketType, socket};
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap();
    // SAFETY: zeros are a valid `ifreq`, which outlives the call.
    unsafe {
        let mut request = std::mem::zeroed::<libc::ifreq>();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as i16;
        let fd = std::os::fd::AsRawFd::as_raw_fd(&socket);
        assert_eq!(libc::ioctl(fd, libc::SIOCSIFFLAGS, &request), 0);
    }
}

impl Daemon {
    /// Its state is in `state` under `scratch`.
    #[track_caller]
    pub fn start(scratch: &Scratch, options: &str) -> Self {
        Self::spawn(&mut agent::agent(&format!("serve {options}")), &format!("{scratch}/state"))
    }

    #[track_caller]
    pub fn spawn(command: &mut Command, state: &str) -> Self {
        if Feature::Guest.is_present() {
            raise_loopback();
        }
        let trace =
            Trace::spawn(command.env("AGENT_LISTEN", "127.0.0.1:0").env("AGENT_STATE_DIR", state));
        let address = trace.said.split_once("http://").unwrap().1.split('/').next().unwrap().into();
        Self { trace, address, state: state.into() }
    }

    pub fn pid(&self) -> u32 {
        self.trace.process.0.id()
    }

    #[track_caller]
    pub fn get(&self, path: &str, token: Option<&str>) -> (u16, Vec<u8>) {
        get(&format!("http://{}{path}", self.address), token)
    }

    #[track_caller]
    pub fn page(&self) -> String {
        let (status, body) = self.get("/metrics", None);
        assert_eq!(status, 200);
        String::from_utf8(body).unwrap()
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        Metrics::parse(&self.page())
    }

    #[track_caller]
    pub fn await_metrics(&self, what: &str, holds: impl Fn(&Metrics) -> bool) -> Metrics {
        eventually(what, || Some(self.metrics()).filter(&holds))
    }

    #[track_caller]
    pub fn snapshot(&self, options: &str) -> Report {
        snapshot(&self.state, options)
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// A line of its `status`, such as `RssAnon`, in MiB.
    pub fn memory(&self, name: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    /// Returns the rest of its standard error.
    #[track_caller]
    pub fn terminate(self) -> String {
        self.trace.process.signal(Signal::TERM);
        self.trace.wait().1
    }
}

/// Saves `STATE.snapshot`, and returns its report.
#[track_caller]
pub fn snapshot(state: &str, options: &str) -> Report {
    agent::text(&format!("snapshot --state-dir {state} {options} -o {state}.snapshot"));
    agent::json(&format!("report {state}.snapshot"))
}

/// The files of a history, the oldest first.
pub fn history_files(state: &str) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir(state).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.filter(|path| path.extension() == Some("snapshot".as_ref())).collect();
    files.sort();
    files
}

/// The value of each series, by its name and labels as they are written.
#[derive(Default)]
pub struct Metrics(pub BTreeMap<String, f64>);

impl Metrics {
    #[track_caller]
    pub fn parse(page: &str) -> Self {
        let mut all = BTreeMap::new();
        for line in page.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            assert!(
                all.insert(series.into(), value.parse().unwrap()).is_none(),
                "{series} is there twice"
            );
        }
        Self(all)
    }

    /// The values of the series of this name that have these labels.
    pub fn values(&self, name: &str, labels: &[(&str, &str)]) -> Vec<f64> {
        let labels: Vec<_> =
            labels.iter().map(|(label, value)| format!("{label}={value:?}")).collect();
        let is_wanted = |series: &str| {
            series.split('{').next() == Some(name) && labels.iter().all(|it| series.contains(it))
        };
        self.0.iter().filter(|(series, _)| is_wanted(series)).map(|(_, value)| *value).collect()
    }

    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.values(name, labels).iter().sum()
    }

    pub fn faults(&self, path: &str) -> Option<u64> {
        let values = self.values(EVENTS, &[("cgroup", path), ("event", "page-faults")]);
        values.first().map(|value| *value as u64)
    }

    #[track_caller]
    pub fn assert_no_decrease(&self, earlier: &Self) {
        for (series, value) in self.0.iter().filter(|(series, _)| series.contains("_total")) {
            assert!(
                earlier.0.get(series).is_none_or(|earlier| earlier <= value),
                "{series} fell to {value}"
            );
        }
    }
}
