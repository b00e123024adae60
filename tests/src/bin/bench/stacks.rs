//! What call stacks cost the workload, and how many of them are whole.

use std::fs;

use agent_tests::agent::{self, Trace, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::real::{self, Redis};
use agent_tests::{Scratch, command, output};

use crate::peers::beside;
use crate::table::{Compare, race};
use crate::usage::Usage;

/// The share of a recording's stacks in which perf finds a function that threads start in.
fn complete_for_perf(file: &str) -> f64 {
    let stacks = output(&mut command(&format!(
        "perf script -F ip,sym --no-inline --max-stack 16000 -i {file}"
    )));
    let stacks: Vec<_> = stacks.split("\n\n").filter(|stack| !stack.trim().is_empty()).collect();
    let is_whole =
        |stack: &&&str| [" __libc_start_", " start_thread"].iter().any(|root| stack.contains(root));
    100.0 * stacks.iter().filter(is_whole).count() as f64 / stacks.len() as f64
}

fn megabytes(file: &str) -> f64 {
    fs::metadata(file).unwrap().len() as f64 / 1e6
}

/// `work` returns the milliseconds that it took. perf copies so many bytes of each stack.
fn compare(name: &str, cgroup: &Cgroup, rounds: usize, bytes: u32, work: &dyn Fn() -> f64) {
    let scratch = Scratch::default();
    let (ours, perfs) = (format!("{scratch}/s"), format!("{scratch}/perf.data"));
    let traced = |options: &str| {
        let trace = Trace::start(&format!("--cgroup {cgroup} --sample cpu-clock {options}"));
        let (time, report) = (work(), trace.stop());
        assert!(report.hits(|_| true) as f64 > time / 4.0);
        [time]
    };
    race(
        &format!("The time that {name} takes"),
        ["ms"],
        rounds,
        Compare::Ratio,
        &[("agent trace", &|| traced("")), ("agent trace -g", &|| traced("-g"))],
    );
    let perf = || {
        let record =
            format!("perf record -N -a -e cpu-clock -F 997 --call-graph dwarf,{bytes} -o {perfs}");
        beside(&format!("{record} -G {}", &cgroup.path[1..]), work);
        [complete_for_perf(&perfs), megabytes(&perfs)]
    };
    let agent = || {
        traced(&format!("-g -o {ours}"));
        let report = agent::json(&format!("report {ours}"));
        let [hits, complete] =
            ["hits", "complete"].map(|key| number(&report.list("stacks")[0][key]) as f64);
        [100.0 * complete / hits, megabytes(&ours)]
    };
    race(
        &format!("The stacks of {name}"),
        ["% complete", "MB"],
        1,
        Compare::Ratio,
        &[
            (&format!("perf record --call-graph dwarf,{bytes}"), &perf),
            ("agent trace -g -o", &agent),
        ],
    );
}

pub fn run() {
    let (cgroup, client, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let redis = Redis::start(&cgroup, "taskset -c 1");
    compare("redis", &cgroup, 21, 8192, &|| {
        Usage::of(
            client.adopt(&mut redis.benchmark("taskset -c 1", "-t set -n 600000 -r 1000 -P 32")),
        )
        .wall_ms
    });
    drop(redis);
    let compile = format!("taskset -c 1 {}", real::rustc(&scratch));
    compare("rustc", &cgroup, 11, 65_528, &|| {
        Usage::of(cgroup.adopt(&mut command(&compile))).wall_ms
    });
}
