//! The agent under a memory limit.

use std::fs;
use std::path::{Path, PathBuf};

use agent_tests::agent::{self, Report, Trace, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::Workload;
use agent_tests::{Scratch, command, output, real};

crate::tests! {
    a_low_limit_costs_detail_and_no_counts: [Root, Tools, MemoryLimits],
}

/// A memory cgroup, and the hierarchy's file for its limit.
fn limited() -> (Cgroup, &'static str) {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let Some(own) = own.lines().find_map(|line| line.split_once(":memory:/")) else {
        return (Cgroup::default(), "memory.max");
    };
    let parent = Path::new("/sys/fs/cgroup/memory").join(own.1);
    let directory: PathBuf = parent.join(format!("agent-test-{}", std::process::id()));
    fs::create_dir(&directory).unwrap();
    (Cgroup { directory, path: String::new() }, "memory.limit_in_bytes")
}

/// Traces rustc, whose symbols and lines take more than 100 MiB.
fn trace_under(mebibytes: u64) -> Report {
    let ((cage, limit), cgroup, scratch) = (limited(), Cgroup::default(), Scratch::default());
    fs::write(cage.directory.join(limit), (mebibytes << 20).to_string()).unwrap();
    let toucher = cgroup.child("toucher");
    let mut workload = Workload::start(&toucher, "touch=1 wait touch=5000 wait");
    let mut line =
        agent::agent(&format!("trace --format json --cgroup {cgroup} -g -o {scratch}/s"));
    let trace = Trace::spawn(cage.adopt(&mut line));
    output(cgroup.child("compiler").adopt(&mut command(&real::rustc(&scratch))));
    workload.step();
    let report = trace.stop();
    crate::assert_near("faults", report.own(&toucher.path, "page-faults"), 5000, 0.2);
    assert_eq!(agent::json(&format!("report {scratch}/s")).hits(|_| true), report.hits(|_| true));
    report
}

fn a_low_limit_costs_detail_and_no_counts() {
    for mebibytes in [32, 72] {
        let report = trace_under(mebibytes);
        let said = format!("short of memory under its limit of {mebibytes} MiB");
        assert!(report.0["notes"].to_string().contains(&said), "{}", report.0["notes"]);
        let hits = report.hits(|_| true);
        assert!(hits > 1000 && number(&report.list("stacks")[0]["hits"]) == hits);
        // It gives up lines before names.
        let named = report.hits(|row| !row["symbol"].is_null());
        assert!(mebibytes == 32 || named > hits / 2, "{named} of {hits}");
    }
}
