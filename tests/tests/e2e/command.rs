//! `trace -- COMMAND`, and the agent as a process.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use agent_tests::agent::{self, NOBODY, Report};
use agent_tests::cgroup::Cgroup;
use agent_tests::workload::{self, Process};
use agent_tests::{Scratch, output};

crate::tests! {
    the_command_runs_in_a_fresh_cgroup_and_gives_its_status: [Root],
    the_command_runs_as_the_user_who_called_sudo: [Root],
    the_duration_ends_the_command: [Root],
    a_terminal_gets_progress_and_colour: [Root],
}

pub fn children(cgroup: &Cgroup) -> usize {
    fs::read_dir(&cgroup.directory).unwrap().flatten().filter(|entry| entry.path().is_dir()).count()
}

fn the_command_runs_in_a_fresh_cgroup_and_gives_its_status() {
    let top = Cgroup::default();
    let line = format!(
        "trace --cgroup {top} --format json -- {} say=noise touch=500 exit=7",
        workload::path()
    );
    let ended = agent::agent(&line).output().unwrap();
    assert_eq!(ended.status.code(), Some(7));
    assert!(String::from_utf8_lossy(&ended.stderr).contains("noise"));
    let report = Report::parse(&String::from_utf8_lossy(&ended.stdout));
    let [_, fresh] = report.paths()[..] else { panic!("{}", report.0) };
    assert!(report.own(fresh, "page-faults") > 500 && report.own(&top.path, "page-faults") == 0);

    let missing =
        agent::agent(&format!("trace --cgroup {top} -- /no/such/program")).output().unwrap();
    assert!(
        String::from_utf8_lossy(&missing.stderr).contains("cannot run /no/such/program")
            && !missing.status.success()
    );
    assert_eq!(children(&top), 0);
}

fn the_command_runs_as_the_user_who_called_sudo() {
    let scratch = Scratch::default();
    fs::copy(workload::path(), format!("{scratch}/app")).unwrap();
    let mut trace = agent::agent(&format!("trace -o {scratch}/s -- {scratch}/app ids"));
    let printed =
        output(trace.env("SUDO_UID", NOBODY.to_string()).env("SUDO_GID", NOBODY.to_string()));
    assert_eq!(printed.lines().next(), Some("65534"));
    assert_eq!(fs::metadata(format!("{scratch}/s")).unwrap().uid(), NOBODY);
}

fn the_duration_ends_the_command() {
    let top = Cgroup::default();
    agent::json(&format!("trace --cgroup {top} -d 0.3 -- {} spin=600000", workload::path()))
        .assert_hot("spin");
    assert_eq!(
        (children(&top), fs::read_to_string(format!("{top}/cgroup.procs")).unwrap()),
        (0, String::new())
    );
}

fn a_terminal_gets_progress_and_colour() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let (terminal, cgroup) = (ioctl_tiocgptpeer(&screen, flags).unwrap(), Cgroup::default());
    let mut trace = agent::agent(&format!("trace --cgroup {cgroup} -d 700ms"));
    let _agent = Process::spawn(
        trace.env("TERM", "xterm").stdout(terminal.try_clone().unwrap()).stderr(terminal),
    );
    drop(trace);
    let mut shown = Vec::new();
    // The read fails when the last writer has gone.
    let _ = fs::File::from(screen).read_to_end(&mut shown);
    let shown = String::from_utf8_lossy(&shown);
    assert!(shown.contains("s, 0 samples") && shown.contains("\x1b[1mCounters"), "{shown:?}");

    let piped = agent::agent(&format!("trace --cgroup {cgroup} -d 300ms")).output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&piped.stderr),
        format!("tracing {} for 300ms\n", cgroup.path)
    );
}
