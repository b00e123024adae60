//! `diff` and `merge`.

use std::fs;

use agent_tests::agent::{self, Report, Trace, assert_fails, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::crafted::{self, Crafted, SECOND};
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, command, output};
use serde_json::{Value, json};

use crate::exports::{boxes, shop};

crate::tests! {
    a_diff_compares_rates: [],
    a_diff_matches_two_builds_of_a_traced_command: [Root, Native, Tools],
    a_differential_flame_graph_colours_what_changed: [],
    what_cannot_be_compared_is_refused: [],
    merged_traces_add_up_in_any_order: [Root, Native],
    a_merge_lasts_as_long_as_the_time_that_it_covers: [],
    a_counter_that_one_snapshot_lacks_is_not_zero: [],
    a_merged_part_has_nothing_of_other_tenants: [Root, Native],
    what_cannot_be_merged_is_refused: [],
}

/// Twice as long after, when `parse` costs three times as much and `send` the same.
fn before_and_after(scratch: &Scratch) -> String {
    let mut before = Crafted::new("node", 0..10, &["page-faults", "cycles"]);
    before.cgroup("/web", &[1000, 5]).stack(&["main", "parse.isra.0"], 1000);
    before.stack(&["main", "send"], 2000).stack(&["main", "log"], 900);
    before.stack(&["main", "gone"], 500).cgroup("/old", &[10, 5]);
    before.save(&format!("{scratch}/before"));
    let mut after = Crafted::new("node", 50..70, &["page-faults"]);
    after.snapshot.objects[0].path = "/opt/app-v2".into();
    after.cgroup("/web", &[8000]).stack(&["main", "send"], 4000).stack(&["main", "parse"], 6000);
    after.stack(&["main", "log"], 200).cgroup("/new", &[40]);
    after.save(&format!("{scratch}/after"));
    format!("{scratch}/before {scratch}/after")
}

fn a_diff_compares_rates() {
    let scratch = Scratch::default();
    let files = before_and_after(&scratch);
    let diff = agent::json(&format!("diff {files}"));
    assert_eq!(diff.paths(), ["/web", "/new", "/old"]);
    let faults = json!({ "page-faults": { "before": 100.0, "after": 400.0, "change": 300.0 } });
    assert_eq!(diff.cgroup("/web")["counts"], faults);
    let faults = json!({ "page-faults": { "before": null, "after": 2.0, "change": null } });
    assert_eq!(diff.cgroup("/new")["counts"], faults);
    assert_eq!(diff.cgroup("/web")["samples"]["cpu-clock"]["change"], 0.07e9);
    let row = |it: &Value| json!([it["symbol"], it["before"], it["after"], it["noise"]]);
    assert_eq!(
        Value::from_iter(diff.list("functions").iter().map(row)),
        json!([
            ["parse", 0.1e9, 0.3e9, false],
            ["log", 0.09e9, 0.01e9, false],
            ["gone", 0.05e9, 0.0, false],
            ["send", 0.2e9, 0.2e9, true]
        ])
    );
    assert_eq!(diff.list("notes"), ["counted only before: cycles"]);

    agent::text(&format!("diff {files} -o {scratch}/text"));
    let text = fs::read_to_string(format!("{scratch}/text")).unwrap();
    assert_eq!(text, agent::text(&format!("diff {files}")));
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(words.contains("/web page-faults 100 400 +300 +300.0% per second"), "{text}");
    assert!(words.contains("0.100 0.300 +0.200 +200.0% app-v2 parse"), "{text}");
}

fn a_diff_matches_two_builds_of_a_traced_command() {
    let scratch = Scratch::default();
    let source = "volatile long sink;
        void steady(long n) { while (n--) sink += n; }
        void grown(long n) { while (n--) sink += n; }
        int main(void) { for (int i = 0; i < 200; i++) { steady(400000); grown(TURNS); } }";
    fs::write(format!("{scratch}/app.c"), source).unwrap();
    for (name, flags) in [("v1", "-DTURNS=40000"), ("v2", "-DTURNS=1200000 -no-pie")] {
        output(&mut command(&format!("gcc {flags} -o {scratch}/app-{name} {scratch}/app.c")));
        agent::text(&format!("trace -o {scratch}/{name} -- {scratch}/app-{name}"));
    }
    let diff = agent::json(&format!("diff {scratch}/v1 {scratch}/v2"));
    let [cgroup] = diff.list("cgroups") else { panic!("{:?}", diff.paths()) };
    assert!(cgroup["paths"]["before"] != cgroup["paths"]["after"]);
    assert!(cgroup["counts"]["cpu-clock"]["change"].is_f64());
    let rates = |symbol: &str| {
        let row = diff.list("functions").iter().find(|row| row["symbol"] == symbol).unwrap();
        ["before", "after"].map(|side| row[side].as_f64().unwrap())
    };
    let (steady, grown) = (rates("steady"), rates("grown"));
    assert!(grown[0] < 0.4 * steady[0] && grown[1] > 1.5 * steady[1], "{steady:?} {grown:?}");
}

fn a_differential_flame_graph_colours_what_changed() {
    let scratch = Scratch::default();
    let files = before_and_after(&scratch);
    let svg = agent::text(&format!("diff {files} --format flamegraph --weight hits"));
    let boxes = boxes(&svg);
    for expected in [
        ("parse (6,000 samples, 58.82%; +39.22%)", "rgb(255,100,100)"),
        ("send (4,000 samples, 39.22%; 0.00%)", "rgb(250,250,250)"),
        ("log (200 samples, 1.96%; -15.69%)", "rgb(190,190,255)"),
        // What has gone has no width, so its caller shows it.
        ("main (10,200 samples, 100.00%; -9.80%)", "rgb(212,212,255)"),
    ] {
        assert!(boxes.contains(&expected), "{boxes:?}");
    }
}

fn what_cannot_be_compared_is_refused() {
    let scratch = Scratch::default();
    let files = before_and_after(&scratch);
    let fails = |line: String, status, phrases: &[&str]| {
        assert_fails(&mut agent::agent(&format!("diff {line}")), status, phrases)
    };
    fails(format!("{files} --cgroup /old"), 1, &["/after", "no cgroup /old"]);
    fails(format!("{files} -o {scratch}/after"), 1, &["is the input"]);
    fails("- -".into(), 2, &["only one"]);
    let mut other = Crafted::new("node", 0..1, &["instructions"]);
    other.snapshot.events.clear();
    other.save(&format!("{scratch}/before"));
    fails(files.clone(), 1, &["no event in common"]);
    fails(format!("{files} --format flamegraph"), 1, &["/before", "agent trace -g"]);
    Crafted::new("node", 0..0, &["page-faults"]).save(&format!("{scratch}/before"));
    fails(files, 1, &["/before", "no duration"]);
}

/// Merges files of `scratch`, and returns the report of the result.
#[track_caller]
fn merge(scratch: &Scratch, files: &str, into: &str) -> Report {
    output(agent::agent(&format!("merge {files} -o {into}")).current_dir(scratch.to_string()));
    agent::json(&format!("report {scratch}/{into}"))
}

fn merged_traces_add_up_in_any_order() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let parts = ["spin=150 touch=1000", "split=150", "spin=100 kernel=50"].into_iter().zip(1..);
    let parts = Vec::from_iter(parts.map(|(steps, name)| {
        let trace = Trace::start(&format!("--cgroup {cgroup} -o {scratch}/{name}"));
        Workload::run(&cgroup, steps);
        trace.stop()
    }));
    merge(&scratch, "3 1", "pair");
    for files in ["1 2 3", "3 2 1", "2 pair"] {
        let all = merge(&scratch, files, "all");
        let check =
            |of: &dyn Fn(&Report) -> u64| assert_eq!(of(&all), parts.iter().map(of).sum::<u64>());
        check(&|report| number(&report.0["duration_ns"]));
        check(&|report| report.own(&cgroup.path, "page-faults"));
        check(&|report| report.own(&cgroup.path, "cpu-clock"));
        check(&|report| report.hits(|_| true));
        check(&|report| report.hits_in("spin"));
        assert_eq!(all.list("functions").iter().filter(|row| row["symbol"] == "spin").count(), 1);
        assert_eq!(all.0["start_unix_ns"], parts[0].0["start_unix_ns"]);
    }
    crate::annotate::assert_spin_is_annotated(&format!("{scratch}/all"));
    merge(&scratch, "2", "alone");
    let annotated = |file| agent::json(&format!("annotate {scratch}/{file} hot_seventy"));
    assert_eq!(annotated("alone"), annotated("2"));
}

fn a_merge_lasts_as_long_as_the_time_that_it_covers() {
    let scratch = Scratch::default();
    for (file, seconds) in
        [("a1", 0..10), ("a2", 30..40), ("b1", 5..15), ("b2", 30..40), ("p", 0..7)]
    {
        let mut crafted = Crafted::new(&file[..1], seconds, &["page-faults"]);
        // As in an imported perf.data.
        crafted.snapshot.start_unix_ns *= i64::from(file != "p");
        crafted.cgroup("/", &[1]).save(&format!("{scratch}/{file}"));
    }
    let seconds = |files, into| number(&merge(&scratch, files, into).0["duration_ns"]) / SECOND;
    assert_eq!([seconds("a1 a2", "a"), seconds("b1 b2", "b"), seconds("a2 b2", "x")], [20, 20, 10]);
    assert_eq!([seconds("a b", "x"), seconds("a p", "ap"), seconds("b ap p", "x")], [25, 27, 39]);
    assert_eq!(merge(&scratch, "b ap", "x").0["host"], "a, b, p");

    let warning = |files| {
        let mut merge = agent::agent(&format!("merge {files} -o x"));
        String::from_utf8(merge.current_dir(scratch.to_string()).output().unwrap().stderr).unwrap()
    };
    assert_eq!(warning("a1 a2 b1 b2"), "");
    assert!(warning("a b a2").contains("a and a2 are of the same host and time"));
}

fn a_counter_that_one_snapshot_lacks_is_not_zero() {
    let scratch = Scratch::default();
    let mut first = Crafted::new("node", 0..10, &["cycles", "page-faults"]);
    first.cgroup("/both", &[500, 1]).cgroup("/first", &[70, 2]).save(&format!("{scratch}/1"));
    let mut second = Crafted::new("node", 10..20, &["page-faults"]);
    second.cgroup("/second", &[30]).cgroup("/both", &[10]).save(&format!("{scratch}/2"));
    for files in ["1 2", "2 1"] {
        let all = merge(&scratch, files, "all");
        let cycles = |path| &all.cgroup(path)["counts"]["cycles"];
        assert_eq!(*cycles("/first"), json!({ "self": 70, "total": 70, "running": 1.0 }));
        assert_eq!(*cycles("/second"), json!({ "self": null, "total": null, "running": 0.0 }));
        assert_eq!(*cycles("/both"), json!({ "self": 1000, "total": 1000, "running": 0.5 }));
        assert_eq!(all.own("/both", "page-faults"), 11);
        assert!(all.list("notes")[0].as_str().unwrap().contains("only some"));
    }
}

fn a_merged_part_has_nothing_of_other_tenants() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let (mine, theirs) = (cgroup.child("mine"), cgroup.child("theirs"));
    fs::copy(workload::path(), format!("{scratch}/their-app")).unwrap();
    let trace = Trace::start(&format!("--cgroup {cgroup} -o {scratch}/whole"));
    Workload::run(&mine, "spin=150");
    Workload::start_program(&theirs, &format!("{scratch}/their-app split=150 wait")).finish();
    let whole = trace.stop();
    let part = merge(&scratch, &format!("whole --cgroup {mine}"), "part");
    assert_eq!(part.hits(|_| true), whole.hits(|row| row["cgroup"] == mine.path));
    let has = |file: &str, text: &str| {
        String::from_utf8_lossy(&crafted::unpack(&format!("{scratch}/{file}"))).contains(text)
    };
    for secret in ["theirs", "their-app", "hot_seventy"] {
        assert!(has("whole", secret) && !has("part", secret), "{secret}");
    }

    shop().save(&format!("{scratch}/shop"));
    assert_eq!(merge(&scratch, "whole shop --pod shop/web", "pod").paths(), ["/pods/web"]);
    assert!(has("pod", "peek") && !has("pod", "vault") && !has("pod", "bank"));
}

fn what_cannot_be_merged_is_refused() {
    let scratch = Scratch::default();
    for host in ["a", "b"] {
        let mut crafted = Crafted::new(host, 0..1, &["cycles"]);
        crafted.cgroup("/", &[1 << 63]).save(&format!("{scratch}/{host}"));
    }
    fs::write(format!("{scratch}/out"), "precious").unwrap();
    let fails = |line: &str, phrases: &[&str]| {
        let mut merge = agent::agent(&format!("merge {line}"));
        assert_fails(merge.current_dir(scratch.to_string()), 1, phrases)
    };
    fails("a b -o out", &["cannot merge b", "cycles", "64 bits"]);
    fails("a absent -o out", &["absent", "No such file"]);
    fails("a out -o ./out", &["is the input"]);
    assert_eq!(fs::read_to_string(format!("{scratch}/out")).unwrap(), "precious");
}
