//! Finds out what a host can do, by trying each thing.

mod capabilities;
mod host;

use std::fs;

use anyhow::Result;
use serde::Serialize;

use self::host::Host;
use crate::event::pmu::Pmu;
use crate::resolve::Kernel;

#[derive(Clone, Copy, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Present,
    Absent,
    Unknown,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    /// What does not work as things are, and what to do about it.
    pub lost: Option<&'static str>,
    pub remedy: Option<&'static str>,
}

type Finding = (Status, String);

fn finding(tried: Result<String>) -> Finding {
    tried.map_or_else(
        |error| (Status::Absent, format!("{error:#}")),
        |detail| (Status::Present, detail),
    )
}

fn not_tried() -> Finding {
    (Status::Unknown, "could not try without root".into())
}

/// `refusal` says why this process may not trace.
pub fn examine(pmus: &[Pmu], refusal: Option<&str>) -> Vec<Check> {
    let privileged = refusal.is_none();
    let host = Host { pmus, privileged };
    let as_root = |attempt: &dyn Fn() -> Finding| if privileged { attempt() } else { not_tried() };
    let kernel = Kernel::load();
    let everything = "all tracing; report and annotate still work";
    let findings = [
        (
            "kernel",
            host.kernel(),
            everything,
            "use Linux 5.10 or later, with BPF events and without lockdown=confidentiality",
        ),
        (
            "btf",
            host.btf(),
            everything,
            "use a kernel built with CONFIG_DEBUG_INFO_BTF, as distributions' are",
        ),
        (
            "privileges",
            match refusal {
                None => (Status::Present, "may load BPF programs and open perf events".into()),
                Some(reason) => (Status::Absent, reason.into()),
            },
            everything,
            "use sudo, or a privileged container",
        ),
        (
            "cgroups",
            host.cgroups(),
            everything,
            "mount cgroup v2; in a container, mount the host's /sys/fs/cgroup",
        ),
        (
            "cgroup-scope",
            as_root(&|| finding(host.cgroup_scope())),
            "--scope cgroup; hardware events then hold their counters all the time",
            "enable any controller in the root's cgroup.subtree_control, or name cgroups in the perf_event hierarchy",
        ),
        (
            "tracefs",
            host.tracefs(),
            "tracepoints",
            "use a kernel built with CONFIG_EVENT_TRACING; without root, mount it at /sys/kernel/tracing",
        ),
        (
            "pmu",
            host.pmu(),
            "cycles, instructions, IPC, cache and branch events; samples use cpu-clock",
            "use bare metal, or a virtual machine with a virtual PMU",
        ),
        (
            "branch-records",
            host.branch_records(),
            "-b and -j; --probe-branches still measures how often hot branches are taken",
            "use Intel LBR, AMD BRS or LbrExtV2, or Arm BRBE; hypervisors seldom pass them on",
        ),
        (
            "breakpoints",
            host.breakpoints(),
            "--probe-branches",
            "use a hypervisor that offers debug registers",
        ),
        (
            "kernel-symbols",
            match kernel.some_function() {
                Some(_) => (Status::Present, "/proc/kallsyms has addresses".into()),
                None => as_root(&|| (Status::Absent, "/proc/kallsyms hides its addresses".into())),
            },
            "the names of kernel functions",
            "set kernel.kptr_restrict to 1 or 0",
        ),
        (
            "kernel-code",
            match kernel.some_function().filter(|address| kernel.has_code_at(*address)) {
                Some(_) => (Status::Present, "/proc/kcore can be read".into()),
                None if fs::metadata("/proc/kcore").is_err() => {
                    (Status::Absent, "there is no /proc/kcore".into())
                }
                None => as_root(&|| {
                    (Status::Absent, "no function could be read from /proc/kcore".into())
                }),
            },
            "the disassembly of kernel functions; they show offsets and percentages",
            "use a kernel built with CONFIG_PROC_KCORE; in a container, leave /proc unmasked",
        ),
    ];
    let checks = findings.map(|(name, (status, detail), lost, remedy)| {
        let absent = status == Status::Absent;
        Check {
            name,
            status,
            detail,
            lost: absent.then_some(lost),
            remedy: absent.then_some(remedy),
        }
    });
    checks.into_iter().chain([capabilities::check(), lockdown()]).collect()
}

/// The one check in which presence is the problem.
fn lockdown() -> Check {
    let modes = fs::read_to_string("/sys/kernel/security/lockdown");
    let mode =
        modes.as_ref().ok().and_then(|modes| Some(modes.split_once('[')?.1.split_once(']')?.0));
    let has_securityfs = fs::exists("/sys/kernel/security/lsm").unwrap_or(false);
    let (status, detail) = match mode {
        Some("none") => (Status::Absent, "the kernel is not locked down".into()),
        Some(mode) => (Status::Present, format!("the mode is {mode}")),
        None if has_securityfs => (Status::Absent, "the kernel has no lockdown".into()),
        None => (Status::Unknown, "securityfs is not mounted at /sys/kernel/security".into()),
    };
    let blocks = mode == Some("confidentiality");
    let lost = blocks.then_some("all tracing, since BPF programs may not read kernel memory");
    Check {
        name: "lockdown",
        status,
        detail,
        lost,
        remedy: blocks.then_some("boot with lockdown=integrity"),
    }
}
