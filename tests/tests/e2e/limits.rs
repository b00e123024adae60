//! The limits of docs/limits.md, at them and past them, under a cap on memory and on CPU time.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use agent_tests::agent::{self, Report, Trace, assert_fails, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::crafted::Crafted;
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, command, output};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::exports::{boxes, saved};

crate::tests! {
    events_and_rates: [Root],
    filters_and_keys: [Root, Native],
    a_filter_sees_the_start_of_a_long_string: [Root],
    the_depth_of_a_named_cgroup: [Root],
    a_thousand_named_cgroups: [Root, Native],
    rows_of_breakdowns: [Root, Native],
    a_table_of_a_binary: [Root, Native],
    functions_and_source_files: [Root, Tools],
    a_snapshot_that_unpacks_to_too_much: [Native],
    events_and_headers_of_a_perf_data: [],
    events_of_a_snapshot_and_of_pprof: [Native],
    boxes_of_a_flame_graph: [Native],
    rows_of_a_page: [Native],
}

const OPEN: &str = "syscalls:sys_enter_openat";

pub fn limit(command: &mut Command, resource: Resource, most: u64) -> &mut Command {
    let both = Rlimit { current: Some(most), maximum: Some(most) };
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(resource, both)?)) }
}

/// The agent, which dies if it allocates 256 MiB or runs for 30 seconds.
fn capped(arguments: &str) -> Command {
    let mut command = agent::agent(arguments);
    limit(limit(&mut command, Resource::Data, 256 << 20), Resource::Cpu, 30);
    command
}

fn brief_trace(cgroup: &Cgroup, options: &str) -> Command {
    capped(&format!("trace --format json --cgroup {cgroup} -d 1ms {options}"))
}

fn events_and_rates() {
    let (cgroup, faults) = (Cgroup::default(), |count| "faults,".repeat(count));
    let report =
        output(&mut brief_trace(&cgroup, &format!("-e {} --sample {}", faults(64), faults(8))));
    assert_eq!(Report::parse(&report).own(&cgroup.path, "faults#64"), 0);
    for (options, phrases) in [
        (format!("-e {}", faults(65)), &["too many events", "64"][..]),
        (format!("-e {}", faults(10_000)), &["too many events", "64"]),
        (format!("--sample {}", faults(9)), &["at most 8"]),
        (format!("--sample {}", faults(10_000)), &["at most 8"]),
        (format!("-e {}", "sched:sched_switch,".repeat(257)), &["limit of 256"]),
        ("-F 99999999".into(), &["perf_event_max_sample_rate"]),
        ("--sample cpu-clock -c 100".into(), &["nanoseconds", "10000"]),
    ] {
        // The refusal must come before the descriptors run out.
        assert_fails(
            limit(&mut brief_trace(&cgroup, &options), Resource::Nofile, 4096),
            1,
            phrases,
        );
    }
}

fn filters_and_keys() {
    let cgroup = Cgroup::default();
    let filter = |text: String| format!("--filter '{text}'");
    let by = |field: &str, count| format!("--by {}", vec![field; count].join(","));
    let cases: [(&dyn Fn(usize) -> String, _, _); 7] = [
        (&|n| filter(format!("dfd == {}", "0".repeat(n - 7))), 4096, "4096 bytes"),
        (&|n| filter(vec!["dfd == 1"; n].join("||")), 32, "32 comparisons"),
        (&|n| filter(format!("{}dfd == 1{}", "(".repeat(n), ")".repeat(n))), 32, "limit of 32"),
        (&|n| filter(format!("filename == \"{}\"", "a".repeat(n))), 255, "255 bytes"),
        // Each `?` doubles the states.
        (&|n| filter(format!("filename ~ \"*a{}\"", "?".repeat(n))), 10, "4096 states"),
        (&|n| by("dfd", n), 4, "at most 4"),
        (&|n| by("filename", n), 2, "two long strings"),
    ];
    for (option, most, phrase) in cases {
        let trace = |size| brief_trace(&cgroup, &format!("-e {OPEN} {}", option(size)));
        assert_eq!(Report::parse(&output(&mut trace(most))).own(&cgroup.path, OPEN), 0);
        assert_fails(&mut trace(most + 1), 2, &[phrase]);
        assert_fails(&mut trace(most * 20), 2, &[]);
    }
}

fn a_filter_sees_the_start_of_a_long_string() {
    let cgroup = Cgroup::default();
    let steps =
        [(3, 4094), (5, 4095)].map(|(count, bytes)| format!("open={count}:{}z", "/".repeat(bytes)));
    let mut workload = Workload::start(&cgroup, &format!("wait {} wait", steps.join(" ")));
    let trace = Trace::spawn(&mut capped(&format!(
        "trace --format json --cgroup {cgroup} -e {OPEN} --filter 'filename ~ \"*z\"'"
    )));
    workload.step();
    assert_eq!(trace.stop().own(&cgroup.path, OPEN), 3);
}

fn the_depth_of_a_named_cgroup() {
    let (top, below) = (Cgroup::default(), "/d".repeat(30));
    fs::create_dir_all(format!("{top}{below}/d")).unwrap();
    let trace = Trace::spawn(&mut capped(&format!("trace --format json --cgroup {top}{below}")));
    Workload::run(&top, &format!("touch=1 join={top}{below}/d touch=2000 join={top}"));
    let faults = trace.stop().total(&format!("{}{below}", top.path), "page-faults");
    crate::assert_near("at the deepest level", faults, 2000, 1.0);
    assert_fails(&mut capped(&format!("trace --cgroup {top}{below}/d")), 1, &["31 levels"]);
}

fn a_thousand_named_cgroups() {
    let top = Cgroup::default();
    let all: Vec<_> = (0..1000).map(|number| top.child(&number.to_string())).collect();
    let named: String = all.iter().map(|cgroup| format!(" --cgroup {cgroup}")).collect();
    let events = "cpu-clock,cs,faults,migrations,minor-faults,major-faults";
    let trace = |scope: &str| {
        let mut trace = capped(&format!("trace --format json -e {events} --scope {scope}{named}"));
        limit(&mut trace, Resource::Nofile, 1024);
        trace
    };
    let traced = Trace::spawn(&mut trace("auto"));
    let visits: String = all.iter().map(|cgroup| format!(" join={cgroup} touch=8")).collect();
    Workload::run(&top, &format!("touch=1{visits} join={top}"));
    let report = traced.stop();
    assert!(all.iter().all(|cgroup| (8..=10).contains(&report.own(&cgroup.path, "faults"))));
    assert_fails(&mut trace("cgroup"), 1, &["ulimit -n"]);
}

fn rows_of_breakdowns() {
    let cgroup = Cgroup::default();
    let mut workload = Workload::start(&cgroup, "wait close-each=500100 wait");
    let mut trace = agent::agent(&format!(
        "trace --cgroup {cgroup} --sample none --map-entries 600000 -e syscalls:sys_enter_close --by fd"
    ));
    let trace =
        Trace::spawn(limit(limit(&mut trace, Resource::Data, 768 << 20), Resource::Cpu, 60));
    workload.step();
    let (text, _) = trace.interrupt();
    assert!(text.contains("500,100") && text.contains(" 100 events from breakdowns"), "{text}");
}

/// Writes the workload as a sparse file, in which the table of symbols has grown to about `size`.
pub fn write_with_symbols_of(path: &str, size: u64) {
    const SHT_SYMTAB: u32 = 2;
    let length = fs::copy(workload::path(), path).unwrap().next_multiple_of(8);
    let bytes = fs::read(path).unwrap();
    let word = |at: u64| bytemuck::pod_read_unaligned::<u64>(&bytes[at as usize..][..8]);
    let header = (word(40)..).step_by(64).find(|at| word(at + 4) as u32 == SHT_SYMTAB).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    let table = &bytes[word(header + 24) as usize..][..word(header + 32) as usize];
    file.write_all_at(table, length).unwrap();
    file.write_all_at(bytemuck::bytes_of(&[length, size / 24 * 24]), header + 24).unwrap();
    file.set_len(length + size).unwrap();
}

fn a_table_of_a_binary() {
    let scratch = Scratch::default();
    let trace = |size| {
        write_with_symbols_of(&format!("{scratch}/app"), size);
        Report::parse(&output(&mut capped(&format!(
            "trace --format json -- {scratch}/app spin=200"
        ))))
    };
    trace(16 << 20).assert_hot("spin");
    for size in [513 << 20, 10 << 30] {
        let is_explained = |row: &serde_json::Value| {
            row["reason"].as_str().is_some_and(|reason| reason.contains("512 MiB"))
        };
        assert!(trace(size).user_share(is_explained) > 0.8);
    }
}

fn functions_and_source_files() {
    let scratch = Scratch::default();
    let annotate = |code_bytes: u64, blank_lines: usize| {
        let spin = "for (volatile int i = 0; i < 50000000; i++);";
        let source = format!(
            "int main(void) {{\n{spin} /* {} */\nasm(\".fill {code_bytes}, 1, 0x90\"); }}{}",
            "x".repeat(1000),
            "\n".repeat(blank_lines)
        );
        fs::write(format!("{scratch}/app.c"), source).unwrap();
        output(&mut command(&format!("gcc -g {scratch}/app.c -o {scratch}/app")));
        output(&mut capped(&format!("trace -o {scratch}/s -- {scratch}/app")));
        output(&mut capped(&format!("annotate {scratch}/s main")))
    };
    let text = annotate(0, 0);
    assert!(text.contains(&"x".repeat(150)) && !text.contains(&"x".repeat(240)), "{text}");
    let text = annotate(0, 32 << 20);
    assert!(text.contains("app.c:2") && !text.contains("volatile"), "{text}");
    assert!(annotate(4 << 20, 0).contains("limit of 4 MiB"));
}

fn a_snapshot_that_unpacks_to_too_much() {
    let (scratch, size) = (Scratch::default(), (1 << 30) + 1);
    let mut frame = zstd::Encoder::new(b"AGENTSNP\x01\0\0\0".to_vec(), 1).unwrap();
    frame.set_pledged_src_size(Some(size)).unwrap();
    io::copy(&mut io::repeat(0).take(size), &mut frame).unwrap();
    fs::write(format!("{scratch}/s"), frame.finish().unwrap()).unwrap();
    assert_fails(&mut capped(&format!("report {scratch}/s")), 1, &["limit of 1024 MiB"]);
}

fn events_and_headers_of_a_perf_data() {
    let scratch = Scratch::default();
    let report = |events: u64, start: u64| {
        // The size of each event's description, where they all are, and where the records are.
        let (size, magic) = (80 * events, u64::from_le_bytes(*b"PERFILE2"));
        let mut words = vec![magic, 104, 80, start, size, 104 + size, 8];
        words.resize(13 + 10 * events as usize, 0);
        // The one record ends a round.
        words.push(68 | 8 << 48);
        fs::write(format!("{scratch}/p"), bytemuck::cast_slice(&words)).unwrap();
        capped(&format!("report --format json {scratch}/p"))
    };
    assert_eq!(number(&Report::parse(&output(&mut report(4096, 104))).0["duration_ns"]), 0);
    assert_fails(&mut report(4097, 104), 1, &["4096 events"]);
    assert_fails(&mut report(1, (1 << 30) - 80), 1, &["truncated"]);
    assert_fails(&mut report(1, 1 << 30), 1, &["limit of 1 GiB"]);
}

fn events_of_a_snapshot_and_of_pprof() {
    let cases =
        [("report", 4096, "4096 events"), ("export --format pprof -o /dev/null", 64, "--event")];
    for (line, most, phrase) in cases {
        let [(_at, at), (_past, past)] = [most, most + 1].map(|events| {
            let mut crafted = Crafted::new("node", 0..1, &[]);
            crafted.cgroup("/a", &[]).stack(&["main"], 1);
            crafted.snapshot.events = (0..events).map(|event| format!("e{event}")).collect();
            saved(&crafted)
        });
        output(&mut capped(&format!("{line} {at}")));
        assert_fails(&mut capped(&format!("{line} {past}")), 1, &[phrase]);
    }
}

fn boxes_of_a_flame_graph() {
    let mut crafted = Crafted::new("node", 0..1, &[]);
    crafted.cgroup("/a", &[]);
    for tower in 0..300 {
        crafted.stack(&Vec::from_iter((0..100).map(|floor| format!("f{tower}_{floor}"))), 1);
    }
    let (_scratch, file) = saved(&crafted);
    let svg = output(&mut capped(&format!("export {file} --format flamegraph --weight hits")));
    // The root of all is the drawing's own.
    assert_eq!(boxes(&svg).len(), 20_001);
    assert!(svg.contains("no room for boxes of 0.33% or less") && svg.contains("(300 samples"));
}

fn rows_of_a_page() {
    let mut crafted = Crafted::new("node", 0..1, &[]);
    for depth in 1..=1000 {
        crafted.cgroup(&"/d".repeat(depth), &[]).sample("main", 0, 1);
    }
    // Each ancestor has these too.
    (0..50_000)
        .for_each(|offset| _ = crafted.sample(&format!("f{}", offset / 256), offset % 256, 1));
    let (_scratch, file) = saved(&crafted);
    assert_fails(
        &mut capped(&format!("export {file} --format html")),
        1,
        &["50 million", "--cgroup"],
    );
}
