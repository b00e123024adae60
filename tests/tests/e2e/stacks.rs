//! Call stacks: a known tree, and programs that were not written for this project.

use std::collections::BTreeMap;

use agent_tests::agent::{self, Report, Trace, assert_fails, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::real::{self, Redis};
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, command, output};

crate::tests! {
    a_known_tree_comes_out_exactly: [Root],
    the_tree_is_the_same_however_it_was_built: [Root, Tools],
    a_report_has_inclusive_costs_and_callers: [Root],
    kernel_frames_follow_the_users: [Root],
    a_bpf_program_that_is_loaded_later_has_its_name: [Root, Native],
    a_tracepoint_carries_stacks: [Root],
    stacks_of_redis_reach_their_root: [Root, Tools],
    stacks_of_python_reach_their_root: [Root, Tools],
    stacks_of_stripped_go_reach_their_root: [Root, Tools],
    stacks_of_rustc_reach_their_root: [Root, Tools],
    stacks_of_short_programs_reach_their_root: [Root, Native],
}

const FAULTS: &str = "--sample page-faults -c 1 --map-entries 8192";

/// Saves a trace of `line` as the file `s`.
fn record(options: &str, line: &str) -> (Scratch, Report) {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let trace = Trace::start(&format!("--cgroup {cgroup} -g {options} -o {scratch}/s"));
    output(cgroup.adopt(&mut command(line)));
    (scratch, trace.stop())
}

/// Each stack, outermost frame first, with its weight.
fn folded(scratch: &Scratch) -> Vec<(Vec<String>, u64)> {
    let text = agent::text(&format!("export {scratch}/s --format folded"));
    let lines = text.lines().map(|line| line.rsplit_once(' ').unwrap());
    let frames = |stack: &str| stack.split(';').map(String::from).collect();
    lines.map(|(stack, weight)| (frames(stack), weight.parse().unwrap())).collect()
}

/// `outermost` is a function that calls the tree's root, if it is known.
#[track_caller]
fn assert_tree(line: &str, outermost: &str) {
    let mut found = BTreeMap::new();
    for (frames, faults) in folded(&record(FAULTS, line).0) {
        let names = frames.iter().map(|frame| frame.rsplit("::").next().unwrap());
        let own: Vec<_> = names.filter_map(|name| name.strip_prefix("tree_")).collect();
        // The others are the faults of a growing stack, and of the first touch of code.
        if own.last() == Some(&"leaf") && faults >= 10 {
            let is_cut = frames.iter().any(|frame| frame == "[truncated]");
            assert!(is_cut || frames.iter().any(|frame| frame == outermost), "{line}: {frames:?}");
            let runs = own.chunk_by(|a, b| a == b).map(|run| match run.len() {
                // How much of a cut stack is left depends on the compiler.
                length if length == 1 || is_cut => run[0].into(),
                length => format!("{}*{length}", run[0]),
            });
            let path = is_cut.then(|| "cut".into()).into_iter().chain(runs).collect::<Vec<_>>();
            *found.entry(path.join(" ")).or_insert(0) += faults;
        }
    }
    // Frame pointers can lead on from where the copy ends.
    let deep = ["cut too_deep leaf", "cut root too_deep leaf", "root too_deep*81 leaf"];
    let deep: Vec<_> = deep.into_iter().filter_map(|path| found.remove(path)).collect();
    assert_eq!(deep, [60], "{line}: {found:?}");
    let expected = [
        ("root aligned leaf", 40),
        ("root interrupted handler leaf", 50),
        ("root large leaf", 30),
        ("root leaf", 10),
        ("root recurse*200 inlined leaf", 20),
    ];
    // Only the first call can fault on the function's own code.
    found.entry("root leaf".into()).and_modify(|faults| *faults -= u64::from(*faults == 11));
    assert_eq!(found, expected.map(|(path, faults)| (path.to_string(), faults)).into(), "{line}");
}

fn a_known_tree_comes_out_exactly() {
    assert_tree(&format!("{} tree", workload::path()), "_start");
    assert_tree(&format!("{} thread tree", workload::path()), "workload::run");
}

fn the_tree_is_the_same_however_it_was_built() {
    let (scratch, source) =
        (Scratch::default(), concat!(env!("CARGO_MANIFEST_DIR"), "/src/bin/workload/tree.rs"));
    for (name, options) in [
        ("with", "-O -Cforce-frame-pointers=yes"),
        ("without", "-O -Cforce-frame-pointers=no"),
        ("unoptimised", "-Copt-level=0"),
        ("no-tables", "-O -Cforce-frame-pointers=yes -Cforce-unwind-tables=no -Cpanic=abort"),
        (
            "static",
            "-O -Ctarget-feature=+crt-static -Crelocation-model=static -Clink-arg=-Wl,--no-eh-frame-hdr",
        ),
    ] {
        output(&mut command(&format!(
            "rustc --edition 2024 -g {options} '{source}' -o {scratch}/{name}"
        )));
        assert_tree(&format!("{scratch}/{name}"), "_start");
    }
}

fn a_report_has_inclusive_costs_and_callers() {
    let (scratch, report) = record(FAULTS, &format!("{} tree", workload::path()));
    let cost = |symbol: &str| {
        let row = report.list("inclusive").iter().find(|row| row["symbol"] == symbol).unwrap();
        ["self", "total"].map(|part| number(&row[part]["hits"]))
    };
    // Each sample counts once, however deep the recursion.
    let [own, total] = cost("tree_recurse");
    assert!(own < 5 && (20..=22).contains(&(total - own)), "{own} of {total}");
    assert!(cost("tree_leaf")[1] >= 210 && cost("tree_interrupted")[1] >= 50);
    let quality = &report.list("stacks")[0];
    assert_eq!(number(&quality["hits"]), report.hits(|_| true));
    assert!(quality["named"].as_u64() > Some(0) && quality["complete"].as_u64() > Some(150));

    let callers = agent::json(&format!("report {scratch}/s --callers TREE_LEAF"));
    let direct = |symbol: &str| {
        let mut rows = callers.list("callers").iter();
        number(&rows.find(|row| row["depth"] == 1 && row["symbol"] == symbol).unwrap()["hits"])
    };
    assert_eq!(["tree_large", "tree_aligned", "tree_handler"].map(direct), [30, 40, 50]);
    let text = agent::text(&format!("report {scratch}/s"));
    assert!(text.contains("% of stacks are complete") && text.contains("Callers of "), "{text}");
    let has_start = |text: &str| text.lines().any(|line| line.ends_with("  main"));
    assert!(!has_start(&text) && text.contains("  tree_root\n"), "{text}");
    assert!(has_start(&agent::text(&format!("report {scratch}/s --top all"))));
    let mut missing = agent::agent(&format!("report {scratch}/s --callers tree_leap"));
    assert_fails(&mut missing, 1, &["tree_leap", "did you mean tree_leaf"]);

    agent::text(&format!("trace -o {scratch}/flat -- {} spin=20", workload::path()));
    assert_fails(&mut agent::agent(&format!("report {scratch}/flat --callers spin")), 1, &["-g"]);
    assert_fails(&mut agent::agent("trace -g --sample none"), 2, &["stacks", "--sample none"]);
}

/// The share of the weight whose stack has a frame with each of `parts`, in their order.
fn share_through(scratch: &Scratch, parts: &[&str]) -> f64 {
    let stacks = folded(scratch);
    let through = stacks.iter().filter(|(frames, _)| {
        let mut frames = frames.iter();
        parts.iter().all(|part| frames.any(|frame| frame.contains(part)))
    });
    let sum = |weights: &mut dyn Iterator<Item = u64>| weights.sum::<u64>() as f64;
    sum(&mut through.map(|stack| stack.1)) / sum(&mut stacks.iter().map(|stack| stack.1))
}

fn record_steps(options: &str, steps: &str) -> Scratch {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let mut workload = Workload::start(&cgroup, &format!("wait {steps} wait"));
    let trace = Trace::start(&format!("--cgroup {cgroup} -g {options} -o {scratch}/s"));
    workload.step();
    trace.stop();
    scratch
}

fn kernel_frames_follow_the_users() {
    let share = share_through(
        &record_steps("", "kernel=400"),
        &["_start", "workload::run", "vfs_read", "random"],
    );
    assert!(share > 0.6, "{share}");
}

fn a_bpf_program_that_is_loaded_later_has_its_name() {
    let cgroup = Cgroup::default();
    let trace = Trace::start(&format!("--cgroup {cgroup} -g -F 4001"));
    // Long enough for the kernel's symbols to have been read.
    Workload::run(&cgroup, "kernel=800");
    let options = "--sample none -e syscalls:sys_enter_close --filter 'fd == 999'";
    let later = Trace::start(&format!("--cgroup {cgroup} {options}"));
    Workload::run(&cgroup, "close=2000000:999");
    crate::pause(600);
    let (report, _) = (trace.stop(), later.stop());
    let is_it = |name: &str| name.starts_with("bpf_prog_") && name.contains("count_until_sample");
    assert!(
        report.hits(|row| row["symbol"].as_str().is_some_and(is_it)) > 0,
        "{}",
        report.0["functions"]
    );
}

fn a_tracepoint_carries_stacks() {
    let scratch = record_steps("--sample syscalls:sys_enter_close", "close=40:999");
    assert_eq!(share_through(&scratch, &["_start", "workload::run"]), 1.0);
    assert_eq!(folded(&scratch).iter().map(|stack| stack.1).sum::<u64>(), 40);
    let scratch = record_steps("--sample signal:signal_generate", "raise=20:28");
    assert_eq!(share_through(&scratch, &["_start", "workload::run", "send_sig"]), 1.0);
}

#[track_caller]
fn assert_complete(report: &Report, percent: f64) {
    let quality = &report.list("stacks")[0];
    let [hits, complete] = ["hits", "complete"].map(|key| number(&quality[key]));
    assert!(hits >= 500, "{quality}");
    crate::assert_near(
        &format!("complete stacks ({})", report.0["lost"]),
        complete,
        hits,
        100.0 - percent,
    );
}

fn stacks_of_redis_reach_their_root() {
    let (server, client, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let redis = Redis::start(&server, "");
    let trace = Trace::start(&format!("--cgroup {server} -g -o {scratch}/s"));
    output(client.adopt(&mut redis.benchmark("", "-t set,get,lpush -n 400000 -r 100000 -P 16")));
    assert_complete(&trace.stop(), 99.0);
    assert!(share_through(&scratch, &["__libc_start_main", "main", "aeMain"]) > 0.95);
}

fn stacks_of_python_reach_their_root() {
    let work = "[json.loads(json.dumps({n: [re.sub(\"1\", \"2\", str(n))]})) and 0 for n in range(250000)]";
    let (scratch, report) = record("", &format!("/usr/bin/python3 -c 'import json, re; {work}'"));
    assert_complete(&report, 99.0);
    assert!(share_through(&scratch, &["Py_BytesMain", "_PyEval_EvalFrameDefault"]) > 0.8);
    // With its trampolines, which keep no frame pointer.
    let (scratch, report) = record("", &format!("python3.12 -X perf -c 'import json, re; {work}'"));
    assert_complete(&report, 99.0);
    assert!(share_through(&scratch, &["Py_BytesMain", "py::<module>", "py::dumps"]) > 0.1);
}

fn stacks_of_stripped_go_reach_their_root() {
    let (tools, root) = (Scratch::default(), output(&mut command("go env GOROOT")));
    let gofmt = std::fs::canonicalize(format!("{}/bin/gofmt", root.trim())).unwrap();
    output(&mut command(&format!("objcopy --strip-all '{}' {tools}/gofmt", gofmt.display())));
    let (scratch, report) =
        record("", &format!("{tools}/gofmt -l '{0}/src/net' '{0}/src/runtime/'", root.trim()));
    assert_complete(&report, 99.0);
    assert!(share_through(&scratch, &["runtime.goexit", "main.processFile", "go/printer"]) > 0.1);
    // From a thread's stack back to the goroutine's.
    assert!(
        share_through(
            &scratch,
            &["runtime.gcBgMarkWorker", "runtime.systemstack", "runtime.gcDrain"]
        ) > 0.01
    );
}

fn stacks_of_rustc_reach_their_root() {
    let out = Scratch::default();
    let (scratch, report) = record("", &real::rustc(&out));
    assert_complete(&report, 95.0);
    assert!(std::fs::metadata(format!("{scratch}/s")).unwrap().len() < 16 << 20);
}

fn stacks_of_short_programs_reach_their_root() {
    assert_complete(&record("", &format!("{} times=1000 spin=2", workload::path())).1, 95.0);
}
