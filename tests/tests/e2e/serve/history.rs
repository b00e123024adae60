//! The history on disk, and `agent snapshot`.

use std::fs;
use std::time::UNIX_EPOCH;

use agent_tests::agent::{self, assert_fails, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::crafted::{Crafted, SECOND};
use agent_tests::daemon::{self, Daemon, TOKEN, history_files, token_option};
use agent_tests::{Scratch, eventually};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::metrics::{await_faults, touch};
use crate::assert_near;

/// Waits until all that has happened so far is in a file.
pub fn await_saving(state: &str) {
    for _ in 0..2 {
        let newest = history_files(state).pop();
        eventually("another file", || (history_files(state).pop() > newest).then_some(()));
    }
}

pub fn history_outlives_sigterm_kill_and_damage() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    // It is too long for the address of a socket.
    let (child, state) = (top.child("child"), format!("{scratch}/{}/state", "long".repeat(30)));
    let start = |interval: &str| {
        Daemon::spawn(
            &mut agent::agent(&format!("serve --cgroup {top} --interval {interval}")),
            &state,
        )
    };
    let assert_faults = |truth| {
        let report = daemon::snapshot(&state, "--since 1h");
        assert_near("page faults", report.own(&child.path, "page-faults"), truth, 1.0);
        report
    };
    let daemon = start("1h");
    touch(&top, &child, 1000);
    assert_eq!(daemon.terminate(), "");
    assert_faults(1000);

    let daemon = start("200ms");
    touch(&top, &child, 2000);
    await_saving(&state);
    drop(daemon);
    assert_faults(3000);
    let output = agent::agent(&format!("snapshot --state-dir {state} -o -")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("`agent serve` is not running"));
    let too_recent =
        agent::agent(&format!("snapshot --state-dir {state} --since 1ms -o -")).output();
    assert!(String::from_utf8_lossy(&too_recent.unwrap().stderr).contains("give a longer --since"));

    let (first, partial) = (&history_files(&state)[0], format!("{state}/.partial-snapshot-abc"));
    fs::write(first, &fs::read(first).unwrap()[..100]).unwrap();
    fs::write(&partial, "AGENT").unwrap();
    let daemon = start(&format!("1h -o {scratch}/run"));
    touch(&top, &child, 4000);
    let report = assert_faults(6000);
    assert!(report.0["notes"].to_string().contains("is damaged"), "{}", report.0["notes"]);
    assert!(!fs::exists(partial).unwrap());
    assert_near(
        "the present",
        daemon.snapshot("--since 1ms").own(&child.path, "page-faults"),
        4000,
        1.0,
    );
    daemon.terminate();
    let run = agent::json(&format!("report {scratch}/run"));
    assert_near("the last run", run.own(&child.path, "page-faults"), 4000, 1.0);
}

pub fn history_is_bounded_by_age_and_by_bytes() {
    for (bound, most) in [("--history-age 450ms", 6), ("--history-size 12KiB", 3)] {
        let (top, scratch) = (Cgroup::default(), Scratch::default());
        let daemon = Daemon::start(&scratch, &format!("--cgroup {top} --interval 100ms {bound}"));
        fs::write(format!("{}/notes.txt", daemon.state), "not the agent's").unwrap();
        (0..5).for_each(|_| await_saving(&daemon.state));
        let state = daemon.state.clone();
        daemon.terminate();
        let files = history_files(&state).len();
        assert!((1..=most + 1).contains(&files), "{files} files with {bound}");
        assert!(files == most || bound.contains("age"), "{files} files with {bound}");
        assert!(fs::exists(format!("{state}/notes.txt")).unwrap());
        assert!(number(&daemon::snapshot(&state, "").0["duration_ns"]) > 0);
    }
}

pub fn a_day_is_merged_and_too_much_is_refused() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let (state, now) = (format!("{scratch}/state"), UNIX_EPOCH.elapsed().unwrap().as_secs());
    fs::create_dir(&state).unwrap();
    for minute in 0..1440 {
        let start = (now - 60 * (minute + 1)) * SECOND;
        let mut interval = Crafted::new("node", 0..60, &["page-faults"]);
        interval.snapshot.start_unix_ns = start as i64;
        interval.cgroup("/small", &[1]).stack(&["main", "work"], 1);
        if minute < 100 {
            // Each of these minutes has a function of its own, with 2 MiB of code.
            interval.cgroup("/large", &[1]).stack(&[format!("large{minute}")], 1);
            let function = interval.snapshot.functions.last_mut().unwrap();
            (function.size, function.code) = (2 << 20, vec![0x90; 2 << 20]);
        }
        interval.save(&format!("{state}/{start}-{}.snapshot", start + 60 * SECOND));
    }
    for (since, minutes) in [("1day", 1440), ("1h", 60)] {
        let report = daemon::snapshot(&state, &format!("--since {since} --cgroup small"));
        // The test itself takes time, in which an interval can drop out.
        let counted = report.own("/small", "page-faults");
        assert!((minutes - 1..=minutes).contains(&counted), "{counted} minutes in {since}");
        assert_eq!(report.hits_in("work"), counted);
        assert_eq!(number(&report.0["duration_ns"]), counted * 60 * SECOND);
    }

    let daemon = Daemon::start(
        &scratch,
        &format!("--cgroup {top} --sample none {}", token_option(&scratch)),
    );
    let (status, why) = daemon.get("/snapshot?since=2h", Some(TOKEN));
    assert!(status == 503 && String::from_utf8_lossy(&why).contains("ask for less time"));
    assert!(daemon.memory("VmHWM") < 190.0, "{} MiB", daemon.memory("VmHWM"));
    assert_eq!(daemon.get("/snapshot?since=5m", Some(TOKEN)).0, 200);
}

pub fn a_full_disk_stops_history_and_not_metrics() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let (child, state) = (top.child("child"), format!("{scratch}/state"));
    fs::create_dir(&state).unwrap();
    let on_small_disk = || {
        // SAFETY: the table of descriptors stays shared. Only this thread gets the namespace.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        mount("none", &state, "tmpfs", MountFlags::empty(), c"size=256k").unwrap();
        assert!(fs::write(format!("{state}/filler"), vec![1; 1 << 20]).is_err());

        let daemon = Daemon::start(&scratch, &format!("--cgroup {top} --interval 100ms"));
        daemon.await_metrics("failures", |it| it.sum("agent_history_failures_total", &[]) >= 3.0);
        touch(&top, &child, 2000);
        await_faults(&daemon, &child.path, 2000);
        assert_eq!(daemon.get("/healthz", None).0, 200);
        assert!(history_files(&state).is_empty());

        fs::remove_file(format!("{state}/filler")).unwrap();
        await_saving(&state);
        let said = daemon.terminate();
        assert_eq!(said.matches("No space left").count(), 1, "{said}");
        assert!(said.contains("saved again"), "{said}");
        assert!(daemon::snapshot(&state, "").list("notes").is_empty());
    };
    std::thread::scope(|scope| scope.spawn(on_small_disk).join().unwrap());
}

pub fn bad_settings_are_refused_with_their_cause() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let daemon = Daemon::start(&scratch, &format!("--cgroup {top} --sample none"));
    fs::write(format!("{scratch}/empty"), "\n").unwrap();
    for (options, status, phrase) in [
        (format!("--state-dir {}/", daemon.state), 1, "another `agent serve`"),
        (format!("--state-dir {scratch}/empty"), 1, "--state-dir"),
        (format!("--listen {}", daemon.address), 1, "in use"),
        (format!("--token-file {scratch}/empty"), 1, "it is empty"),
        (format!("--token-file {scratch}/missing"), 1, "No such file"),
        ("--listen 127.0.0.1".into(), 2, "an address and a port"),
        ("--history-size lots".into(), 2, "2GiB"),
        ("--interval 1ms".into(), 2, "100ms"),
    ] {
        let mut command = agent::agent(&format!("serve --cgroup {top} {options}"));
        command
            .env("AGENT_STATE_DIR", format!("{scratch}/other"))
            .env("AGENT_LISTEN", "127.0.0.1:0");
        assert_fails(&mut command, status, &[phrase]);
    }
    // The first daemon still has its socket.
    assert_eq!(daemon.snapshot("").paths(), [&top.path]);
    let snapshot = format!("snapshot --state-dir {scratch}/missing -o {scratch}/out");
    assert_fails(&mut agent::agent(&snapshot), 1, &["there is no", "--state-dir"]);
}
