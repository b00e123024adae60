//! Perf maps, from real runtimes and from the tests.

use std::fs;
use std::io::Write;
use std::time::{Duration, SystemTime};

use agent_tests::agent::{self, Report, Trace};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, output};
use rustix::process::Signal;

use super::{SOURCES, await_holding, run};
use crate::pause;

fn hits_with(report: &Report, part: &str) -> u64 {
    report.hits(|row| {
        row["object"] == "[jit]" && row["symbol"].as_str().is_some_and(|name| name.contains(part))
    })
}

pub fn unnamed(report: &Report) -> u64 {
    report.hits(|row| row["object"] == "[anonymous]")
}

pub fn node_and_python_are_named_from_inside_a_container() {
    const NODE: &str = "exec=node --perf-basic-prof -e \
        'function work(x) { for (let i = 0; i < 1e5; i++) x = (x * x + 7) % 1000003; return x } \
         for (let i = 0, x = 1; i < 300; i++) x = work(x)'";
    // Earlier in the path there may be a version manager's stand-in.
    let path = std::env::var("PATH").unwrap();
    let mut pythons = path.rsplit(':').map(|directory| format!("{directory}/python3.12"));
    let python = pythons.find(|python| fs::exists(python).unwrap_or(false)).unwrap();
    // Only the few instructions that lead into each call are generated, and the CPU decides which of
    // the two functions gets their samples.
    let python =
        format!("exec={python} -X perf -c 'f = lambda: 0; any(f() for _ in range(15_000_000))'");
    for (runtime, name, least) in [(NODE, "work", 300), (&python, ">:<string>", 1)] {
        // The map goes with the mount, when the process ends.
        for container in ["mount=tmpfs::/tmp", "pid-namespace mount=tmpfs::/tmp"] {
            let (scratch, workload) = (Scratch::default(), workload::path());
            let line = format!("trace --format json -F 4999 -- {workload} {container} {runtime}");
            // node writes a log as well.
            let report =
                Report::parse(&output(agent::agent(&line).current_dir(scratch.to_string())));
            let (named, all) = (hits_with(&report, name), hits_with(&report, ""));
            assert!(named >= least && unnamed(&report) * 20 < all, "{}", report.0["functions"]);
        }
    }
}

pub fn the_jvm_is_named_by_a_map_from_its_exit_or_from_jcmd() {
    let scratch = Scratch::default();
    run(&format!("javac -Xlint:all -Werror -d {scratch} {SOURCES}/Hot.java"));
    for at_exit in [true, false] {
        let cgroup = Cgroup::default();
        let trace = Trace::start(&format!("--cgroup {cgroup}"));
        let (container, option) = match at_exit {
            true => ("pid-namespace", "-XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit"),
            false => ("", ""),
        };
        let steps =
            format!("{container} mount=bind:{scratch}:/tmp exec=java {option} -cp /tmp Hot");
        let mut java = Workload::start(&cgroup, &steps);
        if !at_exit {
            let jcmd = format!("exec=jcmd {} Compiler.perfmap", java.pid());
            run(&format!("{} mount=bind:{scratch}:/tmp {jcmd}", workload::path()));
        }
        java.finish();
        let report = trace.stop();
        let named = hits_with(&report, "Hot.work(long)") + hits_with(&report, "Hot.main");
        assert!(named > 100 && unnamed(&report) * 10 < named, "{}", report.0["functions"]);
    }
}

/// A container whose `/tmp` is `scratch`, and in which the process has the pid 1.
pub fn container(scratch: &Scratch) -> String {
    format!("pid-namespace mount=bind:{scratch}:/tmp")
}

/// A line that gives all generated code one name.
pub fn line(name: &str) -> String {
    format!("1000 ffffffffff000 {name}\n")
}

fn append(path: &str, text: &str) {
    let mut file = fs::File::options().create(true).append(true).open(path).unwrap();
    file.write_all(text.as_bytes()).unwrap();
}

pub fn a_perf_map_is_followed_as_it_grows() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let map = format!("{scratch}/perf-1.map");
    let steps = format!("{} wait anonymous=900 wait anonymous=900", container(&scratch));
    let mut workload = Workload::start(&cgroup, &steps);
    append(&map, &format!("nonsense\n{}1000 ffffffffff000 sec", line("first <b>@1\r")));
    let trace = Trace::start(&format!("--cgroup {cgroup} -o {scratch}/s"));
    workload.step();
    await_holding(&trace, "perf-1.map", true);
    append(&map, "ond\n");
    workload.finish();
    fs::remove_file(map).unwrap();
    let report = trace.stop();
    // The drain in which the addresses change their meaning loses its names.
    for name in ["first <b>@1", "second"] {
        let share = report.user_share(|row| row["object"] == "[jit]" && row["symbol"] == name);
        assert!((0.01..0.6).contains(&share), "{name}: {}", report.0["functions"]);
    }
    assert_eq!(report.hits_in("sec"), 0);
    assert!(agent::text(&format!("annotate {scratch}/s second")).contains("generated at run time"));
}

pub fn the_last_dump_counts_and_one_past_the_limit_is_refused() {
    let scratch = Scratch::default();
    let map = format!("{scratch}/perf-1.map");
    let trace_with = |functions: u64| {
        let cgroup = Cgroup::default();
        let mut workload =
            Workload::start(&cgroup, &format!("{} wait anonymous=600 wait", container(&scratch)));
        // The prefix marks the JVM's maps.
        fs::write(&map, format!("0x{}", line("outdated"))).unwrap();
        let trace = Trace::start(&format!("--cgroup {cgroup}"));
        workload.step();
        let others = (0..functions).map(|number| format!("0x{:x} 0x1 other\n", 1 << 60 | number));
        fs::write(&map, others.collect::<String>() + "0x" + &line("current")).unwrap();
        trace.stop()
    };
    trace_with(10).assert_hot("current");
    let report = trace_with(150_000);
    let is_refused = |row: &serde_json::Value| row["reason"].to_string().contains("150,000");
    assert!(report.user_share(is_refused) > 0.8, "{}", report.0["functions"]);
}

pub fn a_perf_map_of_another_process_or_user_gives_no_names() {
    let scratch = Scratch::default();
    let map = format!("{scratch}/perf-1.map");
    let trace_with = |before: &dyn Fn(), after: &dyn Fn(&mut Workload, &Trace)| {
        let cgroup = Cgroup::default();
        let trace = Trace::start(&format!("--cgroup {cgroup}"));
        let mut workload =
            Workload::start(&cgroup, &format!("{} wait anonymous=400 wait", container(&scratch)));
        before();
        workload.step();
        after(&mut workload, &trace);
        let report = trace.stop();
        let _ = fs::remove_file(&map);
        report
    };
    let assert_unnamed = |report: Report, reason: &str| {
        let has_reason = |row: &serde_json::Value| {
            row["object"] == "[anonymous]" && row["reason"].as_str().unwrap().contains(reason)
        };
        assert!(report.user_share(has_reason) > 0.8, "{reason}: {}", report.0["functions"]);
    };
    let write_earlier = || {
        append(&map, &line("stale"));
        pause(30);
    };
    write_earlier();
    assert_unnamed(trace_with(&|| (), &|_, _| ()), "from an earlier process");

    // As the JVM does it, when its container has been started again.
    write_earlier();
    let rewrite = |workload: &mut Workload, _: &Trace| {
        fs::write(&map, line("fresh")).unwrap();
        workload.finish();
    };
    trace_with(&|| (), &rewrite).assert_hot("fresh");

    let write_later = |workload: &mut Workload, trace: &Trace| {
        trace.process.signal(Signal::STOP);
        workload.finish();
        append(&map, &line("successor"));
        let file = fs::File::open(&map).unwrap();
        file.set_modified(SystemTime::now() + Duration::from_millis(1)).unwrap();
        trace.process.signal(Signal::CONT);
    };
    assert_unnamed(trace_with(&|| (), &write_later), "no perf map");

    let plant = || {
        append(&format!("{map}.new"), &line("planted"));
        std::os::unix::fs::chown(format!("{map}.new"), Some(agent::NOBODY), None).unwrap();
        fs::rename(format!("{map}.new"), &map).unwrap();
    };
    assert_unnamed(trace_with(&plant, &|_, _| ()), "another user");
}
