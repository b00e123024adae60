//! Tracepoints, their filters and their breakdowns.

use agent_tests::agent::{self, Report, Trace, assert_fails, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, words};
use serde_json::{Value, json};

crate::tests! {
    n_matching_calls_read_n: [Root],
    strings_of_each_kind_are_matched: [Root],
    the_largest_filter_and_key_pass_the_verifier: [Root],
    a_glob_over_system_calls_counts_as_each_would: [Root],
    a_switch_belongs_to_the_task_that_leaves: [Root],
    a_tracepoint_can_be_sampled: [Root],
    another_perf_user_still_sees_every_event: [Root],
    the_agent_does_not_feed_its_own_tracepoints: [Root],
    a_full_breakdown_leaves_the_total_exact: [Root],
    a_broad_sample_of_tracepoints_attaches: [Root],
    the_documented_recipes_work: [Root],
    mistakes_fail_before_anything_is_attached: [Root],
}

const CLOSE: &str = "syscalls:sys_enter_close";
const OPEN: &str = "syscalls:sys_enter_openat";

/// Traces the steps after a workload's start. Returns the report and the cgroup's path.
fn trace(options: &str, steps: &str) -> (Report, String) {
    let cgroup = Cgroup::default();
    let mut workload = Workload::start(&cgroup, &format!("wait {steps} wait"));
    let trace = Trace::start(&format!("--cgroup {cgroup} --sample none {options}"));
    workload.step();
    (trace.stop(), cgroup.path.clone())
}

/// The counts of a cgroup, in the order of the events.
fn counts(report: &Report, path: &str) -> Vec<u64> {
    report.cgroup(path)["counts"]
        .as_object()
        .unwrap()
        .values()
        .map(|count| number(&count["self"]))
        .collect()
}

#[track_caller]
fn breakdown(report: &Report, key: Value) -> &Value {
    let row = report.list("breakdowns").iter().find(|row| row["key"] == key);
    row.unwrap_or_else(|| panic!("no {key} in {}", report.0["breakdowns"]))
}

fn n_matching_calls_read_n() {
    let (top, outside) = (Cgroup::default(), Cgroup::default());
    let (first, second) = (top.child("first"), top.child("second"));
    let mut workloads =
        [(&first, 20_000), (&second, 60_000), (&outside, 7)].map(|(cgroup, calls)| {
            Workload::start(
                cgroup,
                &format!("wait close={calls}:999 close=50:998 open=30:/absent wait"),
            )
        });
    // Beyond eight, tracepoints are counted in another way.
    let others = format!("-e {CLOSE} --filter 'fd == 998' ").repeat(7);
    let options = format!(
        "-e {CLOSE} --filter 'fd == 999' {others} -e {CLOSE} --filter 'fd > 998' -e {OPEN} --filter 'dfd == -100'"
    );
    let trace = Trace::start(&format!("--cgroup {top} {options} -I 3ms"));
    Workload::step_together(&mut workloads);
    let report = Report::parse(trace.interrupt().0.lines().last().unwrap());
    assert_eq!(counts(&report, &first.path), [20_000, 50, 50, 50, 50, 50, 50, 50, 20_000, 30]);
    assert_eq!(report.own(&second.path, &format!("{CLOSE}[fd > 998]")), 60_000);
    assert_eq!(report.total(&top.path, CLOSE), 80_000);
}

fn strings_of_each_kind_are_matched() {
    let long = format!("/{}/needle", "d/".repeat(1500));
    let filters = [
        (OPEN, r#"filename == "/absent""#, 3),
        (OPEN, r#"filename.ustring ~ "/d/*/n[a-f]?dle""#, 5),
        (OPEN, r#"comm ~ "7*up" && filename ~ "!/proc/*" && cpu == 0"#, 5),
        ("task:task_rename", r#"newcomm ~ "*up" && newcomm != "7""#, 1),
        ("sched:sched_process_exec", r#"filename ~ "*/workload""#, 2),
    ];
    let options: String = filters
        .iter()
        .map(|(event, filter, _)| format!("-e {event} --filter '{filter}' "))
        .collect();
    let steps = format!("pin=0 open=3:/absent name=7-up open=5:{long} name=other run=2");
    let (report, path) = trace(&format!("{options} -e {OPEN} --by filename"), &steps);
    assert_eq!(counts(&report, &path)[..5], filters.map(|(_, _, count)| count));
    assert_eq!(breakdown(&report, json!({ "filename": format!("{}…", &long[..223]) }))["count"], 5);
}

fn the_largest_filter_and_key_pass_the_verifier() {
    let group =
        |index| format!(r#"filename ~ "*/no?{index}*" || !(comm != "{index}" || flags & {index})"#);
    let filter = (0..10).map(group).collect::<Vec<_>>().join(" || ");
    let by = "--by filename,filename,comm,pid --hist dfd";
    let options =
        format!(r#"-e {OPEN} --filter '({filter}) || pid > 0 && filename == "/absent"' {by}"#);
    let (report, path) = trace(&options, "open=9:/absent open=2:/other");
    assert_eq!(report.own(&path, OPEN), 9);
    assert_eq!(
        report.list("histograms")[0]["buckets"],
        json!([{ "min": i64::MIN, "max": -1, "count": 9 }])
    );
}

fn a_glob_over_system_calls_counts_as_each_would() {
    let options = format!(
        "-e syscalls:sys_enter_* -e syscalls:sys_exit_* --filter 'ret == -9' \
         -e syscalls:sys_enter_*read*,{CLOSE} --filter 'comm != \"x\"' \
         -e syscalls:sys_enter_fch[md][oi][dr],syscalls:sys_enter_f[sl][yo][nc][ck],{CLOSE} --filter 'fd > 997' --by fd -e raw_syscalls:sys_enter"
    );
    let (report, path) = trace(&options, "close=300:999 close=20:998 close=5:997 open=30:/absent");
    let all = report.cgroup(&path)["counts"].as_object().unwrap();
    let is_plain =
        |name: &str| name.starts_with("syscalls:sys_enter_") && !name.contains(['[', '#']);
    let entered: u64 = all
        .iter()
        .filter(|(name, _)| is_plain(name))
        .map(|(_, count)| number(&count["self"]))
        .sum();
    assert!(all.len() > 500);
    assert_eq!(entered, report.own(&path, "raw_syscalls:sys_enter"));
    let expected = [
        (CLOSE, 325),
        (OPEN, 30),
        ("syscalls:sys_exit_close", 325),
        ("syscalls:sys_exit_openat", 0),
    ];
    assert_eq!(expected.map(|(event, _)| (event, report.own(&path, event))), expected);
    assert_eq!(report.own(&path, &format!("{CLOSE}[fd > 997]")), 320);
    assert_eq!(breakdown(&report, json!({ "fd": 998 }))["count"], 20);
}

fn a_switch_belongs_to_the_task_that_leaves() {
    let (report, path) = trace("-e sched:sched_switch --by prev_comm -e cs", "sleep=200");
    assert!(report.own(&path, "cs") >= 200 && report.list("breakdowns").len() == 1, "{}", report.0);
    crate::assert_near(
        "switches",
        number(&breakdown(&report, json!({ "prev_comm": "workload" }))["count"]),
        report.own(&path, "cs"),
        1.0,
    );
}

fn a_tracepoint_can_be_sampled() {
    let report = agent::json(&format!(
        "trace --sample {CLOSE} -c 10 -- {} pin=0 close=5000:999",
        workload::path()
    ));
    assert!((499..=501).contains(&report.hits_in("syscall")), "{}", report.0["functions"]);
    assert_eq!(number(&report.list("functions")[0]["period"]), 10 * report.hits_in("syscall"));
}

fn another_perf_user_still_sees_every_event() {
    let (selected, outside) = (Cgroup::default(), Cgroup::default());
    let _trace = Trace::start(&format!(
        "--cgroup {selected} -e {CLOSE} --filter 'fd == 1' -e {CLOSE} --by fd"
    ));
    for cgroup in [&selected, &outside] {
        assert_eq!(
            Workload::start(
                cgroup,
                "mount=tracefs::/sys/kernel/tracing wait count-closes=1000 wait"
            )
            .step(),
            "1000"
        );
    }
}

fn the_agent_does_not_feed_its_own_tracepoints() {
    let cgroup = Cgroup::default();
    let mut writer = Workload::start(&cgroup, "wait say=1 say=2 wait");
    let trace = Trace::start("--sample none -e syscalls:sys_enter_write --by pid -e cs -I 5ms");
    writer.step();
    crate::pause(200);
    let own = trace.process.0.id();
    let report = Report::parse(trace.interrupt().0.lines().last().unwrap());
    assert_eq!(breakdown(&report, json!({ "pid": writer.pid() }))["count"], 3);
    assert!(report.list("breakdowns").iter().all(|row| row["key"]["pid"] != own));
}

fn a_full_breakdown_leaves_the_total_exact() {
    let (cgroup, steps) =
        (Cgroup::default(), (900..1000).map(|fd| format!("close=10:{fd} ")).collect::<String>());
    let mut workload = Workload::start(&cgroup, &format!("wait {steps} wait"));
    let trace = Trace::start(&format!(
        "--cgroup {cgroup} --sample none --map-entries 8 -e {CLOSE} --by fd"
    ));
    trace.process.signal(rustix::process::Signal::STOP);
    crate::pause(50);
    workload.step();
    trace.process.signal(rustix::process::Signal::CONT);
    let report = trace.stop();
    let kept: u64 = report.list("breakdowns").iter().map(|row| number(&row["count"])).sum();
    assert_eq!(
        (report.own(&cgroup.path, CLOSE), kept, number(&report.0["lost"]["breakdowns_map"])),
        (1000, 80, 920)
    );
}

fn a_broad_sample_of_tracepoints_attaches() {
    let (cgroup, listed) = (Cgroup::default(), agent::json("list -v tracepoint"));
    let systems = listed.list("events").chunk_by(|a, b| {
        a["name"].as_str().unwrap().split(':').next()
            == b["name"].as_str().unwrap().split(':').next()
    });
    let every = if agent_tests::rig::Feature::Native.is_present() { 1 } else { 3 };
    let mut options = Vec::new();
    for event in systems
        .map(|events| &events[events.len() / 2])
        .filter(|event| event["name"] != "ftrace:print")
        .step_by(every)
    {
        let comparisons = event["fields"].as_array().unwrap().iter().filter_map(|field| {
            let name = field["name"].as_str().unwrap();
            match field["kind"].as_str().unwrap() {
                "text" => Some(format!(r#"{name} ~ "a*""#)),
                "number" => Some(format!("{name} == 1")),
                "array" => Some(format!("{name}[0] == 1")),
                _ => None,
            }
        });
        let filter: Vec<_> = comparisons.take(31).chain(["cpu >= 0".into()]).collect();
        options.push(format!(
            "-e {} --filter '{}' --by comm",
            event["name"].as_str().unwrap(),
            filter.join(" || ")
        ));
    }
    let report =
        agent::json(&format!("trace --cgroup {cgroup} -d 1ms --sample none {}", options.join(" ")));
    assert!(options.len() > 15 && counts(&report, &cgroup.path).len() == options.len());
}

fn the_documented_recipes_work() {
    let page = include_str!("../../../docs/events.md");
    let recipes: Vec<_> = page
        .split_once("## Recipes")
        .unwrap()
        .1
        .lines()
        .filter_map(|line| line.strip_prefix("sudo agent trace --cgroup foo "))
        .collect();
    let (cgroup, scratch, program) = (Cgroup::default(), Scratch::default(), workload::path());
    let expected: [&[&str]; 4] = [
        &["7", "openat", "ENOENT"],
        &["3", &program],
        &["2,048", "to", "4,095", "11"],
        &["5", "workload", "28", "workload"],
    ];
    assert_eq!(recipes.len(), expected.len());
    for (recipe, expected) in recipes.into_iter().zip(expected) {
        let mut workload =
            Workload::start(&cgroup, "wait open=7:/absent read=11:3000 raise=5:28 wait run=3");
        let trace = Trace::spawn(&mut agent::agent(&format!(
            "trace --cgroup {cgroup} {recipe} -o {scratch}/s"
        )));
        workload.step();
        if recipe.contains("exec") {
            workload.finish();
        }
        let (text, _) = trace.interrupt();
        let is_it = |line: &str| {
            words(line)
                .into_iter()
                .filter(|word| *word != cgroup.path && !word.starts_with('#'))
                .eq(expected.iter().copied())
        };
        assert!(text.lines().any(is_it), "{recipe}: {text}");
        assert_eq!(agent::text(&format!("report {scratch}/s")), text);
    }
}

fn mistakes_fail_before_anything_is_attached() {
    for (options, phrases) in [
        (
            format!("-e {CLOSE} --filter 'fd == 1 && df == 2'"),
            &["\n  fd == 1 && df == 2\n             ^^\n", "__syscall_nr, fd, comm"][..],
        ),
        (format!("-e {CLOSE} --by name"), &["bad --by", "no field 'name'", "__syscall_nr, fd"]),
        (format!("-e {CLOSE} --hist comm"), &["is text"]),
        ("-e syscalls:sys_enter_* --filter 'fd == 1'".into(), &["has no field 'fd'"]),
        (format!("--filter 'fd == 1' -e {CLOSE}"), &["must follow"]),
        ("-e faults --by comm".into(), &["for tracepoints"]),
        ("-e sched:sched_swich".into(), &["did you mean sched:sched_switch"]),
        ("-e sched_switch".into(), &["did you mean sched:sched_switch"]),
        ("-e sched:sched_switch:u".into(), &["no modifiers"]),
        ("-e ftrace:print".into(), &["BPF programs cannot see"]),
    ] {
        assert_fails(&mut agent::agent(&format!("trace -d 1 {options}")), 2, phrases);
    }
    assert_fails(&mut agent::agent("trace -d 1 -e *:*"), 1, &["limit of 256"]);
}
