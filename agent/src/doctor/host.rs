//! Tries each feature of the kernel and the hardware.

use std::{fs, io};

use anyhow::Result;

use super::{Finding, Status, finding, not_tried};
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
use crate::sys::perf::{Attr, PerfEvent, Target};
use crate::sys::{breakpoint, btf};

pub struct Host<'a> {
    pub pmus: &'a [Pmu],
    pub privileged: bool,
}

impl Host<'_> {
    pub fn kernel(&self) -> Finding {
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

    pub fn btf(&self) -> Finding {
        finding(btf::read(false).map(|_| "it has every field that the programs read".into()))
    }

    pub fn cgroups(&self) -> Finding {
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
    pub fn cgroup_scope(&self) -> Result<String> {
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

    pub fn tracefs(&self) -> Finding {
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

    pub fn pmu(&self) -> Finding {
        let cycles = here(&self.event("cycles:u"));
        self.on_this_thread(cycles, |_| {
            let names: Vec<_> =
                self.pmus.iter().filter(|pmu| pmu.is_core()).map(|pmu| pmu.name.as_str()).collect();
            let free =
                (1..=32).take_while(|size| group_runs(cycles, *size).unwrap_or(false)).count();
            format!("{}: {free} counters are free to count cycles at once", names.join(", "))
        })
    }

    pub fn branch_records(&self) -> Finding {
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

    pub fn breakpoints(&self) -> Finding {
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
