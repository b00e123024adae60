//! The agent as users get it: from an archive, from `cargo install`, and without root.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use agent_tests::agent::{self, NOBODY, Report, Trace, assert_fails};
use agent_tests::cgroup::Cgroup;
use agent_tests::rig::Feature;
use agent_tests::workload::{self, Workload};
use agent_tests::{Scratch, command, output};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet as Can, CapabilitySets};

use crate::assert_near;
use crate::doctor::check;

crate::tests! {
    the_archive_traces_with_no_library_in_sight: [Root, Release],
    the_archive_has_its_manual_and_licences: [Release, Native],
    what_cargo_installs_from_git_traces: [Root, Installed],
    two_capabilities_count_and_each_further_one_adds_its_part: [Root],
    tracepoints_need_only_leave_to_read_tracefs: [Root, Guest],
    a_command_gets_none_of_the_capabilities: [Root, V2],
    a_kernel_that_keeps_perf_for_root_is_named: [Root, Guest],
}

fn prefix(variable: &str) -> String {
    let prefix = std::env::var(variable).unwrap();
    assert!(
        !Path::new(&prefix).starts_with(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(""))
    );
    prefix
}

/// Traces a process of root's that began earlier, and checks the count of its page faults.
fn trace_workload(steps: &str, agent: impl Fn(&str) -> Command) -> Report {
    let cgroup = Cgroup::default();
    let mut workload = Workload::start(&cgroup, &format!("wait touch=5000 {steps} wait"));
    let mut trace = agent(&format!("trace --format json --cgroup {cgroup} --sample cpu-clock"));
    let trace = Trace::spawn(trace.current_dir("/"));
    workload.step();
    let report = trace.stop();
    assert_near("page faults", report.own(&cgroup.path, "page-faults"), 5000, 2.0);
    report
}

fn the_archive_traces_with_no_library_in_sight() {
    let agent = format!("{}/bin/agent", prefix("AGENT_TEST_RELEASE"));
    let without_libraries = format!("{} mount=tmpfs::/lib exec={agent}", workload::path());
    trace_workload("spin=500", |arguments| command(&format!("{without_libraries} {arguments}")))
        .assert_hot("spin");
}

fn the_archive_has_its_manual_and_licences() {
    let share = format!("{}/share", prefix("AGENT_TEST_RELEASE"));
    let read = |file: &str| fs::read_to_string(format!("{share}/{file}")).expect(file);
    let help = agent::text("--help");
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.take_while(|line| !line.is_empty());
    let commands = commands.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands: Vec<_> = commands.filter(|name| !["", "help"].contains(name)).collect();
    assert!(commands.contains(&"trace") && !commands.contains(&"manual"), "{help}");
    for name in commands {
        assert!(read(&format!("man/man1/agent-{name}.1")).contains(".SH SYNOPSIS"));
        assert!(read("man/man1/agent.1").contains(&format!("agent\\-{name}(1)")));
    }
    for script in ["zsh/site-functions/_agent", "fish/vendor_completions.d/agent.fish"] {
        assert!(read(script).contains("probe-branches"), "{script}");
    }
    let complete = format!(
        "source {share}/bash-completion/completions/agent
         COMP_WORDS=(agent trace --cgr) COMP_CWORD=2; _agent agent --cgr trace; echo $COMPREPLY"
    );
    assert_eq!(output(Command::new("bash").args(["-c", &complete])), "--cgroup\n");

    let libraries = read("doc/agent/THIRD-PARTY.txt");
    assert!(libraries.lines().any(|it| it.starts_with("inferno v") && it.ends_with("CDDL-1.0")));
    assert!(libraries.contains("COMMON DEVELOPMENT AND DISTRIBUTION LICENSE"));
    // A library under any other licence than these needs a line in the notice.
    let listed = libraries.lines().skip_while(|line| !line.starts_with("glibc "));
    for line in listed.take_while(|line| !line.is_empty()) {
        let (name, licence) = (line.split(' ').next().unwrap(), line.split_once(": ").unwrap().1);
        let is_usual =
            ["MIT", "Apache", "BSD", "Zlib", "ISC"].iter().any(|it| licence.contains(it));
        assert!(is_usual || read("doc/agent/NOTICE.md").contains(name), "{line}");
    }
}

fn what_cargo_installs_from_git_traces() {
    let agent = format!("{}/bin/agent", prefix("AGENT_TEST_INSTALLED"));
    trace_workload("spin=500", |arguments| command(&format!("{agent} {arguments}")))
        .assert_hot("spin");
}

/// Sets `kernel.perf_event_paranoid` in a guest, until it is dropped.
struct Paranoid(Option<Vec<u8>>);

impl Paranoid {
    const FILE: &str = "/proc/sys/kernel/perf_event_paranoid";

    fn set(level: &str) -> Self {
        let old = Feature::Guest.is_present().then(|| fs::read(Self::FILE).unwrap());
        old.iter().for_each(|_| fs::write(Self::FILE, level).unwrap());
        Self(old)
    }
}

impl Drop for Paranoid {
    fn drop(&mut self) {
        self.0.iter().for_each(|old| fs::write(Self::FILE, old).unwrap());
    }
}

/// The agent as a user with only `CAP_BPF`, `CAP_PERFMON` and `more`, as `setpriv` would run it.
fn capable(more: Can, arguments: &str, scratch: &Scratch) -> Command {
    let mut held = Can::BPF | Can::PERFMON | more;
    // Before Linux 5.11, maps count as locked memory.
    if rustix::system::uname().release().to_bytes().starts_with(b"5.10.") {
        held |= Can::SYS_RESOURCE;
    }
    let copy = format!("{scratch}/agent");
    if !fs::exists(&copy).unwrap() {
        fs::copy(agent_tests::program("agent"), &copy).unwrap();
    }
    let become_user = move || {
        thread::set_keep_capabilities(true)?;
        thread::set_thread_groups(&[])?;
        thread::set_thread_gid(Gid::from_raw(NOBODY))?;
        thread::set_thread_uid(Uid::from_raw(NOBODY))?;
        let sets = CapabilitySets { effective: held, permitted: held, inheritable: held };
        thread::set_capabilities(None, sets)?;
        Ok(held
            .iter()
            .try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))?)
    };
    let mut command = command(&format!("{copy} {arguments}"));
    // SAFETY: the closure makes only system calls.
    unsafe { command.current_dir("/").pre_exec(become_user) };
    command
}

fn two_capabilities_count_and_each_further_one_adds_its_part() {
    let (scratch, _paranoid) = (Scratch::default(), Paranoid::set("2"));
    let trace =
        |more| trace_workload("spin=300 kernel=200", |words| capable(more, words, &scratch));
    let named_in_kernel = |report: &Report| {
        report.hits(|row| row["object"] == "[kernel]" && row["symbol"].is_string())
    };

    let least = trace(Can::empty());
    assert!(least.hits(|_| true) > 0, "{}", least.0);
    assert_eq!((least.hits_in("spin"), named_in_kernel(&least)), (0, 0));
    let user = trace(Can::SYS_PTRACE | Can::DAC_READ_SEARCH);
    assert!(user.hits_in("spin") > 0 && named_in_kernel(&user) == 0, "{}", user.0);
    let kernel = trace(Can::SYSLOG);
    assert!(kernel.hits_in("spin") == 0 && named_in_kernel(&kernel) > 0, "{}", kernel.0);

    let doctor =
        |more| Report::parse(&output(&mut capable(more, "doctor --format json", &scratch)));
    let lacking = doctor(Can::SYSLOG);
    let detail = check(&lacking, "capabilities")["detail"].as_str().unwrap();
    assert!(detail.contains("CAP_SYS_PTRACE") && !detail.contains("CAP_SYSLOG"), "{detail}");
    assert_eq!(check(&lacking, "kernel-code")["status"], "absent");
    if Feature::Kcore.is_present() {
        let all = doctor(Can::SYSLOG | Can::SYS_RAWIO | Can::DAC_READ_SEARCH);
        assert_eq!(check(&all, "kernel-code")["status"], "present");
    }
}

fn tracepoints_need_only_leave_to_read_tracefs() {
    use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
    let (scratch, _paranoid) = (Scratch::default(), Paranoid::set("2"));
    let (cgroup, event) = (Cgroup::default(), "syscalls:sys_enter_close");
    let line = format!("trace --format json --cgroup {cgroup} -e {event} --filter 'fd == 999'");
    mount("tracefs", "/sys/kernel/tracing", "tracefs", MountFlags::empty(), None).unwrap();
    let traced = std::panic::catch_unwind(|| {
        let trace = Trace::spawn(&mut capable(Can::DAC_READ_SEARCH, &line, &scratch));
        Workload::run(&cgroup, "close=70:999");
        trace.stop()
    });
    unmount("/sys/kernel/tracing", UnmountFlags::DETACH).unwrap();
    assert_eq!(traced.unwrap().own(&cgroup.path, event), 70);
}

fn a_command_gets_none_of_the_capabilities() {
    let (scratch, _paranoid) = (Scratch::default(), Paranoid::set("2"));
    fs::copy(workload::path(), format!("{scratch}/app")).unwrap();
    // A cgroup that is delegated to the user, as a login session's is.
    let own = Cgroup::default();
    for file in ["", "cgroup.procs"] {
        std::os::unix::fs::chown(own.directory.join(file), Some(NOBODY), None).unwrap();
    }
    let line = format!("trace -- {scratch}/app cat=/proc/self/status");
    let printed = output(own.adopt(&mut capable(Can::empty(), &line, &scratch)));
    assert!(printed.contains("CapPrm:\t0000000000000000"), "{printed}");
}

/// The guests have Debian's kernels, which know this level.
fn a_kernel_that_keeps_perf_for_root_is_named() {
    let (scratch, _paranoid) = (Scratch::default(), Paranoid::set("3"));
    let line = format!("trace --cgroup {} -d 1ms", agent_tests::cgroup::mount().unwrap().display());
    let phrases = ["perf_event_paranoid", "CAP_SYS_ADMIN"];
    assert_fails(&mut capable(Can::empty(), &line, &scratch), 1, &phrases);
    output(&mut capable(Can::SYS_ADMIN, &line, &scratch));
}
