//! pprof, folded stacks, flame graphs and CSV.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use agent_tests::agent::{self, Trace, assert_fails, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::crafted::{Crafted, Object, PERIOD, Place, Position};
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, command, output};

crate::tests! {
    pprof_has_the_totals_lines_and_build_ids_of_a_trace: [Root, Native, Tools],
    traced_stacks_have_the_same_totals_everywhere: [Root, Native, Tools],
    pprof_has_stacks_and_the_labels_of_pods: [Native, Tools],
    folded_stacks_are_exact: [],
    a_flame_graph_has_a_box_for_each_call: [],
    a_flame_graph_keeps_both_ends_of_a_deep_stack: [Native],
    csv_has_the_counts_of_the_report: [Root],
    what_a_snapshot_lacks_is_named_with_its_flag: [],
    a_closed_pipe_ends_quietly: [Native],
}

/// Two pods. `parse` has `peek` inlined, and `lost` has samples but no stack.
pub fn shop() -> Crafted {
    let mut shop = Crafted::new("node", 0..10, &["page-faults"]);
    shop.cgroup("/pods", &[1]);
    shop.cgroup("/pods/web", &[20]).pod(["shop", "web", "nginx"]);
    shop.stack(&["main"], 5).stack(&["main", "parse"], 30).stack(&["main::init"], 5);
    shop.stack(&["main", "send", "copy"], 20);
    shop.cgroup("/pods/db", &[300]).pod(["bank", "db", ""]);
    shop.stack(&["main", "vault", "copy"], 36).sample("lost", 0, 4);
    let parse = shop.function("parse");
    let peek = shop.function("unused");
    shop.snapshot.positions[peek as usize] =
        Position { source: 0, line: 77, inlined: "peek".into(), caller: Some(parse) };
    shop.snapshot.sites[parse as usize].position = Some(peek);
    shop
}

pub fn saved(crafted: &Crafted) -> (Scratch, String) {
    let scratch = Scratch::default();
    let file = format!("{scratch}/s");
    crafted.save(&file);
    (scratch, file)
}

/// What the real pprof prints of an export.
fn pprof(file: &str, narrowing: &str, options: &str) -> String {
    agent::text(&format!("export {file} --format pprof {narrowing} -o {file}.pb.gz"));
    output(&mut command(&format!("go tool pprof -nodefraction=0 {options} {file}.pb.gz")))
}

/// The total of `pprof -top`, and a function's own and inclusive figures.
#[track_caller]
fn top(text: &str, function: &str) -> [u64; 3] {
    let figure = |word: &str| word.trim_end_matches("ns").parse().expect(text);
    let total = text.split(" total\n").next().and_then(|start| start.rsplit(' ').next());
    let rows = text.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let row = rows.into_iter().find(|row| row.get(5) == Some(&function)).expect(text);
    [total.unwrap(), row[0], row[3]].map(figure)
}

fn pprof_has_the_totals_lines_and_build_ids_of_a_trace() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let (first, second, file) = (cgroup.child("a"), cgroup.child("b"), format!("{scratch}/s"));
    let events = "--sample cpu-clock,page-faults";
    let trace = Trace::start(&format!("--cgroup {cgroup} {events} -o {file}"));
    Workload::run(&first, "spin=300");
    Workload::run(&second, "spin=100 kernel=100 touch=20000");
    let report = trace.stop();
    let sum = |key: &str, wanted: &dyn Fn(&serde_json::Value) -> bool| -> u64 {
        report.list("functions").iter().filter(|row| wanted(row)).map(|row| number(&row[key])).sum()
    };
    let is_clock = |row: &serde_json::Value| row["event"] == "cpu-clock";
    let is_spin = |row: &serde_json::Value| is_clock(row) && row["symbol"] == "spin";

    let [all, _, spin] = top(&pprof(&file, "", "-top -unit=ns"), "spin");
    assert_eq!([all, spin], [sum("period", &is_clock), sum("period", &is_spin)]);
    let faults = pprof(&file, "", "-top -sample_index=page-faults_samples");
    assert!(
        faults.contains(&format!("of {} total", sum("hits", &|row| !is_clock(row)))),
        "{faults}"
    );
    let in_first = sum("hits", &|row| is_clock(row) && row["cgroup"] == first.path);
    let narrowing = format!("--cgroup {} --event cpu-clock", first.path);
    assert_eq!(top(&pprof(&file, &narrowing, "-top -sample_index=samples"), "spin")[0], in_first);

    let notes = output(&mut command(&format!("readelf -n {}", workload::path())));
    let build_id = notes.split("Build ID: ").nth(1).unwrap().split_whitespace().next().unwrap();
    let raw = pprof(&file, "", "-raw");
    let main = raw.lines().find(|line| line.starts_with("1: ")).expect(&raw);
    assert!(main.contains(&format!("{} {build_id}", workload::path())), "{main}");
    assert!(
        raw.contains("code.rs:") && raw.contains(&format!("cgroup:[{}]", second.path)),
        "{raw}"
    );
    // pprof finds the instructions by the mapping and the addresses.
    let listing = pprof(&file, "", &format!("-disasm=\\bspin\\b -unit=ns {}", workload::path()));
    let sums = listing.lines().find(|line| line.contains("(flat, cum)")).expect(&listing);
    assert!(sums.trim().starts_with(&format!("{spin}ns ")), "{listing}");
}

fn traced_stacks_have_the_same_totals_everywhere() {
    let scratch = Scratch::default();
    let (file, steps) = (format!("{scratch}/s"), "split=300 kernel=100");
    let report = agent::json(&format!("trace -g -o {file} -- {} {steps}", workload::path()));
    let (all, hot) = (report.hits(|_| true), report.hits_in("hot_seventy"));
    let listed = pprof(&file, "", "-top -noinlines -sample_index=samples");
    assert_eq!(top(&listed, "hot_seventy")[..2], [all, hot]);
    assert!(top(&listed, "workload::main")[2] > all * 9 / 10, "{listed}");

    let folded = agent::text(&format!("export {file} --format folded --weight hits"));
    let lines = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
    let sum = |part: &str| -> u64 {
        lines.clone().filter(|it| it.0.contains(part)).map(|it| it.1.parse::<u64>().unwrap()).sum()
    };
    assert_eq!([sum(""), sum(";hot_seventy")], [all, top(&listed, "hot_seventy")[2]]);
    let svg = agent::text(&format!("export {file} --format flamegraph --weight hits"));
    assert!(
        svg.contains(&format!("total_samples=\"{all}\"")) && svg.contains("<title>hot_seventy (")
    );
}

fn pprof_has_stacks_and_the_labels_of_pods() {
    let (_scratch, file) = saved(&shop());
    let hits = pprof(&file, "", "-top -sample_index=samples");
    assert_eq!(top(&hits, "main"), [100, 5, 91]);
    assert_eq!(top(&hits, "copy"), [100, 56, 56]);
    assert_eq!([top(&hits, "parse"), top(&hits, "peek")], [[100, 0, 30], [100, 30, 30]]);
    assert_eq!(top(&hits, "[truncated]"), [100, 0, 4]);
    assert!(pprof(&file, "", "-top -lines").contains("peek app.c:77 (inline)"));
    for label in ["pod=web", "namespace=shop", "container=nginx", "cgroup=/pods/web"] {
        let focused = pprof(&file, "", &format!("-top -sample_index=samples -tagfocus={label}"));
        assert_eq!(top(&focused, "copy"), [100, 20, 20], "{label}");
    }
    let raw = pprof(&file, "--pod shop/web", "-raw");
    assert!(raw.contains("send") && !raw.contains("vault") && !raw.contains("bank"), "{raw}");
}

fn folded_stacks_are_exact() {
    // Of the four samples of `lost`, one has what the agent stores for a stack that it has lost.
    let mut shop = shop();
    shop.stack(&["cut"], 1).snapshot.samples.pop();
    shop.snapshot.objects.push(Object { path: "[truncated]".into(), ..Object::default() });
    shop.snapshot.sites.last_mut().unwrap().place = Place { object: 1, ..Place::default() };
    let (_scratch, file) = saved(&shop);
    let folded = |options: &str| agent::text(&format!("export {file} --format folded {options}"));
    let db = "/pods/db;main;vault;copy 36\n/pods/db;[truncated];lost 4\n";
    let web = "/pods/web;main 5\n/pods/web;main;parse;peek 30\n/pods/web;main::init 5\n\
               /pods/web;main;send;copy 20\n";
    assert_eq!(folded("--weight hits"), format!("{db}{web}"));
    assert_eq!(folded("--weight HITS --pod ' Bank/db/'"), db);
    assert_eq!(
        folded("--cgroup pods/web/"),
        web.replace('\n', &format!("{}\n", &PERIOD.to_string()[1..]))
    );
}

/// The tooltip and the colour of each box.
pub fn boxes(svg: &str) -> Vec<(&str, &str)> {
    let boxes = svg.split("<g><title>").skip(1).map(|rest| {
        let (title, rest) = rest.split_once("</title>").unwrap();
        (title, rest.split_once("fill=\"").unwrap().1.split_once('"').unwrap().0)
    });
    boxes.collect()
}

fn a_flame_graph_has_a_box_for_each_call() {
    let (_scratch, file) = saved(&shop());
    let svg = agent::text(&format!("export {file} --format flamegraph --weight hits"));
    let mut titles: Vec<_> = boxes(&svg).into_iter().map(|(title, _)| title).collect();
    let calls = [
        ("/pods/db", 40),
        ("/pods/web", 60),
        ("[truncated]", 4),
        ("copy", 20),
        ("copy", 36),
        ("lost", 4),
        ("main", 36),
        ("main", 55),
        ("main::init", 5),
        ("parse", 30),
        ("peek", 30),
        ("send", 20),
        ("vault", 36),
    ];
    titles.retain(|title| *title != "all (100 samples, 100%)");
    titles.sort_unstable();
    assert_eq!(titles, calls.map(|(name, hits)| format!("{name} ({hits} samples, {hits}.00%)")));
}

fn a_flame_graph_keeps_both_ends_of_a_deep_stack() {
    let mut deep = Crafted::new("node", 0..1, &[]);
    let names: Vec<_> = (0..16_384).map(|depth| format!("f{depth}")).collect();
    deep.cgroup("/a", &[]).stack(&names, 3).stack(&names[..9000], 1);
    let (_scratch, file) = saved(&deep);
    let svg = agent::text(&format!("export {file} --format flamegraph --weight hits"));
    for title in ["f0 (4 samples", "[frames left out] (4 samples", "f8999 (1 ", "f16383 (3 "] {
        assert!(boxes(&svg).iter().any(|(own, _)| own.starts_with(title)), "{title}");
    }
    assert!(boxes(&svg).len() < 500);
    let folded = agent::text(&format!("export {file} --format folded --weight hits"));
    assert!(folded.contains(&format!("/a;{} 3\n", names.join(";"))));
}

pub fn table(text: &str) -> Vec<std::collections::HashMap<String, String>> {
    csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect()
}

fn csv_has_the_counts_of_the_report() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let odd = cgroup.directory.join(std::ffi::OsStr::from_bytes(b"a,\"b\";\x1b\xff"));
    fs::create_dir(odd).unwrap();
    let child = cgroup.child("child");
    let trace = Trace::start(&format!("--cgroup {cgroup} -e page-faults,cs -o {scratch}/s"));
    Workload::run(&child, "touch=1000");
    let report = trace.stop();
    let rows = table(&agent::text(&format!("export {scratch}/s --format csv")));
    assert_eq!(rows.len(), 6);
    assert_eq!(rows[2]["cgroup"], format!("{}/a,\"b\";\\u{{1b}}\\xff", cgroup.path));
    for row in &rows {
        let (path, event) = (&row["cgroup"].replace("\\u{1b}", "\x1b"), &row["event"]);
        let counts = [report.own(path, event), report.total(path, event)];
        assert_eq!([&*row["self"], &row["total"]], counts.map(|count| count.to_string()));
    }
    let narrowing = format!("--cgroup {child} --event page-faults");
    let one = table(&agent::text(&format!("export {scratch}/s --format csv {narrowing}")));
    assert_eq!(one, rows[4..5]);
    assert!(one[0]["self"].parse::<u64>().unwrap() >= 1000);
}

fn what_a_snapshot_lacks_is_named_with_its_flag() {
    let mut flat = Crafted::new("node", 0..1, &[]);
    flat.cgroup("/a", &[]).sample("main", 0, 1);
    let (scratch, file) = saved(&flat);
    fs::write(format!("{scratch}/out"), "precious").unwrap();
    let fails = |options: &str, status, phrase| {
        let line = format!("export {file} -o {scratch}/out --format {options}");
        assert_fails(&mut agent::agent(&line), status, &[phrase]);
    };
    fails("folded", 1, "agent trace -g");
    fails("flamegraph", 1, "agent trace -g");
    fails("csv", 1, "agent trace -e");
    fails("csv -e cycles", 1, "agent trace -e cycles");
    fails("pprof -e cycles", 1, "--sample");
    fails("bolt", 1, "agent trace -b");
    fails("pprof --pod a/b", 1, "no pods");
    fails("pprof --weight hits", 2, "--weight");
    fails("csv --object app", 2, "--object");
    (flat.snapshot.events, flat.snapshot.samples) = Default::default();
    flat.save(&file);
    fails("pprof", 1, "--sample none");
    shop().save(&file);
    fails("csv --pod web", 1, "did you mean shop/web?");
    assert_eq!(fs::read_to_string(format!("{scratch}/out")).unwrap(), "precious");
}

fn a_closed_pipe_ends_quietly() {
    // Each output must be larger than the buffers, for the error to come from within its writer.
    let mut large = Crafted::new("node", 0..1, &["page-faults"]);
    for index in 0..5000_u64 {
        let name = format!("{:x}", u128::from(index).wrapping_mul(u128::MAX / 1009 * 17));
        large.cgroup(&format!("/{name}"), &[index]).stack(&["main", &name], 1);
    }
    let (_scratch, file) = saved(&large);
    let exports =
        ["pprof", "folded", "flamegraph", "csv", "html"].map(|it| format!("export --format {it}"));
    let diffs =
        ["text", "json", "flamegraph"].map(|it| format!("diff {file} --top all --format {it}"));
    for line in exports.into_iter().chain(diffs).chain(["merge -o -".into()]) {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let unread = agent::agent(&format!("{line} {file}")).stdout(writer).output().unwrap();
        assert!(unread.status.success() && unread.stderr.is_empty(), "{line}: {unread:?}");
        let full = fs::File::options().write(true).open("/dev/full").unwrap();
        assert_fails(agent::agent(&format!("{line} {file}")).stdout(full), 1, &["No space"]);
    }
}
