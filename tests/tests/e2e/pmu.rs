//! Hardware counters, on a PMU that counts exactly.

use agent_tests::Scratch;
use agent_tests::agent::{self, Report, Trace};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Workload};

use crate::assert_near;
use crate::counters::SCOPES;

crate::tests! {
    a_known_loop_is_counted_in_both_scopes: [Root, ExactPmu],
    twelve_events_on_seven_counters_are_scaled: [Root, ExactPmu],
    the_halves_of_a_ratio_run_together_or_not_at_all: [Root, ExactPmu],
    a_group_that_never_runs_is_not_counted: [Root, ExactPmu],
    sampled_cycles_annotate_the_loop: [Root, Pmu],
    the_defaults_use_the_pmu: [Root, Pmu],
}

/// Traces cgroups `once`, `thrice` and `never`, which run that many loops at the same time.
fn run_loops(turns: u64, options: &str) -> (Report, [String; 3]) {
    let top = Cgroup::default();
    let cgroups = ["once", "thrice", "never"].map(|name| top.child(name));
    let mut workloads = [(0, 1), (1, 3)].map(|(index, loops)| {
        Workload::start(&cgroups[index], &format!("wait loop={} wait", loops * turns))
    });
    let trace = Trace::start(&format!("--cgroup {top} --sample none {options}"));
    Workload::step_together(&mut workloads);
    (trace.stop(), cgroups.each_ref().map(|cgroup| cgroup.path.clone()))
}

fn a_known_loop_is_counted_in_both_scopes() {
    for scope in SCOPES {
        let (report, [once, thrice, never]) =
            run_loops(20_000_000, &format!("-e instructions:u,cycles:u --scope {scope}"));
        for (path, truth) in [(&once, 40_000_000), (&thrice, 120_000_000)] {
            assert_near("instructions:u", report.own(path, "instructions:u"), truth, 0.1);
            let cgroup = report.cgroup(path);
            assert!(
                (cgroup["ratios"]["ipc:u"]["self"].as_f64().unwrap() - 0.25).abs() < 0.001,
                "{cgroup}"
            );
            assert_eq!(cgroup["counts"]["cycles:u"]["running"], 1.0);
        }
        assert_eq!(report.own(&never, "instructions:u"), 0);
        assert!(report.cgroup(&never)["ratios"]["ipc:u"]["self"].is_null());
    }
}

fn twelve_events_on_seven_counters_are_scaled() {
    for scope in SCOPES {
        let events = "instructions:u,cycles:u,".repeat(6);
        let (report, [once, thrice, never]) =
            run_loops(50_000_000, &format!("-e {events} --scope {scope}"));
        for (path, instructions) in [(&once, 100_000_000), (&thrice, 300_000_000)] {
            for copy in ["", "#2", "#3", "#4", "#5", "#6"] {
                let [first, second] =
                    [("instructions:u", instructions), ("cycles:u", 4 * instructions)].map(
                        |(event, truth)| {
                            let name = format!("{event}{copy}");
                            assert_near(
                                &format!("{name} in {scope} scope"),
                                report.own(path, &name),
                                truth,
                                2.0,
                            );
                            assert_eq!(report.own(&never, &name), 0);
                            report.cgroup(path)["counts"][name]["running"].as_f64().unwrap()
                        },
                    );
                assert!(
                    first == second && (0.2..0.8).contains(&first),
                    "running {first} and {second}"
                );
            }
        }
    }
}

fn assert_not_counted(report: &Report, path: &str, event: &str) {
    let count = &report.cgroup(path)["counts"][event];
    assert!(
        count["self"].is_null() && count["total"].is_null() && count["running"] == 0.0,
        "{event}: {count}"
    );
    let missing = report.list("not_measured").iter().find(|missing| missing["event"] == event);
    assert!(missing.unwrap()["reason"].as_str().unwrap().contains("never got a counter"));
}

fn the_halves_of_a_ratio_run_together_or_not_at_all() {
    let _other_user = [(); 6].map(|()| agent_tests::perf_event::pinned_cycles());
    for scope in SCOPES {
        let (report, [once, ..]) =
            run_loops(5_000_000, &format!("-e cycles,faults,instructions --scope {scope}"));
        assert_not_counted(&report, &once, "cycles");
        assert_not_counted(&report, &once, "instructions");
        assert!(report.cgroup(&once)["ratios"]["ipc"]["self"].is_null());
        let (report, [once, ..]) =
            run_loops(5_000_000, &format!("-e instructions:u --scope {scope}"));
        assert_near("the one free counter", report.own(&once, "instructions:u"), 10_000_000, 0.1);
    }
}

fn a_group_that_never_runs_is_not_counted() {
    // The kernel accepts a disabled leader without asking whether it fits too.
    let events = format!("-e {{{}}}", "cycles,".repeat(8));
    let (report, [once, _, never]) = run_loops(5_000_000, &events);
    assert_not_counted(&report, &once, "cycles#8");
    assert_eq!(report.own(&never, "cycles"), 0);
    assert!(
        agent::text(&format!("trace {events} -- {} spin=20", workload::path()))
            .contains("not counted")
    );
    agent::assert_fails(
        &mut agent::agent(&format!("trace -e {{{}}}", "cycles,".repeat(12))),
        1,
        &["as one group"],
    );
}

fn sampled_cycles_annotate_the_loop() {
    let scratch = Scratch::default();
    let options = format!("--scope cgroup --sample cycles -c 1000000 -e cycles -o {scratch}/s");
    let report = agent::json(&format!("trace {options} -- {} loop=100000000", workload::path()));
    let cycles = report.own(report.paths()[0], "cycles");
    assert_near("a sample in each million cycles", report.hits(|_| true) * 1_000_000, cycles, 2.0);
    crate::annotate::assert_spin_is_annotated(&format!("{scratch}/s"));
}

fn the_defaults_use_the_pmu() {
    let report = agent::json(&format!("trace -- {} spin=200", workload::path()));
    assert_eq!(report.list("functions")[0]["event"], "cycles");
    assert!(report.list("cgroups")[0]["ratios"]["ipc"]["total"].as_f64().unwrap() > 0.0);
    assert_eq!(report.list("notes"), [""; 0], "cgroup scope was refused");
}
