//! Where samples fall, and what they weigh.

use agent_tests::Scratch;
use agent_tests::agent::{self, Trace, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Workload};

use crate::assert_near;
use crate::counters::SCOPES;

crate::tests! {
    a_known_split_reads_70_to_30: [Root],
    samples_go_to_their_own_cgroup_in_both_scopes: [Root],
    several_events_are_sampled_at_once: [Root],
    hits_and_period_differ_when_periods_vary: [Root, Native],
    no_sample_is_lost_between_drains: [Root],
    kernel_code_is_named: [Root],
    bpf_logs_appear_only_when_asked_for: [Root],
}

fn a_known_split_reads_70_to_30() {
    let report = agent::json(&format!("trace -F 2999 -- {} split=1500", workload::path()));
    let (seventy, thirty) = (report.hits_in("hot_seventy"), report.hits_in("hot_thirty"));
    assert!(seventy > 1000, "{}", report.0);
    assert_near("70% of the samples", seventy, (seventy + thirty) * 7 / 10, 5.0);
    assert_eq!(report.list("functions")[0]["object"], workload::path());
}

fn samples_go_to_their_own_cgroup_in_both_scopes() {
    let (top, outside) = (Cgroup::default(), Cgroup::default());
    let (first, second) = (top.child("first"), top.child("second"));
    for scope in SCOPES {
        let mut workloads = [(&first, "spin"), (&second, "libc"), (&outside, "split")]
            .map(|(cgroup, step)| Workload::start(cgroup, &format!("pin=0 wait {step}=200 wait")));
        let trace = Trace::start(&format!("--cgroup {top} --scope {scope}"));
        Workload::step_together(&mut workloads);
        let report = trace.stop();
        for (cgroup, symbol) in [(&first, "spin"), (&second, "rand_r")] {
            let hits = report.hits(|row| row["symbol"] == symbol && row["cgroup"] == cgroup.path);
            assert!(hits > 5 && hits == report.hits_in(symbol), "{}", report.0);
        }
        assert_eq!(report.hits_in("hot_seventy"), 0);
    }
}

fn several_events_are_sampled_at_once() {
    let report = agent::json(&format!(
        "trace --sample cpu-clock,faults/period=10/ -- {} spin=200 touch=5000",
        workload::path()
    ));
    let row = |event: &str| {
        report
            .list("functions")
            .iter()
            .find(|row| row["event"] == event && row["object"] != "[kernel]")
    };
    let (clock, faults) = (row("cpu-clock").unwrap(), row("faults/period=10/").unwrap());
    assert_eq!((&clock["symbol"], &faults["symbol"]), (&"spin".into(), &"touch_quickly".into()));
    assert_eq!(number(&clock["period"]), number(&clock["hits"]) * (1_000_000_000 / 997));
    assert_eq!(number(&faults["period"]), number(&faults["hits"]) * 10);
    assert_near("sampled faults", number(&faults["period"]), 5000, 1.0);
}

fn hits_and_period_differ_when_periods_vary() {
    let scratch = Scratch::default();
    agent::text(&format!(
        "trace --sample page-faults -F 1000 -o {scratch}/s -- {} uneven=1500",
        workload::path()
    ));
    let report = agent::json(&format!("report {scratch}/s"));
    let all = ["hits", "period"]
        .map(|key| report.list("functions").iter().map(|row| number(&row[key])).sum::<u64>());
    let annotated = agent::json(&format!("annotate {scratch}/s touch_slowly"));
    let rows = annotated.list("symbols")[0]["instructions"].as_array().unwrap();
    let store = rows.iter().max_by_key(|row| number(&row["hits"])).unwrap();
    let percent = |kind: &str| store["percent"][kind].as_f64().unwrap();
    assert_eq!(percent("global_hits"), 100.0 * number(&store["hits"]) as f64 / all[0] as f64);
    assert_eq!(percent("global_period"), 100.0 * number(&store["period"]) as f64 / all[1] as f64);
    assert_eq!((percent("local_hits"), percent("local_period")), (100.0, 100.0));
    // It makes 1% of the faults, over most of the time.
    assert!(percent("global_period") < 3.0 && percent("global_hits") > 15.0, "{store}");
    assert_near("the summed periods", all[1], 151_500, 15.0);
}

fn no_sample_is_lost_between_drains() {
    let cgroup = Cgroup::default();
    let mut workload = Workload::start(&cgroup, "wait touch=30000 wait");
    let trace = Trace::start(&format!("--cgroup {cgroup} --sample faults -c 1 -I 2ms"));
    workload.step();
    let report = agent::Report::parse(trace.interrupt().0.lines().last().unwrap());
    assert_eq!(report.hits_in("touch_quickly"), 30_000);
    assert_eq!(report.hits(|_| true), report.own(&cgroup.path, "page-faults"));
}

fn kernel_code_is_named() {
    let report = agent::json(&format!("trace -- {} kernel=300", workload::path()));
    let about_randomness =
        |name: &str| ["chacha", "crng", "random"].iter().any(|part| name.contains(part));
    let hits = report.hits(|row| {
        row["object"] == "[kernel]" && row["symbol"].as_str().is_some_and(about_randomness)
    });
    assert!(hits * 4 > report.hits(|_| true) && hits > 30, "{}", report.0["functions"]);
}

fn bpf_logs_appear_only_when_asked_for() {
    let (from, to) = (Cgroup::default(), Cgroup::default());
    let workload = Workload::start(&from, "thread wait");
    for (filter, expected) in [("agent_ebpf=debug", true), ("warn", false)] {
        let trace =
            Trace::spawn(agent::agent(&format!("trace --cgroup {to}")).env("RUST_LOG", filter));
        to.add(workload.pid());
        let (_, logs) = trace.interrupt();
        assert_eq!(
            logs.contains(&format!("process {} may have changed cgroup", workload.pid())),
            expected,
            "{logs}"
        );
        from.add(workload.pid());
    }
}
