//! What tracing costs the workload.

use agent_tests::agent::{Trace, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::real::Redis;
use agent_tests::rig::Feature;
use agent_tests::{Scratch, command, output, workload};

use crate::bperf;
use crate::peers::{self, beside, perf_count};
use crate::table::{Compare, race};

const SOFTWARE: &str = "cpu-clock,context-switches,cpu-migrations,page-faults";

/// The nanoseconds of one operation, and how many there were.
fn timed(cgroup: &Cgroup, step: &str) -> (f64, u64) {
    let printed = output(cgroup.adopt(&mut command(&format!("{} pin=1 {step}", workload::path()))));
    let (cost, operations) = printed.trim().split_once(' ').unwrap();
    (cost.parse().unwrap(), operations.parse().unwrap())
}

#[track_caller]
fn checked(cost: f64, counted: u64, truth: u64) -> [f64; 1] {
    assert!(counted.abs_diff(truth) <= truth / 50, "counted {counted} of {truth}");
    [cost]
}

/// A parent with this many children.
fn family(size: usize) -> (Cgroup, Vec<Cgroup>) {
    let top = Cgroup::default();
    let children = (0..size).map(|number| top.child(&number.to_string())).collect();
    (top, children)
}

fn switch_under_agent(
    (top, children): &(Cgroup, Vec<Cgroup>),
    partner: usize,
    options: &str,
) -> [f64; 1] {
    let trace = Trace::start(&format!("--cgroup {top} --sample none {options}"));
    let (cost, switches) = timed(&children[0], &format!("time-switch={}", children[partner]));
    checked(cost, trace.stop().total(&top.path, "context-switches"), switches)
}

fn switch_under_perf(children: &[Cgroup], partner: usize, events: &str) -> [f64; 1] {
    let names: Vec<_> = children.iter().map(|child| &child.path[1..]).collect();
    let perf = format!("perf stat -a -x ; -e {events} --for-each-cgroup {}", names.join(","));
    let ((cost, switches), printed) =
        beside(&perf, || timed(&children[0], &format!("time-switch={}", children[partner])));
    checked(cost, perf_count(&printed, "context-switches"), switches)
}

pub fn switch() {
    let (two, hundred, myriad) = (family(2), family(100), family(10_000));
    let alone =
        |partner: usize| [timed(&hundred.1[0], &format!("time-switch={}", hundred.1[partner])).0];
    let empty = |partner| (peers::empty_on_raw_tracepoint(c"sched_switch"), alone(partner)).1;
    let events = format!("-e {SOFTWARE}");
    race(
        "A context switch between cgroups, with four software counters",
        ["ns"],
        7,
        Compare::LeastAdded,
        &[
            ("untraced", &|| alone(1)),
            ("perf stat --for-each-cgroup, 100 cgroups", &|| {
                switch_under_perf(&hundred.1, 1, SOFTWARE)
            }),
            ("a program like perf stat --bpf-counters", &|| {
                let counters = bperf::Counters::start(&hundred.1);
                let (cost, switches) =
                    timed(&hundred.1[0], &format!("time-switch={}", hundred.1[1]));
                checked(cost, counters.switches(), switches)
            }),
            ("an empty BPF program", &|| empty(1)),
            ("agent, 2 cgroups", &|| switch_under_agent(&two, 1, &events)),
            ("agent, 100 cgroups", &|| switch_under_agent(&hundred, 1, &events)),
            ("agent, 10,000 cgroups", &|| switch_under_agent(&myriad, 1, &events)),
        ],
    );
    race(
        "A context switch within one cgroup",
        ["ns"],
        11,
        Compare::LeastAdded,
        &[
            ("untraced", &|| alone(0)),
            ("an empty BPF program", &|| empty(0)),
            ("agent", &|| switch_under_agent(&hundred, 0, &events)),
        ],
    );
}

pub fn hardware() {
    if !Feature::Pmu.is_present() {
        return println!("\nHardware events could not be timed: this host has no PMU");
    }
    let (two, events) = (family(2), "cycles,instructions,context-switches");
    race(
        "A context switch between cgroups, with cycles and instructions",
        ["ns"],
        7,
        Compare::LeastAdded,
        &[
            ("untraced", &|| [timed(&two.1[0], &format!("time-switch={}", two.1[1])).0]),
            ("perf stat --for-each-cgroup", &|| switch_under_perf(&two.1, 1, events)),
            ("agent, CPU scope", &|| {
                switch_under_agent(&two, 1, &format!("-e {events} --scope cpu"))
            }),
            ("agent, cgroup scope", &|| {
                switch_under_agent(&two, 1, &format!("-e {events} --scope cgroup"))
            }),
        ],
    );
}

pub fn throughput() {
    let (server, client, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let redis = Redis::start(&server, "taskset -c 1");
    let requests_a_second = || {
        let printed =
            output(client.adopt(&mut redis.benchmark("taskset -c 1", "-t get -c 1 -n 100000")));
        [printed.lines().last().unwrap().split('"').nth(3).unwrap().parse().unwrap()]
    };
    let under_perf = |line: String, sign_of_success: &str| {
        let (figure, printed) =
            beside(&format!("perf {line} -a -G {}", &server.path[1..]), requests_a_second);
        assert!(printed.contains(sign_of_success), "{printed}");
        figure
    };
    race(
        "redis and one client on one CPU, in two cgroups",
        ["requests/s"],
        7,
        Compare::Added,
        &[
            ("untraced", &requests_a_second),
            ("perf record -G", &|| {
                under_perf(
                    format!("record -N -e cpu-clock -F 997 -o {scratch}/perf.data"),
                    " samples)",
                )
            }),
            ("perf stat -G", &|| under_perf(format!("stat -e {SOFTWARE}"), "context-switches")),
            ("empty programs on the switch and a timer", &|| {
                let floor = (
                    peers::empty_on_raw_tracepoint(c"sched_switch"),
                    peers::empty_on_timer(1, 997),
                );
                (floor, requests_a_second()).1
            }),
            ("agent trace", &|| {
                let trace = Trace::start(&format!("--cgroup {server}"));
                let (figure, report) = (requests_a_second(), trace.stop());
                assert!(
                    report.own(&server.path, "context-switches") >= 99_000
                        && report.hits(|_| true) > 100
                );
                figure
            }),
        ],
    );
}

pub fn tracepoint() {
    let (cgroup, event) = (Cgroup::default(), "syscalls:sys_enter_close");
    let close = || timed(&cgroup, "time-close=999");
    let id = std::os::unix::fs::MetadataExt::ino(&cgroup.directory.metadata().unwrap());
    race(
        "A system call that a filter accepts and a cgroup counts",
        ["ns"],
        9,
        Compare::LeastAdded,
        &[
            ("untraced", &|| [close().0]),
            ("an empty BPF program", &|| {
                [(peers::empty_on_tracepoint(&event.replace(':', "/")), close().0).1]
            }),
            ("perf stat --filter", &|| {
                let perf = format!(
                    "perf stat -a -x ; -e {event} --filter 'fd == 999' -G {}",
                    &cgroup.path[1..]
                );
                let ((cost, calls), printed) = beside(&perf, close);
                checked(cost, perf_count(&printed, event), calls)
            }),
            ("bpftrace", &|| {
                let script = format!(
                    "bpftrace -e 'tracepoint:{event} /args->fd == 999/ {{ @[cgroup] = count(); }}'"
                );
                let ((cost, calls), printed) = beside(&script, close);
                let counted = printed
                    .lines()
                    .find_map(|line| line.strip_prefix(&format!("@[{id}]: "))?.parse().ok());
                checked(cost, counted.unwrap_or(0), calls)
            }),
            ("agent", &|| {
                let trace = Trace::start(&format!(
                    "--cgroup {cgroup} --sample none -e {event} --filter 'fd == 999'"
                ));
                let (cost, calls) = close();
                checked(cost, trace.stop().own(&cgroup.path, event), calls)
            }),
        ],
    );
}

pub fn probes() {
    let cgroup = Cgroup::default();
    let run = |options: &str, least_hits: u64| {
        let trace = Trace::start(&format!("--cgroup {cgroup} {options}"));
        let printed = output(
            cgroup.adopt(&mut command(&format!("{} pin=1 time-thirty=4000", workload::path()))),
        );
        let hits = trace
            .stop()
            .list("branches")
            .iter()
            .map(|branch| number(&branch["executed"]))
            .sum::<u64>();
        assert!(hits >= least_hits, "{hits} hits");
        [printed.trim().parse().unwrap()]
    };
    race(
        "The time that a loop of branches loses to interruptions",
        ["per mille"],
        5,
        Compare::Ratio,
        &[
            ("agent trace", &|| run("", 0)),
            ("agent trace --probe-branches", &|| run("--probe-branches", 1000)),
        ],
    );
}
