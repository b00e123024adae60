//! `agent top` in a real terminal.

mod tmux;

use agent_tests::agent::{self, assert_fails};
use agent_tests::cgroup::Cgroup;
use agent_tests::crafted::Crafted;
use agent_tests::stepper;
use agent_tests::workload::Workload;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, Signal, kill_process, pidfd_open};

use self::tmux::Tmux;
use crate::html::{named, shop};

crate::tests! {
    a_live_view_leads_from_cgroups_to_source_lines: [Root, Native, Tools],
    a_snapshot_is_sorted_searched_and_annotated: [Native, Tools],
    a_perf_data_has_its_branches: [Native, Tools],
    names_cannot_act_on_a_terminal_of_any_size: [Native, Tools],
    every_way_out_restores_the_terminal: [Native, Tools],
    what_it_cannot_do_is_named: [],
}

fn browse(crafted: &Crafted, options: &str) -> Tmux {
    let tmux = Tmux::start();
    crafted.save(&format!("{}/s", tmux.scratch));
    tmux.agent(&format!("top {}/s {options}", tmux.scratch));
    tmux.see(&["Enter functions"]);
    tmux
}

fn a_live_view_leads_from_cgroups_to_source_lines() {
    let (top, tmux) = (Cgroup::default(), Tmux::start());
    let sleepy = top.child("sleepy");
    let mut sleeper = Workload::start(&sleepy, "wait sleep=600000");
    sleeper.release();
    tmux.agent(&format!(
        "top --cgroup {top} -I 300ms -e cpu-clock,major-faults,syscalls:sys_enter_clock_nanosleep"
    ));
    tmux.see(&["live, last", "▼cpu-clock", "/sleepy"]);
    let busy = top.child("busy");
    let mut spinner = Workload::start(&busy, "wait split=600000");
    spinner.release();
    tmux.see(&["/busy", "/sleepy"]);
    tmux.press("Right Right Right");
    tmux.see(&["▼syscalls:sys_enter_clock_nanosleep", "/sleepy", "/busy"]);

    tmux.press("/ BUSY Enter Enter");
    tmux.see(&[&busy.path, "share samples object function", "workload hot_seventy", "hot_thirty"]);
    tmux.press("/ hot_seventy Enter Enter");
    let first = if cfg!(target_arch = "x86_64") { "> dec %" } else { "> subs x" };
    let annotated = ["> hot_seventy", "local period", "code.rs:", "count_down, inlined at", first];
    tmux.see(&annotated);

    // The lines are read once, and outlast the ten refreshes that the view sums.
    let mut screens = std::collections::HashSet::new();
    while screens.len() < 25 {
        screens.insert(tmux.wait(|screen| !screens.contains(screen)));
    }
    tmux.press("Space");
    let paused = tmux.see(&["paused", "q quit"]);
    assert!(annotated.iter().all(|part| paused.contains(part)), "{paused}");
    drop(spinner);
    crate::pause(1000);
    assert_eq!(tmux.see(&[]), paused);
    tmux.press("Space");
    tmux.see(&["live, last", "0 samples, 0.00% of"]);
    tmux.press("q");
    tmux.assert_restored(0);
}

fn a_snapshot_is_sorted_searched_and_annotated() {
    let mut shop = shop();
    shop.snapshot.events.push("cycles".into());
    shop.snapshot.notes.push("a note of the snapshot".into());
    let tmux = browse(&shop, "");
    let [all, db, web] =
        ["321 110 0 /pods\n", "300 50 0 bank/db /pods/db\n", "20 60 0 shop/web/nginx /pods/web\n"];
    tmux.see(&["over 10.000 s", "[notes: see ?]", all, db, web, "1 0 0 /pods (its own tasks)"]);
    tmux.press(">");
    tmux.see(&["▼cpu-clock samples", all, web, db]);
    tmux.press("r");
    tmux.see(&["▲cpu-clock samples", db, web, all]);
    tmux.press("?");
    tmux.see(&["pause a live view", "a note of the snapshot"]);
    tmux.press("x / nginx Enter");
    tmux.wait(|screen| screen.contains(web) && !screen.contains(db));
    tmux.press("Enter");
    tmux.see(&[
        "/pods/web",
        "60 samples of cpu-clock",
        "50.00% 30 app parse\n33.33% 20 app copy\n",
    ]);
    tmux.press("e");
    tmux.see(&["0 samples of cycles", "this cgroup has no samples"]);
    tmux.press("e Escape");
    tmux.see(&[web, "/nginx Enter functions"]);
    tmux.press("Escape");
    tmux.see(&[db, web]);
    tmux.press("End Enter Enter");
    for (kind, share) in [
        ("local period", 51.72),
        ("global period", 37.5),
        ("local hits", 15.15),
        ("global hits", 9.09),
    ] {
        tmux.see(&["/pods > copy", kind, "app.c:", &format!("\n{share:.2} 0x8\n")]);
        tmux.press("%");
    }

    let narrowed = browse(&shop, "--cgroup /pods/db/ -e CPU-CLOCK");
    narrowed.see(&["1 in all", "300 50 bank/db /pods/db\n"]);
}

fn a_perf_data_has_its_branches() {
    let tmux = Tmux::start();
    let file = crate::branches::stepped(&tmux.scratch, stepper::ANY);
    tmux.agent(&format!("top - < {file}"));
    tmux.see(&["▼samples cgroup"]);
    tmux.press("Enter / thirty_percent Enter Enter");
    tmux.see(&["nop", "ret"]);
    tmux.see(&["taken 30.00% of 1,000, predicted 75.00%"]);
    tmux.resize(140, 6);
    assert!(!tmux.see(&[]).contains(" nop\n"));
    tmux.press("Home / NOP Enter");
    tmux.see(&[" nop\n"]);
    tmux.press("/ zebra");
    tmux.see(&["there is none"]);
}

fn names_cannot_act_on_a_terminal_of_any_size() {
    const NAME: &str = "\x1b]2;owned\x07\n\u{9b}界";
    const SHOWN: &str = r"\u{1b}]2;owned\u{7}\n\u{9b}界";
    let tmux = browse(&named(NAME), "");
    for (key, mark, names) in
        [("x", "sort", 3), ("Enter", "e event", 4), ("Enter", "Tab", 5), ("?", "Notes", 5)]
    {
        tmux.press(key);
        tmux.wait(|screen| screen.contains(mark) && screen.matches(SHOWN).count() == names);
    }
    assert_ne!(tmux.show("#{pane_title}"), "owned");
    for [width, height] in [["1", "1"], ["7", "4"], ["30", "5"]] {
        tmux.run(&["resize-window", "-x", width, "-y", height]);
        tmux.press("x BSpace BSpace PageDown > Enter Enter Tab / 界 Enter n ?");
        crate::pause(100);
    }
    tmux.resize(150, 40);
    tmux.press("Up");
    tmux.see(&["Notes", SHOWN]);
    tmux.press("q");
    tmux.assert_restored(0);
}

fn every_way_out_restores_the_terminal() {
    let tmux = browse(&shop(), "");
    let again = || {
        tmux.agent(&format!("top {}/s", tmux.scratch));
        tmux.see(&["Enter functions"]);
        assert_eq!(tmux.show("#{alternate_on} #{cursor_flag}"), "1 0");
    };
    tmux.press("/ q C-c");
    tmux.assert_restored(0);
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT] {
        again();
        kill_process(tmux.child(), signal).unwrap();
        tmux.assert_restored(0);
    }
    tmux.agent("top /dev/null");
    tmux.see(&["error: cannot read /dev/null"]);
    tmux.assert_restored(1);

    again();
    let process = pidfd_open(tmux.child(), PidfdFlags::empty()).unwrap();
    drop(tmux);
    let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
    assert_eq!(poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience)), Ok(1));
}

fn what_it_cannot_do_is_named() {
    assert_fails(&mut agent::agent("top file"), 1, &["needs a terminal", "agent report"]);
    assert_fails(&mut agent::agent("top file -F 99"), 2, &["-F is for a live view"]);
    assert_fails(&mut agent::agent("top -I 5"), 2, &["give a unit"]);
}
