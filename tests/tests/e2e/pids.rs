//! `--pid` and `--exclude-pid`.

use agent_tests::agent::{self, Report, Trace, assert_fails};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Workload};
use agent_tests::{command, output};

use crate::assert_near;
use crate::counters::SCOPES;

crate::tests! {
    whole_processes_are_chosen_for_every_kind_of_event: [Root],
    pids_are_those_of_the_agents_namespace: [Root],
    the_trace_ends_with_its_processes: [Root],
    bad_pids_are_refused: [Root],
}

const EVENTS: &str = "-e faults,syscalls:sys_enter_close --filter 'fd == 999'";
/// The work is done by a second thread.
const CHOSEN: &str = "thread touch=1 wait touch=2000 close=100:999 spin=100 wait";
const OTHER: &str = "touch=1 wait touch=5000 close=7:999 split=100 wait";

#[track_caller]
fn assert_only_the_chosen(report: &Report, cgroup: &Cgroup) {
    assert_near("its page faults", report.own(&cgroup.path, "faults"), 2000, 1.0);
    assert_eq!(report.own(&cgroup.path, "syscalls:sys_enter_close"), 100);
    assert!(
        report.hits_in("spin") > 20 && report.hits_in("hot_seventy") == 0,
        "{}",
        report.0["functions"]
    );
}

fn whole_processes_are_chosen_for_every_kind_of_event() {
    let cgroup = Cgroup::default();
    for (scope, (option, index)) in SCOPES
        .into_iter()
        .flat_map(|scope| [("--pid", 0), ("--exclude-pid", 1)].map(|it| (scope, it)))
    {
        let mut workloads =
            [CHOSEN, OTHER].map(|steps| Workload::start(&cgroup, &format!("pin=0 {steps}")));
        let trace = Trace::start(&format!(
            "--cgroup {cgroup} --scope {scope} {EVENTS} {option} {}",
            workloads[index].pid()
        ));
        Workload::step_together(&mut workloads);
        assert_only_the_chosen(&trace.stop(), &cgroup);
    }
}

fn child_of(pid: u32) -> u32 {
    let is_child = |status: &String| {
        status.lines().any(|line| line.split_whitespace().eq(["PPid:", &pid.to_string()]))
    };
    let statuses = std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let child = entry.file_name().to_str()?.parse().ok()?;
        std::fs::read_to_string(entry.path().join("status")).ok().filter(is_child).map(|_| child)
    });
    statuses.last().unwrap()
}

fn pids_are_those_of_the_agents_namespace() {
    let cgroup = Cgroup::default();
    // In the outer namespace, 1 is the process that makes the inner one, and 2 is the worker.
    let mut workloads = [format!("pid-namespace pid-namespace {CHOSEN}"), OTHER.into()]
        .map(|steps| Workload::start(&cgroup, &steps));
    let enter = format!("{} enter={}", workload::path(), child_of(workloads[0].pid()));
    let agent = agent_tests::program("agent");
    let line = format!(
        "{enter} exec={} trace --format json --cgroup {cgroup} {EVENTS} --by pid --pid 2",
        agent.display()
    );
    let trace = Trace::spawn(&mut command(&line));
    Workload::step_together(&mut workloads);
    let report = trace.stop();
    assert_only_the_chosen(&report, &cgroup);
    assert_eq!(report.list("breakdowns")[0]["key"]["pid"], 2);
}

fn the_trace_ends_with_its_processes() {
    let cgroup = Cgroup::default();
    let mut workloads =
        ["wait spin=100", "wait libc=100"].map(|steps| Workload::start(&cgroup, steps));
    let trace = Trace::start(&format!(
        "--cgroup {cgroup} --pid '{}\n{}'",
        workloads[0].pid(),
        workloads[1].pid()
    ));
    workloads.iter_mut().for_each(Workload::finish);
    let report = Report::parse(&trace.wait().0);
    assert!(report.hits_in("spin") > 20 && report.hits_in("rand_r") > 5);

    let mut spinner = Workload::start(&cgroup, "wait spin=600000");
    let timed = format!(
        "trace --format json -p {} -- {} split=200",
        spinner.release().pid(),
        workload::path()
    );
    Report::parse(&output(&mut agent::agent(&timed))).assert_hot("spin");
}

fn bad_pids_are_refused() {
    let own = std::process::id();
    assert_fails(&mut agent::agent("trace -p 4200000"), 1, &["no process 4200000"]);
    assert_fails(
        &mut agent::agent(&format!("trace -p {own} --exclude-pid {own}")),
        1,
        &["leaves none"],
    );
    assert_fails(&mut agent::agent("trace -p nginx"), 2, &["--pid"]);
}
