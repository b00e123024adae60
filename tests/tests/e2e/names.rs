//! Samples get the right names, or none.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use agent_tests::agent::{self, Report, Trace};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, command, output};
use rustix::fs::inotify;
use rustix::process::Signal;

use crate::{assert_near, pause};

crate::tests! {
    shared_libraries_and_the_vdso: [Root],
    code_without_a_file_is_counted_but_unnamed: [Root],
    a_process_from_before_the_trace_that_exits_during_it: [Root],
    a_fork_of_a_process_from_before_the_trace: [Root],
    a_process_whose_main_thread_has_gone: [Root],
    a_thousand_runs_of_two_milliseconds: [Root, Tools],
    short_runs_inside_a_container: [Root],
    a_long_process_after_a_storm_that_overflows_the_records: [Root, Native],
    two_containers_with_different_programs_at_one_path: [Root],
    a_deleted_or_replaced_program: [Root],
    a_program_that_is_overwritten_between_runs: [Root],
    a_program_that_changed_before_it_was_seen_is_unnamed: [Root],
    a_library_that_takes_the_place_of_another: [Root, Tools],
    the_agent_in_a_pid_namespace_with_its_target_one_deeper: [Root],
    a_program_outside_the_selection_is_never_opened: [Root],
    the_files_of_an_ended_process_are_let_go: [Root],
}

/// Writes the workload with its function `spin` under another name. The build id stays the same.
fn write_variant(path: &str, name: &[u8; 4]) {
    let mut bytes = fs::read(workload::path()).unwrap();
    let places: Vec<_> =
        (0..bytes.len() - 6).filter(|at| bytes[*at..].starts_with(b"\0spin\0")).collect();
    places.into_iter().for_each(|at| bytes[at + 1..at + 5].copy_from_slice(name));
    fs::write(path, bytes).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

fn shared_libraries_and_the_vdso() {
    let report = agent::json(&format!("trace -- {} libc=200 vdso=200", workload::path()));
    let in_libc = report.hits(|row| {
        row["symbol"] == "rand_r" && row["object"].as_str().unwrap().contains("libc.so")
    });
    let in_vdso = |row: &serde_json::Value| row["object"] == "[vdso]";
    let named = report.hits(|row| {
        in_vdso(row) && row["symbol"].as_str().is_some_and(|name| name.ends_with("clock_gettime"))
    });
    assert!(
        in_libc > 30 && named > 10 && named == report.hits(in_vdso),
        "{}",
        report.0["functions"]
    );
}

fn code_without_a_file_is_counted_but_unnamed() {
    let report = agent::json(&format!("trace -- {} anonymous=300", workload::path()));
    assert!(
        report.user_share(|row| row["object"] == "[anonymous]" && row["symbol"].is_null()) > 0.8,
        "{}",
        report.0
    );
}

/// Traces steps that have started and reached a `wait`, to their end.
fn trace_the_rest(steps: &str, meanwhile: impl FnOnce()) -> Report {
    let cgroup = Cgroup::default();
    let mut workload = Workload::start(&cgroup, steps);
    meanwhile();
    let trace = Trace::start(&format!("--cgroup {cgroup}"));
    workload.finish();
    trace.stop()
}

fn a_process_from_before_the_trace_that_exits_during_it() {
    trace_the_rest("wait spin=150", || ()).assert_hot("spin");
}

fn a_fork_of_a_process_from_before_the_trace() {
    trace_the_rest("wait fork fork spin=150", || ()).assert_hot("spin");
}

fn a_process_whose_main_thread_has_gone() {
    trace_the_rest("orphan-thread wait spin=150", || ()).assert_hot("spin");
}

fn a_thousand_runs_of_two_milliseconds() {
    let report = agent::json(&format!("trace -- {} times=1000 spin=2", workload::path()));
    assert_near(
        "named samples",
        report.hits(|row| row["symbol"].is_string()),
        report.hits(|_| true),
        1.0,
    );
    assert!(report.hits_in("spin") > 1500, "{}", report.0["functions"]);
}

fn short_runs_inside_a_container() {
    let (image, place) = (Scratch::default(), Scratch::default());
    write_variant(&format!("{image}/app"), b"mine");
    let steps = format!("mount=overlay:{image}:{place} exec={place}/app times=40 spin=5");
    let report = agent::json(&format!("trace -- {} {steps}", workload::path()));
    let missed = report.hits(|row| {
        row["symbol"].is_null() && !row["reason"].as_str().unwrap().contains("stripped")
    });
    let named =
        report.hits(|row| row["object"] == format!("{place}/app") && row["symbol"] == "mine");
    assert!(named > 50 && missed * 20 < named, "{}", report.0["functions"]);
}

fn a_long_process_after_a_storm_that_overflows_the_records() {
    let cgroup = Cgroup::default();
    let trace = Trace::start(&format!("--cgroup {cgroup} --sample cpu-clock:u"));
    trace.process.signal(Signal::STOP);
    Workload::run(&cgroup, "pin=0 times=1500");
    let mut long = Workload::start(&cgroup, "pin=0 wait spin=600");
    trace.process.signal(Signal::CONT);
    pause(50);
    long.finish();
    let report = trace.stop();
    assert!(
        agent::number(&report.0["lost"]["mapping_gaps"]) > 0 && report.hits_in("spin") > 400,
        "{}",
        report.0
    );
}

fn two_containers_with_different_programs_at_one_path() {
    let (top, place) = (Cgroup::default(), Scratch::default());
    write_variant(&format!("{place}/app"), b"host");
    // The first starts before the trace. Both are gone before it ends.
    let mut containers = [
        ("bind", "left", "exec=APP wait"),
        ("overlay", "this", "exec=APP wait"),
        ("overlay", "that", "wait exec=APP"),
    ]
    .map(|(mount, name, steps)| {
        let (cgroup, image) = (top.child(name), Scratch::default());
        write_variant(&format!("{image}/app"), name.as_bytes().try_into().unwrap());
        let steps = format!(
            "mount={mount}:{image}:{place} {} spin=400",
            steps.replace("APP", &format!("{place}/app"))
        );
        (Workload::start(&cgroup, &steps), cgroup, image, name)
    });
    let trace = Trace::start(&format!("--cgroup {top}"));
    containers.iter_mut().for_each(|(workload, ..)| workload.finish());
    let report = trace.stop();
    for (_, cgroup, _, name) in &containers {
        let hits = report.hits(|row| row["symbol"] == *name && row["cgroup"] == cgroup.path);
        assert!(hits > 40 && hits == report.hits_in(name), "{name}: {}", report.0["functions"]);
    }
    assert_eq!(report.hits_in("host"), 0);
}

fn a_deleted_or_replaced_program() {
    let scratch = Scratch::default();
    let app = format!("{scratch}/app");
    for steps in [format!("exec={app} remove={app} wait"), format!("wait exec={app} remove={app}")]
    {
        write_variant(&app, b"gone");
        let replace = || {
            if !fs::exists(&app).unwrap() {
                write_variant(&app, b"next");
            }
        };
        let report = trace_the_rest(&format!("{steps} spin=200"), replace);
        report.assert_hot("gone");
        assert!(report.hits(|row| row["object"] == app) >= report.hits_in("gone"));
    }
}

fn a_program_that_is_overwritten_between_runs() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let trace = Trace::start(&format!("--cgroup {cgroup}"));
    for name in [b"old_", b"new_"] {
        write_variant(&format!("{scratch}/app"), name);
        pause(20);
        Workload::run(&cgroup, &format!("exec={scratch}/app spin=600"));
    }
    let report = trace.stop();
    let shares = ["old_", "new_"].map(|name| report.user_share(|row| row["symbol"] == name));
    assert!(shares.iter().all(|share| (0.35..0.65).contains(share)), "{}", report.0["functions"]);
}

fn a_program_that_changed_before_it_was_seen_is_unnamed() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let app = format!("{scratch}/app");
    // Removing the file first lets the new one have its inode number.
    for remove in [false, true] {
        write_variant(&app, b"true");
        let trace = Trace::start(&format!("--cgroup {cgroup}"));
        trace.process.signal(Signal::STOP);
        Workload::run(&cgroup, &format!("exec={app} spin=150"));
        remove.then(|| fs::remove_file(&app).unwrap());
        write_variant(&app, b"fake");
        trace.process.signal(Signal::CONT);
        let report = trace.stop();
        assert!(
            report.user_share(|row| row["object"] == app && row["symbol"].is_null()) > 0.8,
            "{}",
            report.0
        );
        assert_eq!(report.hits_in("fake"), 0);
    }
}

fn a_library_that_takes_the_place_of_another() {
    let scratch = Scratch::default();
    for name in ["first", "other"] {
        let source = format!(
            "__attribute__((noinline)) void {name}(void) {{ for (volatile int i = 0; i < 99999; i++); }}\n"
        );
        fs::write(
            format!("{scratch}/{name}.c"),
            source + &format!("void work(void) {{ {name}(); }}"),
        )
        .unwrap();
        output(&mut command(&format!(
            "gcc -O1 -shared -fPIC {scratch}/{name}.c -o {scratch}/{name}.so"
        )));
    }
    let report = agent::json(&format!(
        "trace -- {} library={scratch}/first.so library={scratch}/other.so",
        workload::path()
    ));
    // Each runs for 700 ms. The drain in which they change places loses its names.
    for name in ["first", "other"] {
        let share = report.user_share(|row| {
            row["symbol"] == name && row["object"] == format!("{scratch}/{name}.so")
        });
        assert!((0.25..0.53).contains(&share), "{}", report.0["functions"]);
    }
}

fn the_agent_in_a_pid_namespace_with_its_target_one_deeper() {
    let (agent, workload) = (agent_tests::program("agent"), workload::path());
    let line = format!(
        "{workload} pid-namespace exec={} trace --format json -- {workload} pid-namespace spin=200",
        agent.display()
    );
    Report::parse(&output(command(&line).env_remove("SUDO_UID"))).assert_hot("spin");
}

fn a_program_outside_the_selection_is_never_opened() {
    let (selected, outside, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let watcher =
        inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC).unwrap();
    let trace = Trace::start(&format!("--cgroup {selected}"));
    for (cgroup, name, expected) in [(&outside, "outside", false), (&selected, "inside", true)] {
        write_variant(&format!("{scratch}/{name}"), b"spin");
        let mut workload =
            Workload::start(cgroup, &format!("exec={scratch}/{name} wait spin=400 wait"));
        let watched = inotify::WatchFlags::OPEN | inotify::WatchFlags::ACCESS;
        inotify::add_watch(&watcher, format!("{scratch}/{name}"), watched).unwrap();
        workload.step();
        assert_eq!(rustix::io::read(&watcher, &mut [0; 4096]).is_ok(), expected, "{name}");
    }
    trace.stop();
}

fn the_files_of_an_ended_process_are_let_go() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    write_variant(&format!("{scratch}/app"), b"spin");
    let trace = Trace::start(&format!("--cgroup {cgroup} -o {scratch}/s"));
    let holds = || {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", trace.process.0.id())).unwrap().flatten();
        descriptors
            .filter_map(|link| fs::read_link(link.path()).ok())
            .any(|file| file.ends_with("app"))
    };
    let mut workload = Workload::start(&cgroup, &format!("exec={scratch}/app spin=400 wait"));
    assert!(holds());
    workload.finish();
    assert!((0..200).any(|_| !(pause(50), holds()).1), "it is still open after ten seconds");
    trace.stop();
    assert!(agent::text(&format!("annotate {scratch}/s spin")).contains("code.rs:"));
}
