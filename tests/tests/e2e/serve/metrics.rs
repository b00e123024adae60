//! What `/metrics` has, as cgroups come and go.

use agent_tests::cgroup::Cgroup;
use agent_tests::daemon::{self, CPU, Daemon, EVENTS, Metrics};
use agent_tests::rig::Feature;
use agent_tests::workload::Workload;
use agent_tests::{Scratch, agent, crafted, eventually};

use crate::assert_near;

const FAULTS: (&str, &str) = ("event", "page-faults");

/// Makes that many page faults in `cgroup`. Starting the program is counted for `top`.
pub fn touch(top: &Cgroup, cgroup: &Cgroup, pages: u64) {
    Workload::run(top, &format!("touch=1 join={top} join={cgroup} touch={pages} join={top}"));
}

#[track_caller]
pub fn await_faults(daemon: &Daemon, path: &str, truth: u64) -> Metrics {
    let metrics = daemon.await_metrics("the faults", |metrics| metrics.faults(path) >= Some(truth));
    assert_near("page faults", metrics.faults(path).unwrap(), truth, 1.0);
    metrics
}

pub fn counts_are_exported_and_kept() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let daemon = Daemon::start(&scratch, &format!("--cgroup {top}"));
    let (busy, idle) = (top.child("busy"), top.child("idle"));
    touch(&top, &busy, 3000);
    let metrics = await_faults(&daemon, &busy.path, 3000);
    assert_eq!(metrics.faults(&idle.path), Some(0));
    assert!(metrics.faults(&top.path) < Some(1500), "a parent has only its own");
    assert!(metrics.values(EVENTS, &[("event", "cpu-clock")]).is_empty());
    let cycles = [("event", "cycles")];
    assert_eq!(metrics.values(EVENTS, &cycles).is_empty(), Feature::NoPmu.is_present());
    assert_eq!(metrics.sum("agent_event_unavailable", &cycles) == 1.0, Feature::NoPmu.is_present());
    for cost in
        ["process_cpu_seconds_total", "process_resident_memory_bytes", "agent_bpf_map_bytes"]
    {
        assert!(metrics.sum(cost, &[]) > 0.0, "{cost}");
    }
    assert_eq!(daemon.get("/healthz", None).0, 200);

    // No interval has ended yet.
    let report = daemon.snapshot(&format!("--cgroup {busy}"));
    assert_eq!(report.paths(), [&busy.path]);
    assert_eq!(Some(report.own(&busy.path, "page-faults")), metrics.faults(&busy.path));
    let seconds = daemon.metrics().sum(CPU, &[("cgroup", &busy.path)]);
    assert_near("CPU time", (seconds * 1e9) as u64, report.own(&busy.path, "cpu-clock"), 0.001);
}

pub fn hardware_counts_are_exported() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let mut workload = Workload::start(&top, "wait loop=20000000 wait");
    let daemon =
        Daemon::start(&scratch, &format!("--cgroup {top} --sample none -e instructions:u"));
    workload.step();
    let instructions =
        |metrics: &Metrics| metrics.sum(EVENTS, &[("event", "instructions:u")]) as u64;
    let metrics = daemon.await_metrics("the loop", |metrics| instructions(metrics) >= 40_000_000);
    assert_near("instructions:u", instructions(&metrics), 40_000_000, 0.1);
}

pub fn options_come_from_the_environment() {
    let (first, second, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let mut command = agent::agent("serve -F 499");
    command.env("AGENT_CGROUP", format!("{first},{second}")).envs([
        ("AGENT_EVENT", "syscalls:sys_enter_close"),
        ("AGENT_FILTER", "fd == 777"),
        ("AGENT_NO_STACKS", "1"),
        ("AGENT_TOKEN_FILE", ""),
        // The command line comes first.
        ("AGENT_FREQ", "1"),
    ]);
    let daemon = Daemon::spawn(&mut command, &format!("{scratch}/state"));
    Workload::run(&second, "close=50:777 close=20:778 spin=200");
    let metrics = daemon.await_metrics("the calls", |metrics| metrics.sum(EVENTS, &[]) >= 50.0);
    assert_eq!(metrics.values(EVENTS, &[("event", "syscalls:sys_enter_close")]).len(), 2);
    assert_eq!(metrics.sum(EVENTS, &[]), 50.0);

    let mut snapshot = agent::agent(&format!("snapshot -o {scratch}/out"));
    agent_tests::output(snapshot.env("AGENT_STATE_DIR", &daemon.state));
    agent::json(&format!("report {scratch}/out")).assert_hot("spin");
    let contents = crafted::unpack(&format!("{scratch}/out"));
    assert!(!String::from_utf8_lossy(&contents).contains("workload::main"), "it has callers");
}

pub fn a_removed_cgroup_lingers_and_one_made_again_goes_on() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let daemon = Daemon::start(&scratch, &format!("--cgroup {top} --sample none --linger 2s"));
    let path = format!("{}/service", top.path);
    for truth in [2000, 4000] {
        touch(&top, &top.child("service"), 2000);
        await_faults(&daemon, &path, truth);
        crate::pause(200);
        await_faults(&daemon, &path, truth);
    }
    daemon.await_metrics("the series to go", |metrics| metrics.faults(&path).is_none());
    assert_near("the history", daemon.snapshot("").own(&path, "page-faults"), 4000, 1.0);
}

pub fn series_past_the_cap_are_summed_and_counted() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let options = format!("--cgroup {top} --sample none -e page-faults,cs --max-series 8");
    let daemon = Daemon::start(&scratch, &options);
    daemon.await_metrics("the top", |metrics| metrics.faults(&top.path).is_some());
    let children = Vec::from_iter((0..10).map(|number| top.child(&number.to_string())));
    children.iter().for_each(|child| touch(&top, child, 1000));
    let metrics = await_faults(&daemon, "[overflow]", 8000);
    assert_eq!(metrics.values(EVENTS, &[]).len(), 8);
    let in_children = metrics.sum(EVENTS, &[FAULTS]) as u64 - metrics.faults(&top.path).unwrap();
    assert_near("the sum", in_children, 10_000, 1.0);
    for count in ["agent_overflow_cgroups", "agent_overflowed_cgroups_total"] {
        assert_eq!(metrics.sum(count, &[]), 8.0);
    }
}

pub fn ten_thousand_cgroups_leave_nothing_behind() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let options = format!("--cgroup {top} --linger 1s --interval 1s --max-series 100000");
    let daemon = Daemon::start(&scratch, &options);
    // This fills what is kept for good, such as the kernel's symbols.
    Workload::run(&top, "kernel=300 libc=200 spin=200");
    daemon.snapshot("");
    super::history::await_saving(&daemon.state);
    let (before, memory) = (daemon.metrics(), daemon.memory("RssAnon"));
    let descriptors = daemon.descriptors();

    let (mut last, mut finals) = (daemon.metrics(), Metrics::default());
    let mut scrape = || {
        let metrics = daemon.metrics();
        metrics.assert_no_decrease(&finals);
        finals.0.extend(metrics.0.clone());
        last = metrics;
        last.values(CPU, &[]).len()
    };
    std::thread::scope(|scope| {
        let visitor = scope.spawn(|| Workload::run(&top, &format!("touch=1 visit=10000:{top}")));
        while !visitor.is_finished() {
            scrape();
            crate::pause(200);
        }
    });
    crate::pause(200);
    eventually("the series to go", || (scrape() == 1).then_some(()));

    let faults = finals.values(EVENTS, &[FAULTS]);
    let right = faults.iter().filter(|faults| (8.0..=10.0).contains(*faults)).count();
    // A switch that the kernel does not report costs one slice.
    let unseen = last.sum("agent_lost_total", &[("kind", "unseen_switches")]) as usize;
    assert!(faults.len() == 10_001 && right + unseen >= 10_000, "{right} of {}", faults.len());
    let series = |metrics: &Metrics| {
        Vec::from_iter(metrics.0.keys().filter(|name| name.starts_with("agent_cgroup")).cloned())
    };
    assert_eq!(series(&last), series(&before));
    // The tables are emptied at each drain, so an entry that stayed would soon have filled them.
    assert_eq!(last.sum("agent_lost_total", &[("kind", "slices_map")]), 0.0);
    assert_eq!(last.sum("agent_bpf_map_bytes", &[]), before.sum("agent_bpf_map_bytes", &[]));
    eventually("descriptors to close", || (daemon.descriptors() <= descriptors).then_some(()));
    eventually("memory to return", || (daemon.memory("RssAnon") < memory + 3.0).then_some(()));
    assert_eq!(daemon::snapshot(&daemon.state, "").paths().len(), 10_001);
}
