//! Runs `agent serve` while cgroups, processes and clients come and go: `soak DURATION`.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use agent_tests::Scratch;
use agent_tests::cgroup::Cgroup;
use agent_tests::daemon::{self, CPU, Daemon, Metrics, TOKEN, token_option};
use agent_tests::kubelet::{Logs, container_id, uid};
use agent_tests::rig::Feature;
use agent_tests::workload::Workload;

const JOBS: [&str; 5] =
    ["spin=40 touch=500", "times=5 spin=5", "run=20", "fork thread libc=30", "kernel=20 sleep=10"];
const HISTORY_BYTES: u64 = 4 << 20;

fn parse_duration(text: &str) -> Option<Duration> {
    let units = [("h", 3600), ("m", 60), ("s", 1), ("", 1)];
    let seconds =
        |(unit, seconds)| Some(text.strip_suffix::<&str>(unit)?.parse::<u64>().ok()? * seconds);
    units.into_iter().find_map(seconds).filter(|seconds| *seconds >= 60).map(Duration::from_secs)
}

fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// Returns how many pods there were.
fn churn_pods(pods: &Cgroup, logs: &Logs, end: Instant) -> usize {
    let run = |number: &usize| {
        let (name, uid, id) = (format!("soak/job-{number}"), uid(*number), container_id(*number));
        let pod = pods.child(&format!("pod{uid}"));
        let container = pod.child(&id);
        logs.add_pod(&name, &uid);
        logs.add_container(&name, "job", &id);
        Workload::run(&container, JOBS[number % JOBS.len()]);
        if number % 50 == 49 {
            logs.clear();
        }
        pause(50);
    };
    (0..).take_while(|_| Instant::now() < end).inspect(run).count()
}

fn churn_clients(address: &str, state: &str, end: Instant) {
    while Instant::now() < end {
        let _idle = [(); 20].map(|()| TcpStream::connect(address).unwrap());
        for path in ["debug/pprof/profile?seconds=2", "snapshot?since=10s", "healthz"] {
            let (status, body) = daemon::get(&format!("http://{address}/{path}"), Some(TOKEN));
            assert_eq!(status, 200, "{path}: {}", String::from_utf8_lossy(&body));
        }
        daemon::snapshot(state, "--since 10s");
    }
}

/// The median of the second quarter of a run, when it has warmed up, and that of the last.
fn early_and_late(figures: &[f64]) -> [f64; 2] {
    [1, 3].map(|quarter| {
        let mut part =
            figures[figures.len() * quarter / 4..figures.len() * (quarter + 1) / 4].to_vec();
        part.sort_by(f64::total_cmp);
        part[part.len() / 2]
    })
}

fn main() {
    let duration = std::env::args().nth(1).as_deref().and_then(parse_duration);
    let duration = duration.expect("give a duration of a minute or more, such as 90s or 30m");
    assert!(Feature::Root.is_present() && Feature::V2.is_present(), "it needs root and cgroup v2");
    let (top, logs, scratch) = (Cgroup::default(), Logs::default(), Scratch::default());
    let pods = top.child("kubepods");
    let bounds = format!("--interval 2s --linger 3s --history-size {HISTORY_BYTES}");
    let options = format!("--cgroup {top} --pod-logs {logs} {bounds} {}", token_option(&scratch));
    let (daemon, end) = (Daemon::start(&scratch, &options), Instant::now() + duration);

    // No path is used twice, so the last value of each is its whole count.
    let (mut last, mut seconds) = (Metrics::default(), BTreeMap::new());
    let mut scrape = || {
        let metrics = daemon.metrics();
        metrics.assert_no_decrease(&last);
        for (series, value) in metrics.0.iter().filter(|(series, _)| series.starts_with(CPU)) {
            seconds.insert(series.split('"').nth(1).unwrap().to_owned(), *value);
        }
        last = metrics;
    };
    let (mut memory, mut descriptors) = (Vec::new(), Vec::new());
    let made = std::thread::scope(|scope| {
        let clients = scope.spawn(|| churn_clients(&daemon.address, &daemon.state, end));
        let churn = scope.spawn(|| churn_pods(&pods, &logs, end));
        while !churn.is_finished() || !clients.is_finished() {
            scrape();
            memory.push(daemon.memory("VmRSS"));
            descriptors.push(daemon.descriptors() as f64);
            if memory.len() % 120 == 0 {
                let left = end.saturating_duration_since(Instant::now()).as_secs();
                println!(
                    "{left} s left: {:.1} MiB, {} descriptors",
                    daemon.memory("VmRSS"),
                    daemon.descriptors()
                );
            }
            pause(500);
        }
        churn.join().unwrap()
    });
    scrape();

    let (counted, truth) = (seconds.values().sum::<f64>(), top.usage_ns() as f64 / 1e9);
    let (memory, descriptors) = (early_and_late(&memory), early_and_late(&descriptors));
    println!(
        "{made} pods; memory {memory:.1?} MiB and descriptors {descriptors:?}, early and late"
    );
    println!(
        "CPU time {counted:.3} s, and {truth:.3} s by the kernel ({:+.2}%)",
        100.0 * (counted / truth - 1.0)
    );
    for (series, lost) in
        last.0.iter().filter(|(series, lost)| series.starts_with("agent_lost") && **lost > 0.0)
    {
        println!("{series} {lost}");
    }
    assert_eq!(seconds.len(), 2 + 2 * made, "each cgroup has had its series");
    // The kernel leaves out the time that a hypervisor steals.
    assert!((counted / truth - 1.0).abs() < 0.03, "the CPU time is not the kernel's");
    assert!(memory[1] < memory[0] + 2.0, "memory has grown");
    assert!(descriptors[1] <= descriptors[0] + 5.0, "descriptors have grown");
    assert!(last.sum("agent_history_bytes", &[]) <= HISTORY_BYTES as f64);
    assert_eq!(last.sum("agent_history_failures_total", &[]), 0.0);
    assert_eq!(daemon.terminate(), "");
    println!("passed");
}
