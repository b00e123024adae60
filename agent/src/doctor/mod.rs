//! Finds out what a host can do, by trying each thing.

mod capabilities;

use std::fs;
use std::io;

use anyhow::Result;
use serde::Serialize;

use crate::cgroup::hierarchy::{self, Hierarchy};
use crate::cgroup::selection::{Selection, Subtree};
use crate::collect::Collector;
use crate::collect::events::KernelTrial;
use crate::collect::plan::{Plan, Request, Scope};
use crate::collect::planner::Trial;
use crate::event::branches::Filter;
use crate::event::pmu::Pmu;
use crate::event::syntax::Parser;
use crate::event::tracefs::Tracefs;
use crate::event::{Event, Rate};
use crate::resolve::Kernel;
use crate::sys::perf::{Attr, PerfEvent, Target};
use crate::sys::{breakpoint, btf};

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

struct Host<'a> {
    pmus: &'a [Pmu],
    privileged: bool,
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

impl Host<'_> {
    fn kernel(&self) -> Finding {
        let system = rustix::system::uname();
        let name = format!(
            "Linux {} on {}",
            system.release().to_string_lossy(),
            system.machine().to_string_lossy()
        );
        let (status, detail) =
            if self.privileged { finding(self.trace_nothing()) } else { not_tried() };
        (status, format!("{name}: {detail}"))
    }

    /// Loads, attaches and runs the real programs, with no cgroup selected.
    fn trace_nothing(&self) -> Result<String> {
        let request = Request {
            selection: Selection { subtrees: Vec::new(), ..Selection::new(&[])? },
            counted: Parser::new(self.pmus).list("page-faults")?,
            counted_by_default: false,
            sampled: vec![Event::cpu_clock()],
            sampled_by_default: false,
            rate: Rate::Frequency(1),
            pids: Default::default(),
            branches: None,
            probes_branches: false,
            stacks: false,
            scope: None,
            map_entries: None,
        };
        let plan = Plan::new(&request, &mut KernelTrial::new(&[], self.pmus)?)?;
        Collector::start(plan)?;
        Ok("the BPF programs load and run".into())
    }

    fn btf(&self) -> Finding {
        finding(btf::read(false).map(|_| "it has every field that the programs read".into()))
    }

    fn cgroups(&self) -> Finding {
        finding(Selection::new(&[]).and_then(|selection| {
            let layout = match (
                selection.hierarchy.is_v1(),
                hierarchy::mounted()?.iter().any(Hierarchy::is_v1),
            ) {
                (true, _) => "v1",
                (false, true) => "hybrid",
                (false, false) => "v2",
            };
            Ok(format!("{layout}; paths are under {}", selection.hierarchy.mount_point.display()))
        }))
    }

    /// The root always has the controller, so a child is tried too where there is one.
    fn cgroup_scope(&self) -> Result<String> {
        let Selection { hierarchy, mut subtrees, .. } = Selection::new(&[])?;
        let child = fs::read_dir(&hierarchy.mount_point)?
            .flatten()
            .map(|entry| entry.path())
            .find(|path| path.is_dir());
        subtrees.extend(
            child.map(|directory| Subtree { path: hierarchy.path_of(&directory), directory }),
        );
        let mut trial = &mut KernelTrial::new(&subtrees, self.pmus)?;
        trial.open(&[Event::cpu_clock()], None, Scope::Cgroup).map_err(anyhow::Error::msg)?;
        Ok(format!("an event opens for {}", subtrees[subtrees.len() - 1].path))
    }

    fn tracefs(&self) -> Finding {
        match Tracefs::open().ok().filter(|tracefs| tracefs.format("sched:sched_switch").is_ok()) {
            Some(Tracefs { mount_point: Some(path), .. }) => {
                (Status::Present, format!("mounted at {path}"))
            }
            Some(_) => (Status::Present, "not mounted, but a private mount works".into()),
            None if self.privileged => {
                (Status::Absent, "it cannot be mounted, or has no events".into())
            }
            None => not_tried(),
        }
    }

    /// Any user may count their own thread's user code, unless the distribution forbids it.
    fn on_this_thread(&self, attr: Attr, works: impl FnOnce(PerfEvent) -> String) -> Finding {
        match PerfEvent::open(attr, Target::Thread(0), None) {
            Ok(event) => (Status::Present, works(event)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !self.privileged => {
                not_tried()
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                (Status::Absent, "the kernel knows no hardware for it".into())
            }
            Err(error) => (Status::Absent, format!("the kernel refuses to open it: {error}")),
        }
    }

    fn event(&self, name: &str) -> Event {
        Parser::new(self.pmus)
            .list(name)
            .ok()
            .and_then(|groups| groups.concat().pop())
            .unwrap_or_default()
    }

    fn pmu(&self) -> Finding {
        let cycles = here(&self.event("cycles:u"));
        self.on_this_thread(cycles, |_| {
            let names: Vec<_> =
                self.pmus.iter().filter(|pmu| pmu.is_core()).map(|pmu| pmu.name.as_str()).collect();
            let free =
                (1..=32).take_while(|size| group_runs(cycles, *size).unwrap_or(false)).count();
            format!("{}: {free} counters are free to count cycles at once", names.join(", "))
        })
    }

    fn branch_records(&self) -> Finding {
        let attempts = Filter::ANY.attempts(&self.event("cycles:u"), Rate::Period(1_000_003), true);
        let tried = attempts.iter().map(|(event, _)| {
            let mut attr = here(event);
            attr.__bindgen_anon_1.sample_period = 1_000_003;
            self.on_this_thread(attr, |_| format!("they open on {}", event.name))
        });
        tried
            .reduce(|first, later| if first.0 == Status::Present { first } else { later })
            .unwrap_or_else(not_tried)
    }

    fn breakpoints(&self) -> Finding {
        let attr = breakpoint::attr(breakpoint::trial_address());
        let mut hits = None;
        let opened = self.on_this_thread(attr, |event| {
            let _ = event.enable();
            breakpoint::call_trial();
            hits = event.read().map(|reading| reading.count);
            "an execute breakpoint opens and fires".into()
        });
        if hits == Some(0) {
            (Status::Absent, "an execute breakpoint opens, but does not fire".into())
        } else {
            opened
        }
    }
}

/// The event as it is opened on the CPU that this thread is on.
fn here(event: &Event) -> Attr {
    event.attr(rustix::thread::sched_getcpu() as u32).unwrap_or_default()
}

/// Whether a group of this many copies of an event gets onto the PMU.
fn group_runs(attr: Attr, size: usize) -> io::Result<bool> {
    let leader = PerfEvent::open(attr, Target::Thread(0), None)?;
    let members = (1..size).map(|_| PerfEvent::open(attr, Target::Thread(0), Some(&leader)));
    let _members = members.collect::<io::Result<Vec<_>>>()?;
    leader.enable()?;
    Ok(leader.read().is_some_and(|reading| reading.running > 0))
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
