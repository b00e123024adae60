//! What it takes to get an answer.

use std::time::Instant;

use agent_tests::agent::{Trace, agent};
use agent_tests::cgroup::Cgroup;
use agent_tests::real::{self, Redis};
use agent_tests::stepper::{self, Steps};
use agent_tests::workload::{self, Process};
use agent_tests::{Scratch, command};

use crate::table::{Compare, race};
use crate::usage::Usage;

const SECONDS: f64 = 5.0;

fn perf_record(cgroup: &Cgroup, scratch: &Scratch) -> std::process::Command {
    let name = &cgroup.path[1..];
    command(&format!(
        "perf record -q -N -a -e cpu-clock -F 997 -G {name} -o {scratch}/perf.data -- sleep {SECONDS}"
    ))
}

/// From a cgroup to its hottest function, annotated. `busy` keeps it at work until it is dropped.
fn to_the_hot_spot<T>(
    name: &str,
    cgroup: &Cgroup,
    scratch: &Scratch,
    expected: &str,
    busy: impl Fn() -> T,
) {
    let figures = |usage: Usage| [usage.cpu_ms, usage.wall_ms - SECONDS * 1e3, usage.memory_mib];
    let perf = || {
        let recorded = (busy(), Usage::of(&mut perf_record(cgroup, scratch))).1;
        let reported = recorded.then(&mut command(&format!(
            "perf report --stdio -q --sort symbol -t ; -i {scratch}/perf.data"
        )));
        assert!(reported.output.contains(expected));
        // perf cannot annotate a kernel function here, so it gets the hottest of user code.
        let named =
            reported.output.lines().filter_map(|line| line.split(';').nth(1)?.strip_prefix("[.] "));
        let hottest = named.map(str::trim).find(|name| !name.starts_with("0x")).unwrap().to_owned();
        let annotated = reported.then(
            command(&format!("perf annotate --stdio -l -i {scratch}/perf.data -s")).arg(hottest),
        );
        assert!(annotated.output.contains("Percent"));
        figures(annotated)
    };
    let ours = |options: &str| {
        let line =
            format!("trace --cgroup {cgroup} -d {SECONDS} --sample cpu-clock --top 200 {options}");
        let traced = (busy(), Usage::of(&mut agent(&line))).1;
        assert!(traced.output.contains(expected) && traced.output.contains("Hot spot in"));
        figures(traced)
    };
    let title = format!("From the cgroup of {name} to its annotated hottest function");
    race(
        &title,
        ["ms of CPU", "ms of wall", "MiB"],
        3,
        Compare::Ratio,
        &[
            ("perf record, report and annotate -l", &perf),
            ("agent trace", &|| ours("")),
            ("agent trace -o", &|| ours(&format!("-o {scratch}/s"))),
        ],
    );
}

pub fn redis() {
    let (server, client, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let redis = Redis::start(&server, "");
    to_the_hot_spot("redis", &server, &scratch, "dictFind", || redis.load(&client));
}

/// Compiles again and again, until the result is dropped.
fn compile_in(cgroup: &Cgroup, scratch: &Scratch) -> (Process, Cgroup) {
    let (inner, compile) = (
        cgroup.child("compiler"),
        format!("sh -c 'while \"$@\"; do :; done' sh {}", real::rustc(scratch)),
    );
    (Process::spawn(inner.adopt(&mut command(&compile))), inner)
}

pub fn rustc() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    to_the_hot_spot("rustc", &cgroup, &scratch, "llvm::", || compile_in(&cgroup, &scratch));
}

/// perf takes minutes over this.
pub fn annotate_all() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let (compiler, trace) =
        (compile_in(&cgroup, &scratch), Trace::start(&format!("--cgroup {cgroup} -o {scratch}/s")));
    Usage::of(&mut perf_record(&cgroup, &scratch));
    trace.stop();
    drop(compiler);
    let time = |mut command: std::process::Command, heading: &str| {
        let usage = Usage::of(&mut command);
        assert!(usage.output.matches(heading).count() > 500);
        [usage.wall_ms]
    };
    race(
        "Annotating every sampled function of rustc",
        ["ms of wall"],
        1,
        Compare::Ratio,
        &[
            ("perf annotate", &|| {
                time(command(&format!("perf annotate --stdio -i {scratch}/perf.data")), "Percent")
            }),
            ("agent annotate", &|| {
                time(agent(&format!("annotate {scratch}/s --top all")), "percentages are")
            }),
            ("agent annotate --format json", &|| {
                time(agent(&format!("annotate {scratch}/s --format json")), "\"symbol\"")
            }),
        ],
    );
}

pub fn start() {
    let run = |children: usize| {
        let top = Cgroup::default();
        let _children: Vec<_> =
            (0..children).map(|number| top.child(&number.to_string())).collect();
        let start = Instant::now();
        let trace = Trace::start(&format!("--cgroup {top}"));
        let elapsed = start.elapsed().as_secs_f64() * 1e3;
        let descriptors =
            std::fs::read_dir(format!("/proc/{}/fd", trace.process.0.id())).unwrap().count();
        assert_eq!(trace.stop().paths().len(), children + 1);
        [elapsed, descriptors as f64]
    };
    race(
        "Start-up to `tracing`",
        ["ms", "descriptors"],
        9,
        Compare::Ratio,
        &[("agent, 1 cgroup", &|| run(0)), ("agent, 1,000 cgroups", &|| run(1000))],
    );
}

pub fn glob() {
    let cgroup = Cgroup::default();
    let run = |events: &str, least: usize| {
        let usage = Usage::of(&mut agent(&format!(
            "trace --cgroup {cgroup} -d 1ms --format json -e {events}"
        )));
        assert!(usage.output.matches("\"total\"").count() >= least);
        [usage.wall_ms]
    };
    race(
        "Start-up and exit",
        ["ms of wall"],
        7,
        Compare::Added,
        &[
            ("agent -e cs", &|| run("cs", 1)),
            ("agent -e syscalls:sys_enter_close", &|| run("syscalls:sys_enter_close", 1)),
            ("agent -e 'syscalls:sys_enter_*'", &|| run("syscalls:sys_enter_*", 250)),
        ],
    );
}

pub fn list() {
    for patterns in ["", "*fault* *:*wait*"] {
        let run = |mut command: std::process::Command| {
            let usage = Usage::of(&mut command);
            assert!(
                usage.output.contains("page-faults OR faults")
                    && usage.output.contains("sched:sched_process_wait")
            );
            [usage.wall_ms]
        };
        race(
            format!("list {patterns}").trim(),
            ["ms of wall"],
            15,
            Compare::Ratio,
            &[
                ("perf", &|| run(command(&format!("perf list {patterns}")))),
                ("agent", &|| run(agent(&format!("list {patterns}")))),
            ],
        );
    }
}

pub fn import() {
    const SIZE: u64 = 200_000_000;
    let (server, client, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let (chains, stacks) = (format!("{scratch}/chains.data"), format!("{scratch}/stacks.data"));
    let redis = Redis::start(&server, "");
    let (load, pid) = (redis.load(&client), redis.server.0.id());
    let record = format!(
        "perf record -q -N -g -e cpu-clock -F 50000 -p {pid} --max-size {}M -o {chains}",
        SIZE / 1_000_000
    );
    agent_tests::output(&mut command(&record));
    drop(load);
    let steps = Steps::record(&mut command(&format!("{} stepped=2000", workload::path())));
    let once = steps.perf_data(stepper::ANY, 1).len() as u64;
    std::fs::write(&stacks, steps.perf_data(stepper::ANY, (SIZE / once) as usize + 1)).unwrap();

    for (name, file, symbol) in [
        ("call chains of redis", &chains, "dictFind"),
        ("branch stacks", &stacks, "thirty_percent"),
    ] {
        let size = std::fs::metadata(file).unwrap().len() / 1_000_000;
        let run = |mut command: std::process::Command| {
            let usage = Usage::of(&mut command);
            assert!(usage.output.contains(symbol));
            [usage.wall_ms, usage.memory_mib]
        };
        // perf is asked for what the agent's report shows: branches, or inclusive costs.
        let view = if *file == stacks { "--branch-stack" } else { "--children -g none" };
        race(
            &format!("report of {size} MB of {name}"),
            ["ms of wall", "MiB"],
            3,
            Compare::Ratio,
            &[
                ("perf", &|| run(command(&format!("perf report --stdio {view} -i {file}")))),
                ("agent", &|| run(agent(&format!("report {file} --top 200")))),
            ],
        );
        race(
            &format!("annotate of {size} MB of {name}"),
            ["ms of wall", "MiB"],
            3,
            Compare::Ratio,
            &[
                ("perf", &|| run(command(&format!("perf annotate --stdio -i {file} -s {symbol}")))),
                ("agent", &|| run(agent(&format!("annotate {file} {symbol}")))),
            ],
        );
    }
}
