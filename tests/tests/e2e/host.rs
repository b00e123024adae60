//! Hosts in unusual states. These tests change the machine, so they run only in a guest.

use std::fs;

use agent_tests::agent::{self, Trace, assert_fails};
use agent_tests::cgroup::{self, Cgroup};
use agent_tests::workload;

use crate::counters::SCOPES;
use crate::{assert_near, pause};

crate::tests! {
    a_cpu_that_is_offline_at_the_start: [Root, Guest, TwoCpus],
    a_cpu_that_goes_offline_and_returns: [Root, Guest, TwoCpus],
    more_than_64_cpus_with_gaps: [Root, Guest, ManyCpus],
    serve_on_more_than_64_cpus_would_fit_on_256: [Root, Guest, ManyCpus],
    hidden_kernel_addresses: [Root, Guest],
    a_fresh_v2_mount_with_no_controller_enabled: [Root, Guest, FreshV2],
    lockdown_is_named: [Root, Guest, FreshV2],
}

/// Writes a setting, and puts the old value back when it is dropped.
struct Setting(String, Vec<u8>);

impl Setting {
    fn new(file: &str, value: &str) -> Self {
        let old = fs::read(file).unwrap();
        fs::write(file, value).unwrap();
        Self(file.into(), old)
    }

    fn offline(cpu: u32) -> Self {
        Self::new(&format!("/sys/devices/system/cpu/cpu{cpu}/online"), "0")
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

fn work_on(cgroup: &Cgroup, cpu: u32) {
    // Time for the agent to open the events of a CPU that has just come.
    pause(300);
    let outside = cgroup::mount().unwrap().display();
    agent_tests::output(&mut agent_tests::command(&format!(
        "{} pin={cpu} touch=1 spin=1 join={cgroup} touch=2000 spin=150 join={outside}",
        workload::path()
    )));
}

#[track_caller]
fn assert_worked(report: &agent::Report, cgroup: &Cgroup) {
    assert_near(&cgroup.path, report.own(&cgroup.path, "page-faults"), 2000, 1.0);
    assert!(report.own(&cgroup.path, "cpu-clock") > 140_000_000);
    assert!(
        report.hits(|row| row["cgroup"] == cgroup.path && row["symbol"] == "spin") > 30,
        "{}",
        report.0["functions"]
    );
}

fn a_cpu_that_is_offline_at_the_start() {
    let top = Cgroup::default();
    let (before, after) = (top.child("before"), top.child("after"));
    let offline = Setting::offline(1);
    let trace = Trace::start(&format!("--cgroup {top}"));
    work_on(&before, 0);
    drop(offline);
    work_on(&after, 1);
    let report = trace.stop();
    [before, after].iter().for_each(|cgroup| assert_worked(&report, cgroup));
}

fn a_cpu_that_goes_offline_and_returns() {
    for scope in SCOPES {
        let top = Cgroup::default();
        let (before, after) = (top.child("before"), top.child("after"));
        let trace = Trace::start(&format!("--cgroup {top} --scope {scope}"));
        work_on(&before, 1);
        drop(Setting::offline(1));
        work_on(&after, 1);
        let _gone_at_the_end = Setting::offline(1);
        let report = trace.stop();
        [before, after].iter().for_each(|cgroup| assert_worked(&report, cgroup));
    }
}

fn more_than_64_cpus_with_gaps() {
    let _gaps = [1, 2, 64].map(Setting::offline);
    let top = Cgroup::default();
    let cgroups = [0, 3, 65].map(|cpu| (cpu, top.child(&cpu.to_string())));
    let trace = Trace::start(&format!("--cgroup {top} --sample cpu-clock -F 300"));
    cgroups.iter().for_each(|(cpu, cgroup)| work_on(cgroup, *cpu));
    let report = trace.stop();
    cgroups.iter().for_each(|(_, cgroup)| assert_worked(&report, cgroup));
}

/// From 64 CPUs on, each one's maps and rings have their smallest size.
fn serve_on_more_than_64_cpus_would_fit_on_256() {
    let (cgroup, scratch) = (Cgroup::default(), agent_tests::Scratch::default());
    let daemon = agent_tests::daemon::Daemon::start(&scratch, &format!("--cgroup {cgroup}"));
    workload::Workload::run(&cgroup, "spin=300 kernel=300");
    let report = daemon.snapshot("");
    let mappings = std::fs::read_to_string(format!("/proc/{}/maps", daemon.pid())).unwrap();
    let rings = mappings.lines().filter(|line| line.ends_with("[perf_event]")).map(|line| {
        let bounds = line.split([' ', '-']).take(2).map(|it| u64::from_str_radix(it, 16).unwrap());
        bounds.reduce(|start, end| end - start).unwrap() as f64
    });
    let (rings, maps) = (rings.sum::<f64>(), daemon.metrics().sum("agent_bpf_map_bytes", &[]));
    let each = (rings + maps) / f64::from(1 << 20) / agent_tests::rig::cpus() as f64;
    // The program's own pages count as shared memory here.
    let fixed = daemon.memory("RssAnon") + 16.0;
    println!("{fixed:.0} MiB, and {each:.2} MiB for each CPU");
    assert!(report.hits(|_| true) > 0, "{} {}", report.0["notes"], report.0["lost"]);
    assert!(rings > 0.0 && maps > 0.0 && fixed + 256.0 * each <= 256.0);
}

fn hidden_kernel_addresses() {
    let _restricted = Setting::new("/proc/sys/kernel/kptr_restrict", "2");
    let report = agent::json(&format!("trace -- {} spin=200 kernel=100", workload::path()));
    assert!(report.hits_in("spin") > 50, "{}", report.0["functions"]);
    let kernel: Vec<_> =
        report.list("functions").iter().filter(|row| row["object"] == "[kernel]").collect();
    assert!(
        matches!(kernel[..], [row] if row["symbol"].is_null() && row["reason"].as_str().unwrap().contains("kptr_restrict"))
    );
    assert_eq!(crate::doctor::check(&agent::json("doctor"), "kernel-symbols")["status"], "absent");
}

fn a_fresh_v2_mount_with_no_controller_enabled() {
    let top = Cgroup::default();
    let child = top.child("child");
    let trace = Trace::start(&format!("--cgroup {top}"));
    work_on(&child, 0);
    let report = trace.stop();
    assert_worked(&report, &child);
    if agent_tests::rig::Feature::Pmu.is_present() {
        assert!(
            report.own(&child.path, "cycles") > 0
                && report.list("notes")[0].as_str().unwrap().contains("CPU scope")
        );
    }
    assert_fails(
        &mut agent::agent(&format!("trace --cgroup {top} --scope cgroup")),
        1,
        &["any controller", "--scope cpu"],
    );
}

/// Lockdown lasts until the guest ends, so this is the last test of a rig that has few.
fn lockdown_is_named() {
    let status = |name| crate::doctor::check(&agent::json("doctor"), name)["status"].clone();
    assert_eq!(status("lockdown"), "absent");
    fs::write("/sys/kernel/security/lockdown", "confidentiality").unwrap();
    assert_eq!((status("lockdown"), status("kernel")), ("present".into(), "absent".into()));
    assert_fails(&mut agent::agent("trace -d 1"), 1, &["agent doctor"]);
}
