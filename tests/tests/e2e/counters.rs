//! Counts against true answers.

use std::fs;

use agent_tests::agent::{self, Report, Trace, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Workload};

use crate::{assert_near, pause};

crate::tests! {
    page_faults_are_n_and_3n_in_both_scopes: [Root],
    sleeps_are_context_switches_in_both_scopes: [Root],
    migrations_are_counted: [Root, TwoCpus],
    cpu_clock_matches_cpu_stat: [Root, V2],
    a_task_that_never_leaves_its_cpu_is_counted: [Root, TwoCpus],
    a_running_task_that_is_moved_is_split: [Root, V2, TwoCpus],
    idle_time_belongs_to_no_cgroup: [Root],
    user_and_kernel_are_told_apart: [Root],
    intervals_add_up_to_the_whole: [Root],
    hardware_events_without_a_pmu_are_not_measured: [Root, NoPmu],
    two_agents_agree: [Root],
}

pub const SCOPES: [&str; 2] = ["cpu", "cgroup"];

fn page_faults_are_n_and_3n_in_both_scopes() {
    let (top, outside) = (Cgroup::default(), Cgroup::default());
    let [once, thrice, idle] = ["once", "thrice", "idle"].map(|name| top.child(name));
    let mut bystander = Workload::start(&outside, "pin=0 wait touch=4000000000");
    bystander.release();
    for scope in SCOPES {
        let mut workloads = [(&once, 5000), (&thrice, 15_000)].map(|(cgroup, pages)| {
            Workload::start(cgroup, &format!("pin=0 touch=1 wait touch={pages} wait"))
        });
        let trace = Trace::start(&format!("--cgroup {top} --scope {scope} --sample none"));
        Workload::step_together(&mut workloads);
        let report = trace.stop();
        assert_near("N page faults", report.own(&once.path, "page-faults"), 5000, 1.0);
        assert_near("3N page faults", report.own(&thrice.path, "page-faults"), 15_000, 1.0);
        assert_near("their total", report.total(&top.path, "page-faults"), 20_000, 1.0);
        for (path, event) in
            [(&top.path, "page-faults"), (&idle.path, "page-faults"), (&idle.path, "cpu-clock")]
        {
            assert_eq!(report.own(path, event), 0);
        }
        assert_eq!(report.paths().len(), 4);
    }
}

fn proc_number(pid: u32, file: &str, key: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn sleeps_are_context_switches_in_both_scopes() {
    let cgroup = Cgroup::default();
    for scope in SCOPES {
        let mut sleeper = Workload::start(&cgroup, "wait sleep=1000 wait");
        let trace = Trace::start(&format!("--cgroup {cgroup} --scope {scope} --sample none"));
        let pid = sleeper.pid();
        let preempted = || proc_number(pid, "status", "nonvoluntary_ctxt_switches:");
        let before = preempted();
        sleeper.step();
        let counted = trace.stop().own(&cgroup.path, "context-switches");
        assert_near("1,000 sleeps", counted - (preempted() - before), 1000, 1.0);
    }
}

fn migrations_are_counted() {
    let top = Cgroup::default();
    let (hopping, staying) = (top.child("hopping"), top.child("staying"));
    for scope in SCOPES {
        let mut hopper = Workload::start(&hopping, "pin=0 wait hop=200 wait");
        // A count that is read late would go to this one.
        let mut stayer = Workload::start(&staying, "pin=1 wait spin=60000");
        stayer.release();
        let options = format!("--scope {scope} -e faults,migrations --sample none");
        let trace = Trace::start(&format!("--cgroup {top} {options}"));
        hopper.step();
        let report = trace.stop();
        assert_near("200 hops", report.own(&hopping.path, "migrations"), 200, 1.0);
        assert_eq!(report.own(&staying.path, "migrations"), 0);
    }
}

/// The nanoseconds that all CPUs have spent in these columns of `/proc/stat`.
fn host_time(columns: &[usize]) -> u64 {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let fields: Vec<_> = stat.split_whitespace().collect();
    columns.iter().map(|column| fields[*column].parse::<u64>().unwrap() * 10_000_000).sum()
}

/// The error allowed in a time, in percent. The CPUs of a guest take turns on one thread, so either
/// may stand still for tens of milliseconds between the scheduler's look at the clock and ours.
fn tolerance() -> f64 {
    if agent_tests::rig::Feature::Guest.is_present() { 10.0 } else { 3.0 }
}

/// `cpu.stat` leaves out the time that a hypervisor took from a running task, and a clock cannot.
fn stolen_percent(since: u64, of_ns: u64) -> f64 {
    100.0 * (host_time(&[8]) - since) as f64 / of_ns as f64
}

fn cpu_clock_matches_cpu_stat() {
    let top = Cgroup::default();
    let cgroups = [top.child("short"), top.child("long")];
    for scope in SCOPES {
        let mut workloads = [0, 1].map(|index| {
            Workload::start(&cgroups[index], &format!("pin=0 wait spin={} wait", 200 + 300 * index))
        });
        let trace = Trace::start(&format!(
            "--cgroup {top} --scope {scope} -e cpu-clock,task-clock --sample none"
        ));
        let (before, stolen) = (cgroups.each_ref().map(Cgroup::usage_ns), host_time(&[8]));
        Workload::step_together(&mut workloads);
        let report = trace.stop();
        for (cgroup, before) in cgroups.iter().zip(before) {
            let (counted, truth) =
                (report.own(&cgroup.path, "cpu-clock"), cgroup.usage_ns() - before);
            assert_near("cpu-clock", counted, truth, tolerance() + stolen_percent(stolen, truth));
            assert_eq!(report.own(&cgroup.path, "task-clock"), counted);
        }
    }
}

/// Runs `during` with this process, and so the agent, kept off CPU 1.
fn away_from_cpu_1<T>(during: impl FnOnce() -> T) -> T {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let (all, mut first) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    first.set(0);
    sched_setaffinity(None, &first).unwrap();
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(during));
    sched_setaffinity(None, &all).unwrap();
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn a_task_that_never_leaves_its_cpu_is_counted() {
    let cgroup = Cgroup::default();
    let mut spinner = Workload::start(&cgroup, "pin=1 wait spin=60000");
    let pid = spinner.release().pid();
    for scope in SCOPES {
        let waited = || {
            fs::read_to_string(format!("/proc/{pid}/schedstat"))
                .map_or(0, |text| text.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap())
        };
        let before = waited();
        let report = away_from_cpu_1(|| {
            agent::json(&format!("trace --cgroup {cgroup} --scope {scope} -d 600ms"))
        });
        let duration = number(&report.0["duration_ns"]);
        let others = 100.0 * (waited() - before) as f64 / duration as f64;
        assert_near(
            "a whole CPU",
            report.own(&cgroup.path, "cpu-clock"),
            duration,
            tolerance() + others,
        );
    }
}

fn a_running_task_that_is_moved_is_split() {
    let top = Cgroup::default();
    let cgroups = [top.child("from"), top.child("to")];
    let mut spinner = Workload::start(&cgroups[0], "pin=1 wait spin=60000");
    away_from_cpu_1(|| {
        let trace = Trace::start(&format!("--cgroup {top}"));
        let (before, stolen) = (cgroups.each_ref().map(Cgroup::usage_ns), host_time(&[8]));
        spinner.release();
        // Both moves fall between two drains, and neither comes with a context switch.
        for (milliseconds, next) in [(400, 1), (600, 0), (150, 1)] {
            pause(milliseconds);
            cgroups[next].add(spinner.pid());
        }
        drop(spinner);
        let report = trace.stop();
        for (cgroup, before) in cgroups.iter().zip(before) {
            let truth = cgroup.usage_ns() - before;
            assert_near(
                "a moved task",
                report.own(&cgroup.path, "cpu-clock"),
                truth,
                tolerance() + stolen_percent(stolen, truth),
            );
        }
    });
}

fn idle_time_belongs_to_no_cgroup() {
    let trace = Trace::start("--sample none");
    let before = host_time(&[4, 5]);
    pause(1000);
    let idle = host_time(&[4, 5]) - before;
    let report = trace.stop();
    let capacity = number(&report.0["duration_ns"]) * agent_tests::rig::cpus() as u64;
    // On an idle host this is about 0. It is also right if something else is running.
    let (busy, counted) = (capacity.saturating_sub(idle), report.total("/", "cpu-clock"));
    assert!(counted > 0 && counted <= busy + capacity / 30, "{counted} ns counted, {busy} ns busy");
}

fn user_and_kernel_are_told_apart() {
    let cgroup = Cgroup::default();
    for scope in SCOPES {
        let mut workload = Workload::start(
            &cgroup,
            "touch=1 fill=1 wait touch=3000 fill=1000 wait spin=450 kernel=150 wait",
        );
        let trace = Trace::start(&format!(
            "--cgroup {cgroup} --scope {scope} -e faults:u,faults:k,cs:u --sample none"
        ));
        workload.step();
        let report = trace.stop();
        assert_near("faults:u", report.own(&cgroup.path, "faults:u"), 3000, 1.0);
        assert_near("faults:k", report.own(&cgroup.path, "faults:k"), 1000, 1.0);
        assert_eq!(report.own(&cgroup.path, "cs:u"), 0);

        let trace = Trace::start(&format!(
            "--cgroup {cgroup} --scope {scope} -e cpu-clock:u,cpu-clock:k,cpu-clock"
        ));
        workload.step();
        let report = trace.stop();
        let [user, kernel, all] =
            [":u", ":k", ""].map(|part| report.own(&cgroup.path, &format!("cpu-clock{part}")));
        assert_near("user and system time", user + kernel, all, 0.1);
        assert_near("user time", user, 450_000_000, 20.0);
        assert!(kernel > 100_000_000, "{kernel} ns of system time");
    }
}

fn intervals_add_up_to_the_whole() {
    let (top, path) = (Cgroup::default(), workload::path());
    let idle = top.child("idle");
    let output = agent::text(&format!(
        "trace --cgroup {top} -I 100ms --format json -- {path} touch=900 sleep=350 touch=900"
    ));
    let mut intervals: Vec<_> = output.lines().map(Report::parse).collect();
    let whole = intervals.pop().unwrap();
    let sum = |figure: &dyn Fn(&Report) -> u64| intervals.iter().map(figure).sum::<u64>();
    assert!(intervals.len() >= 4, "{output}");
    assert_eq!(
        sum(&|interval| interval.total(&top.path, "page-faults")),
        whole.total(&top.path, "page-faults")
    );
    assert_eq!(
        sum(&|interval| number(&interval.0["duration_ns"])),
        number(&whole.0["duration_ns"])
    );
    assert_eq!(sum(&|interval| interval.own(&idle.path, "cpu-clock")), 0);
}

fn hardware_events_without_a_pmu_are_not_measured() {
    let report = agent::json(&format!("trace -- {} spin=100", workload::path()));
    let missing: Vec<_> =
        report.list("not_measured").iter().map(|missing| &missing["event"]).collect();
    assert_eq!(missing, ["cycles", "instructions", "branches", "branch-misses"]);
    assert!(
        report
            .list("not_measured")
            .iter()
            .all(|missing| missing["reason"].as_str().unwrap().contains("PMU"))
    );
    assert!(report.list("cgroups")[0]["counts"].get("cycles").is_none());
    assert_eq!(report.list("functions")[0]["event"], "cpu-clock");
    agent::assert_fails(&mut agent::agent("trace -e cycles -d 1"), 1, &["cycles", "PMU"]);
}

fn two_agents_agree() {
    let cgroup = Cgroup::default();
    let mut workload = Workload::start(&cgroup, "wait touch=2000 sleep=50 wait");
    let traces = SCOPES.map(|scope| Trace::start(&format!("--cgroup {cgroup} --scope {scope}")));
    workload.step();
    pause(50);
    let [first, second] = traces.map(Trace::stop);
    for event in ["page-faults", "context-switches"] {
        assert!(first.own(&cgroup.path, event) >= 50);
        assert_eq!(first.own(&cgroup.path, event), second.own(&cgroup.path, event));
    }
}
