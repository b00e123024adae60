//! What a container has at the paths that the agent reads.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};

use agent_tests::agent::{self, Report, Trace};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, command, output};
use rustix::fs::{CWD, FileType, Mode, inotify, makedev, mknodat};
use rustix::process::{Pid, Signal, kill_process};

use super::fuse::{Fuse, in_private_mounts};
use super::jit::{container, line, unnamed};
use super::{await_holding, build_c, run};
use crate::pause;

const TEN_GIGABYTES: u64 = 10 << 30;

/// Traces generated code in a container whose perf map `make` puts in place.
fn trace_with_map(scratch: &Scratch, make: impl FnOnce(&str)) -> Report {
    let (cgroup, map) = (Cgroup::default(), format!("{scratch}/perf-1.map"));
    let mut workload =
        Workload::start(&cgroup, &format!("{} wait anonymous=100", container(scratch)));
    make(&map);
    let trace = Trace::start(&format!("--cgroup {cgroup}"));
    workload.finish();
    let report = trace.stop();
    fs::remove_file(map).unwrap();
    report
}

/// Whether the snapshot has the text of app.c, when `scratch` is the `/tmp` of its program.
fn has_source(scratch: &Scratch) -> bool {
    let steps = format!("{} {} exec=/tmp/app", workload::path(), container(scratch));
    agent::text(&format!("trace -o {scratch}/s -- {steps}"));
    let text = agent::text(&format!("annotate {scratch}/s hidden"));
    assert!(text.contains("app.c:4"), "{text}");
    text.contains("the hot line")
}

pub fn links_do_not_lead_out_of_a_container() {
    // The container has nothing where the host has `outside`.
    let (inside, outside) = (Scratch::default(), Scratch::default());
    let out_of_it = |name: &str| {
        let path = format!("{outside}/{name}");
        [format!("../../../../../..{path}"), format!("/proc/self/root{path}"), path]
    };
    let is_named = |target: &str| {
        let report = trace_with_map(&inside, |map| {
            fs::write(format!("{inside}/names"), line("found")).unwrap();
            fs::write(format!("{outside}/names"), line("found")).unwrap();
            symlink(target, map).unwrap();
        });
        assert!(report.hits_in("found") + unnamed(&report) > 30, "{}", report.0["functions"]);
        report.hits_in("found") > 0
    };
    assert!(is_named("/tmp/names"));
    out_of_it("names").iter().for_each(|target| assert!(!is_named(target), "{target}"));

    fs::rename(build_c(&outside, "app", ""), format!("{inside}/app")).unwrap();
    assert!(!has_source(&inside), "the debug information has a path on the host");
    let moved = build_c(&outside, "app", &format!("-fdebug-prefix-map={outside}=/tmp"));
    fs::rename(moved, format!("{inside}/app")).unwrap();
    let source = format!("{inside}/app.c");
    for target in out_of_it("app.c") {
        symlink(&target, &source).unwrap();
        assert!(!has_source(&inside), "{target}");
        fs::remove_file(&source).unwrap();
    }
    fs::rename(format!("{outside}/app.c"), source).unwrap();
    assert!(has_source(&inside));
}

pub fn a_fifo_a_device_or_a_hole_is_not_read() {
    let scratch = Scratch::default();
    let app =
        build_c(&scratch, "app", &format!("-fdebug-prefix-map={scratch}=/tmp -Wl,--build-id=none"));
    let (source, debug) = (format!("{scratch}/app.c"), format!("{scratch}/app.debug"));
    run(&format!("objcopy --only-keep-debug {app} {debug}"));
    run(&format!("objcopy --strip-all --add-gnu-debuglink={debug} {app} {scratch}/stripped"));
    for kind in [FileType::Fifo, FileType::CharacterDevice, FileType::RegularFile] {
        let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
        let make = |path: &str| {
            let _ = fs::remove_file(path);
            // The device is /dev/zero, which has no end.
            mknodat(CWD, path, kind, Mode::from_raw_mode(0o644), makedev(1, 5)).unwrap();
            if kind.is_file() {
                let file = fs::File::options().write(true).open(path).unwrap();
                return file.set_len(TEN_GIGABYTES).unwrap();
            }
            inotify::add_watch(&watcher, path, inotify::WatchFlags::ACCESS).unwrap();
        };
        let report = trace_with_map(&scratch, make);
        assert!(unnamed(&report) > 30, "{kind:?}: {}", report.0["functions"]);
        assert_eq!(report.0["functions"].to_string().contains("limit of 1 GiB"), kind.is_file());
        make(&source);
        assert!(!has_source(&scratch));
        make(&debug);
        let report = agent::json(&format!("trace -- {scratch}/stripped"));
        assert!(report.user_share(|row| row["symbol"].is_null()) > 0.9, "{kind:?}");
        let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&watcher, &mut buffer);
        while let Ok(event) = events.next() {
            assert_eq!(event.events(), inotify::ReadFlags::IGNORED, "{kind:?} was read");
        }
    }
}

/// Gives the section of this type another place and size.
fn move_section(program: &str, kind: u32, offset: u64, size: u64) {
    let bytes = fs::read(program).unwrap();
    let headers = u64::from_le_bytes(bytes[0x28..0x30].try_into().unwrap()) as usize;
    let header = (headers..).step_by(64).find(|at| bytes[at + 4..at + 8] == kind.to_le_bytes());
    let file = fs::File::options().write(true).open(program).unwrap();
    file.write_all_at(bytemuck::bytes_of(&[offset, size]), header.unwrap() as u64 + 24).unwrap();
}

pub fn a_sparse_program_of_ten_gigabytes_costs_no_memory() {
    const SYMBOL_TABLE: u32 = 2;
    let scratch = Scratch::default();
    // A table of more than the limit, and one just below it.
    for (table, is_named) in [(None, true), (Some(24 << 28), false), (Some(24 << 24), false)] {
        let (app, cgroup) = (build_c(&scratch, "app", ""), Cgroup::default());
        table.into_iter().for_each(|size| move_section(&app, SYMBOL_TABLE, 1 << 20, size));
        fs::File::options().write(true).open(&app).unwrap().set_len(TEN_GIGABYTES).unwrap();
        let trace = Trace::start(&format!("--cgroup {cgroup} --sample cpu-clock:u"));
        output(cgroup.adopt(&mut command(&app)));
        await_holding(&trace, "app", false);
        let status = fs::read_to_string(format!("/proc/{}/status", trace.process.0.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        assert!(peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 200 << 10, "{peak}");
        let report = trace.stop();
        let share =
            report.user_share(|row| row["object"] == app && row["symbol"].is_string() == is_named);
        assert!(share > 0.9, "{table:?}: {}", report.0["functions"]);
    }
}

pub fn a_file_that_shrinks_keeps_the_names_that_were_read() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let (app, debug) = (format!("{scratch}/app"), format!("{scratch}/app.debug"));
    run(&format!("objcopy --only-keep-debug {} {debug}", workload::path()));
    run(&format!("objcopy --strip-all --add-gnu-debuglink={debug} {} {app}", workload::path()));
    let trace = Trace::start(&format!("--cgroup {cgroup} -o {scratch}/s"));
    let steps = format!("exec={app} spin=300 wait split=300");
    let mut workload = Workload::start(&cgroup, &steps);
    await_holding(&trace, "app.debug", true);
    pause(500);
    fs::File::options().write(true).open(&debug).unwrap().set_len(100).unwrap();
    workload.finish();
    let report = trace.stop();
    let lost = report.hits(|row| row["object"] == app && row["symbol"].is_null());
    assert!(report.hits_in("spin") > 50 && lost > 50, "{}", report.0["functions"]);
    assert!(!agent::text(&format!("annotate {scratch}/s spin")).contains("code.rs"));
}

pub fn a_hung_file_system_costs_only_its_own_names() {
    let (top, place) = (Cgroup::default(), Scratch::default());
    let [on_it, with_it, beside] = ["on-it", "with-it", "beside"].map(|name| top.child(name));
    // One has its program there, and one the `/tmp` in which its perf map is looked for.
    let program = fs::read(workload::path()).unwrap();
    let (mut first, first_mount) = in_private_mounts(|| {
        let fuse = Fuse::mount(&place.to_string(), program);
        let steps = format!("{place}/app wait spin=200 wait spin=200 wait");
        (Workload::start_program(&on_it, &steps), fuse)
    });
    let (mut second, second_mount) = in_private_mounts(|| {
        (
            Workload::start(&with_it, "wait anonymous=200 spin=200 wait"),
            Fuse::mount("/tmp", Vec::new()),
        )
    });
    let trace = Trace::start(&format!("--cgroup {top}"));
    first.step();
    trace.stop().assert_hot("spin");

    first_mount.hang();
    second_mount.hang();
    let trace = Trace::start(&format!("--cgroup {top}"));
    first.step();
    second.step();
    Workload::run(&beside, "spin=200");
    let report = trace.stop();
    let named = [&on_it, &with_it, &beside].map(|cgroup| {
        report.hits(|row| row["cgroup"] == cgroup.path && row["symbol"] == "spin") > 50
    });
    assert_eq!(named, [false, true, true], "{}", report.0["functions"]);
    assert!(
        report.hits(|row| row["object"] == format!("{place}/app")) > 50 && unnamed(&report) > 50
    );
    assert!(report.0["notes"].to_string().contains("did not answer"), "{}", report.0["notes"]);
}

pub fn names_outlast_the_process_that_reads_files() {
    let (cgroup, image, place) = (Cgroup::default(), Scratch::default(), Scratch::default());
    fs::copy(workload::path(), format!("{image}/app")).unwrap();
    let steps = format!("mount=overlay:{image}:{place} exec={place}/app spin=200 wait split=200");
    let trace = Trace::start(&format!("--cgroup {cgroup}"));
    let mut workload = Workload::start(&cgroup, &steps);
    let threads = fs::read_dir(format!("/proc/{}/task", trace.process.0.id())).unwrap().flatten();
    let children: String =
        threads.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
    kill_process(Pid::from_raw(children.trim().parse().unwrap()).unwrap(), Signal::TERM).unwrap();
    workload.finish();
    let report = trace.stop();
    assert!(report.hits_in("spin") > 50 && report.hits_in("hot_thirty") > 10, "{}", report.0);
}
