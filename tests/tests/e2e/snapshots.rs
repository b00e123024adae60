//! Saving and reading snapshots.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};

use agent_tests::agent::{self, Report, Trace, assert_fails};
use agent_tests::cgroup::Cgroup;
use agent_tests::crafted::{self, Crafted, Frame, Position};
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, output};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::limits::limit;

crate::tests! {
    a_snapshot_is_read_without_root_or_the_program: [Root],
    a_cgroup_can_be_taken_as_the_whole: [Root],
    a_snapshot_passes_through_a_pipe: [Root],
    a_signal_still_reports_and_saves: [Root],
    an_existing_file_is_replaced_whole_or_not_at_all: [Root],
    every_format_version_opens: [],
    a_damaged_snapshot_is_refused: [],
    a_small_file_cannot_ask_for_much_memory: [Native],
    a_small_file_cannot_ask_for_much_work: [Native],
}

/// Snapshots of each format version, with the JSON of their `report` and `annotate` at the time.
const FIXTURES: [(&[u8], &str); 2] = [
    (include_bytes!("../../fixtures/v1.snapshot"), include_str!("../../fixtures/v1.json")),
    // Two traces of a pod with `-g`, merged.
    (
        include_bytes!("../../fixtures/v1-stacks.snapshot"),
        include_str!("../../fixtures/v1-stacks.json"),
    ),
];

fn a_snapshot_is_read_without_root_or_the_program() {
    let scratch = Scratch::default();
    fs::copy(workload::path(), format!("{scratch}/app")).unwrap();
    let live = agent::json(&format!("trace -o {scratch}/s -- {scratch}/app spin=200"));
    fs::remove_file(format!("{scratch}/app")).unwrap();
    assert_eq!(fs::metadata(format!("{scratch}/s")).unwrap().mode() & 0o777, 0o600);
    fs::set_permissions(format!("{scratch}/s"), fs::Permissions::from_mode(0o644)).unwrap();
    assert_eq!(
        Report::parse(&output(&mut agent::unprivileged(
            &format!("report {scratch}/s --format json"),
            &scratch
        ))),
        live
    );
    assert!(
        output(&mut agent::unprivileged(&format!("annotate {scratch}/s spin"), &scratch))
            .contains("code.rs:")
    );
    crate::annotate::assert_spin_is_annotated(&format!("{scratch}/s"));
}

fn a_cgroup_can_be_taken_as_the_whole() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let (first, second) = (top.child("first"), top.child("second"));
    let trace = Trace::start(&format!("--cgroup {top} -o {scratch}/s"));
    Workload::run(&first, "spin=200");
    Workload::run(&second, "split=400");
    let whole = trace.stop();
    for path in [first.path.clone(), format!("{first}/")] {
        let part = agent::json(&format!("report {scratch}/s --cgroup {path}"));
        assert_eq!(part.list("cgroups"), std::slice::from_ref(whole.cgroup(&first.path)));
        assert_eq!(part.hits(|_| true), whole.hits(|row| row["cgroup"] == first.path));
        let annotated = agent::json(&format!("annotate {scratch}/s spin --cgroup {path}"));
        let shares = crate::annotate::instructions(&annotated)
            .iter()
            .map(|row| row["percent"]["global_hits"].as_f64().unwrap());
        assert!(
            (shares.sum::<f64>()
                - 100.0 * part.hits_in("spin") as f64 / part.hits(|_| true) as f64)
                .abs()
                < 1e-6
        );
    }
    assert_fails(
        &mut agent::agent(&format!("report {scratch}/s --cgroup {}/frist", top.path)),
        1,
        &[&first.path],
    );
    assert_fails(
        &mut agent::agent(&format!("annotate {scratch}/s hot_sevnty")),
        1,
        &["did you mean hot_seventy"],
    );
}

fn a_snapshot_passes_through_a_pipe() {
    let scratch = Scratch::default();
    let traced = agent::agent(&format!("trace -o - -- {} say=noise spin=200", workload::path()))
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&traced.stderr);
    assert!(said.contains("noise") && said.contains("Hot spot in spin"), "{said}");
    fs::write(format!("{scratch}/s"), traced.stdout).unwrap();
    let read = output(
        agent::agent("report - --format json")
            .stdin(fs::File::open(format!("{scratch}/s")).unwrap()),
    );
    Report::parse(&read).assert_hot("spin");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let unread = agent::agent(&format!("annotate {scratch}/s")).stdout(writer).output().unwrap();
    assert!(unread.status.success() && unread.stderr.is_empty(), "{unread:?}");
}

fn a_signal_still_reports_and_saves() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    for signal in [Signal::INT, Signal::TERM] {
        let trace = Trace::start(&format!("--cgroup {cgroup} -d 10m -o {scratch}/s"));
        Workload::run(&cgroup, "spin=150");
        trace.process.signal(signal);
        let live = Report::parse(&trace.wait().0);
        assert!(live.hits_in("spin") > 30);
        assert_eq!(agent::json(&format!("report {scratch}/s")), live);
    }
}

fn an_existing_file_is_replaced_whole_or_not_at_all() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    fs::write(format!("{scratch}/s"), "precious").unwrap();
    drop(Trace::start(&format!("--cgroup {cgroup} -o {scratch}/s")));

    let mut limited = agent::agent(&format!("trace --cgroup {cgroup} -d 1ms -o {scratch}/s"));
    let fail_long_writes = || {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let limit = Rlimit { current: Some(20), maximum: Some(20) };
        Ok(setrlimit(Resource::Fsize, limit)?)
    };
    // SAFETY: the closure makes two system calls.
    let failed =
        unsafe { std::os::unix::process::CommandExt::pre_exec(&mut limited, fail_long_writes) }
            .output()
            .unwrap();
    assert!(
        String::from_utf8_lossy(&failed.stderr).contains("cannot save to")
            && failed.status.code() == Some(1),
        "{failed:?}"
    );
    assert!(
        String::from_utf8_lossy(&failed.stdout).contains(&cgroup.path),
        "the report is still printed"
    );
    assert_eq!(fs::read_to_string(format!("{scratch}/s")).unwrap(), "precious");
    assert_eq!(fs::read_dir(scratch.to_string()).unwrap().count(), 1);

    let null = format!("{scratch}/null");
    rustix::fs::mknodat(
        rustix::fs::CWD,
        &null,
        rustix::fs::FileType::CharacterDevice,
        0o666.into(),
        rustix::fs::makedev(1, 3),
    )
    .unwrap();
    agent::agent(&format!("trace --cgroup {cgroup} -d 1ms -o {null}")).output().unwrap();
    assert!(fs::metadata(null).unwrap().file_type().is_char_device());
}

/// Whether `now` has all that `then` had. Later releases may add keys.
fn includes(now: &serde_json::Value, then: &serde_json::Value) -> bool {
    use serde_json::Value::{Array, Object};
    match (now, then) {
        (Object(now), Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| includes(now, then)))
        }
        (Array(now), Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| includes(now, then))
        }
        _ => now == then,
    }
}

fn every_format_version_opens() {
    let scratch = Scratch::default();
    for (snapshot, expected) in FIXTURES {
        fs::write(format!("{scratch}/s"), snapshot).unwrap();
        assert_eq!(expected.lines().count(), 2);
        for (command, then) in ["report", "annotate"].into_iter().zip(expected.lines()) {
            assert!(
                includes(&agent::json(&format!("{command} {scratch}/s")).0, &Report::parse(then).0),
                "{command}"
            );
        }
    }
}

fn a_damaged_snapshot_is_refused() {
    let (scratch, whole) = (Scratch::default(), FIXTURES[0].0);
    let changed = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    let cases = [
        (Vec::new(), "empty"),
        (whole[..whole.len() / 2].to_vec(), "truncated"),
        (changed(whole.len() - 1), "corrupt"),
        (changed(9), "upgrade"),
        (b"some text that is no snapshot".to_vec(), "not a snapshot"),
    ];
    for (bytes, phrase) in cases {
        fs::write(format!("{scratch}/s"), bytes).unwrap();
        for command in ["report", "annotate"] {
            assert_fails(
                &mut agent::agent(&format!("{command} {scratch}/s")),
                1,
                &[&format!("{scratch}/s"), phrase],
            );
        }
    }
    assert_fails(&mut agent::agent(&format!("report {scratch}/absent")), 1, &["No such file"]);
    assert_fails(&mut agent::agent(&format!("report {scratch}")), 1, &["directory"]);
}

/// The agent with 512 MiB of memory and 20 s of CPU time.
fn capped(arguments: &str) -> std::process::Command {
    let mut command = agent::agent(arguments);
    limit(limit(&mut command, Resource::Data, 512 << 20), Resource::Cpu, 20);
    command
}

fn a_small_file_cannot_ask_for_much_memory() {
    let scratch = Scratch::default();
    let file = format!("{scratch}/s");
    // Empty functions, and tallies that have one empty value each.
    for item in [&[10 << 3 | 2, 0][..], &[0x8a, 0x01, 2, 3 << 3 | 2, 0]] {
        crafted::pack(&file, std::iter::repeat_n(&item.repeat(1 << 20)[..], 20));
        assert!(fs::metadata(&file).unwrap().len() < 20_000);
        assert_fails(&mut capped(&format!("report {file}")), 1, &["2 GiB of memory"]);
    }

    let counters = Vec::from_iter((0..4000).map(|index| index.to_string()));
    Crafted::new("a", 0..1, &Vec::from_iter(counters.iter().map(String::as_str))).save(&file);
    let mut many = Crafted::new("b", 0..1, &[]);
    (0..20_000).for_each(|index| _ = many.cgroup(&format!("/{index}"), &[]));
    many.save(&format!("{file}2"));
    assert_fails(&mut capped(&format!("merge {file} {file}2 -o -")), 1, &["4000 counters"]);
}

fn a_small_file_cannot_ask_for_much_work() {
    let scratch = Scratch::default();
    let file = format!("{scratch}/s");
    // Each of the cgroups has the one stack, and each of its frames has that much inlined.
    let save = |name: &str, cgroups: u32, depth: usize, inlined: u32, more_frames: usize| {
        let mut it = Crafted::new("node", 0..1, &[]);
        it.cgroup("/", &[]).stack(&vec![name; depth], 1);
        for cgroup in 1..cgroups {
            it.cgroup(&format!("/{cgroup}"), &[]).sample(name, 0, 1);
            it.snapshot.stacks.push(crafted::Stack { cgroup, ..it.snapshot.stacks[0].clone() });
        }
        let chain = (0..inlined).map(|at| Position { caller: Some(at), ..Position::default() });
        it.snapshot.positions.extend(chain);
        it.snapshot.sites[0].position = Some(inlined);
        it.snapshot.frames.extend(vec![Frame::default(); more_frames]);
        it.save(&file);
    };
    let refuses = |command: &str, phrase| {
        assert_fails(&mut capped(&format!("{command} {file}")), 1, &[phrase])
    };
    save("f", 1, 32_769, 0, 0);
    refuses("report", "32768 frames");
    save("f", 1, 1, 100_000, 0);
    refuses("annotate", "128 levels of inlining");
    save("f", 1, 1, 127, 300_000);
    refuses("report", "distinct calls");
    let mut long = Crafted::new("node", 0..1, &[]);
    (0..10_000).for_each(|index| _ = long.cgroup(&format!("/{index}"), &[]).sample("f", 0, 1));
    long.snapshot.functions[0].name = "f".repeat(1 << 20);
    long.save(&file);
    refuses("report --format json", "8 GiB of text");
    save(&"f".repeat(100), 3000, 16_384, 0, 0);
    refuses("export --format folded", "4 GiB of text");

    save("f", 20_000, 16_384, 0, 0);
    for command in
        ["report", "export --format pprof", "export --format flamegraph", "export --format html"]
    {
        refuses(command, "--cgroup");
    }
    for command in ["report --cgroup /7", "merge -o -", "export --format pprof --cgroup /7"] {
        output(&mut capped(&format!("{command} {file}")));
    }
    // Inlining makes these stacks two million calls deep.
    save("f", 4000, 16_384, 127, 0);
    assert!(
        output(&mut capped(&format!("export --format flamegraph {file}"))).contains("left out")
    );
}
