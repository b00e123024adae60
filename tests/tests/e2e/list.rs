//! `agent list`.

use std::collections::BTreeSet;

use agent_tests::agent::{self, Report};
use agent_tests::cgroup::Cgroup;
use agent_tests::rig::Feature;
use agent_tests::{Scratch, command, output, workload};
use serde_json::json;

crate::tests! {
    patterns_find_events_without_leaving_a_mount: [Root],
    every_tracepoint_parses: [Root],
    what_is_listed_can_be_counted: [Root],
    the_names_are_perfs: [Root, Tools],
    without_root_it_says_what_it_could_not_see: [],
}

fn names(report: &Report) -> Vec<&str> {
    report.list("events").iter().map(|event| event["name"].as_str().unwrap()).collect()
}

/// Runs a command line where tracefs is mounted.
pub fn with_tracefs(line: &str) -> std::process::Command {
    command(&format!("{} mount=tracefs::/sys/kernel/tracing exec={line}", workload::path()))
}

fn patterns_find_events_without_leaving_a_mount() {
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
    let text = agent::text("list *fault* *:*wait* FAULTS");
    assert_eq!(
        text.lines()
            .filter(|line| line
                .split_whitespace()
                .eq("page-faults OR faults [Software event]".split(' ')))
            .count(),
        1
    );
    assert!(text.contains("sched:sched_process_wait ") && !text.contains("sched_switch"), "{text}");
    assert_eq!(std::fs::read_to_string("/proc/mounts").unwrap(), mounts);
    assert_eq!(
        output(&mut with_tracefs(&format!(
            "{} list *fault* *:*wait*",
            agent_tests::program("agent").display()
        ))),
        text
    );

    let software = agent::json("list sw");
    assert!(
        software
            .list("events")
            .contains(&json!({ "name": "page-faults", "aliases": ["faults"], "kind": "software" }))
    );
    assert!(software.list("events").iter().all(|event| event["kind"] == "software"));
    assert_eq!(names(&agent::json("list hw")).contains(&"cpu-cycles"), Feature::Pmu.is_present());
    assert!(
        agent::text("list -v sched:sched_switch")
            .lines()
            .any(|line| line.split_whitespace().eq(["prev_pid", "pid_t"]))
    );

    let missing = agent::agent("list sched:sched_swich").output().unwrap();
    assert!(
        missing.stdout.is_empty()
            && String::from_utf8_lossy(&missing.stderr).contains("did you mean sched:sched_switch")
    );
}

fn every_tracepoint_parses() {
    let available = output(&mut command(&format!(
        "{} mount=tracefs::/sys/kernel/tracing cat=/sys/kernel/tracing/available_events",
        workload::path()
    )));
    let listed = agent::json("list -v tracepoint");
    let listed_names: BTreeSet<_> =
        names(&listed).into_iter().filter(|name| !name.starts_with("ftrace:")).collect();
    assert_eq!(listed_names, available.lines().collect());
    let fields =
        listed.list("events").iter().map(|event| event["fields"].as_array().unwrap().len());
    assert!(fields.sum::<usize>() > 2 * listed_names.len());
}

fn what_is_listed_can_be_counted() {
    let (cgroup, listed) = (Cgroup::default(), agent::json("list hw sw cache pmu"));
    // Each is tried alone on real hardware, where some count for a whole socket.
    let together = if Feature::Native.is_present() { 1 } else { 30 };
    for events in names(&listed).chunks(together) {
        let traced = agent::agent(&format!(
            "trace --cgroup {cgroup} -d 1ms --sample none -e {}",
            events.join(",")
        ))
        .output()
        .unwrap();
        let said = String::from_utf8_lossy(&traced.stderr);
        assert!(
            traced.status.success()
                || said.contains("whole socket")
                || said.contains("needs a value"),
            "{events:?}: {said}"
        );
    }
}

fn the_names_are_perfs() {
    for patterns in [
        "*fault* *:*wait*",
        "sw",
        "hw",
        "tracepoint",
        "page*",
        "cs",
        "sched:sched_sw*",
        "sched:",
        "clock",
        "s[a-c]*:*_[!s]*",
        "msr",
    ] {
        let theirs = output(&mut with_tracefs(&format!("perf list --no-desc {patterns}")));
        let is_event = |line: &&str| {
            ["[Software", "[Hardware", "[Tracepoint", "[Kernel PMU"]
                .iter()
                .any(|kind| line.contains(kind))
        };
        let theirs: BTreeSet<_> = theirs
            .lines()
            .filter(is_event)
            .filter_map(|line| line.split_whitespace().next())
            .collect();
        let ours = agent::json(&format!("list {patterns}"));
        let ours: BTreeSet<_> = names(&ours).into_iter().collect();
        let differing: Vec<_> = ours.symmetric_difference(&theirs).collect();
        assert!(differing.is_empty(), "{patterns}: {differing:?}");
    }
}

fn without_root_it_says_what_it_could_not_see() {
    let scratch = Scratch::default();
    let listed = agent::unprivileged("list", &scratch).output().unwrap();
    let (shown, said) =
        (String::from_utf8_lossy(&listed.stdout), String::from_utf8_lossy(&listed.stderr));
    assert!(
        listed.status.success() && said.contains("tracepoints are not listed: only root"),
        "{said}"
    );
    // Debian's kernels let no one else open any event.
    assert!(shown.contains("page-faults") || said.contains("only root may try them"), "{said}");
}
