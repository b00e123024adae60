//! Events: what exists, how users name them, and how they are described to the kernel.

pub mod branches;
pub mod catalogue;
pub mod compile;
mod filter;
pub mod format;
pub mod glob;
pub mod listing;
pub mod pmu;
pub mod syntax;
pub mod syscalls;
pub mod tracefs;

use std::io;
use std::sync::Arc;

use self::compile::Tracepoint;
use crate::sys::perf::{Attr, abi};

/// An event as the kernel knows it, on some or all CPUs.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Encoding {
    pub kind: u32,
    /// `config` to `config3`.
    pub config: [u64; 4],
    /// `None` for every CPU.
    pub cpus: Option<Vec<u32>>,
}

impl Encoding {
    pub fn new(kind: u32, config: u64) -> Self {
        Self { kind, config: [config, 0, 0, 0], cpus: None }
    }
}

/// The letters after an event's name.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Modifiers {
    pub user: bool,
    pub kernel: bool,
    pub hypervisor: bool,
    pub guest: bool,
    pub host: bool,
    pub not_idle: bool,
    pub precise: u8,
    pub most_precise: bool,
    pub pinned: bool,
    pub exclusive: bool,
    pub weak_group: bool,
}

impl Modifiers {
    /// Whether user, kernel and hypervisor code count. Naming none means all.
    pub fn levels(self) -> [bool; 3] {
        let named = [self.user, self.kernel, self.hypervisor];
        if named.contains(&true) { named } else { [true; 3] }
    }
}

/// How often an event is sampled.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Rate {
    Frequency(u64),
    Period(u64),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// As the user gave it.
    pub name: String,
    /// The catalogue's own name, for an event that it has.
    pub generic: Option<String>,
    pub tracepoint: Option<Arc<Tracepoint>>,
    /// One for each kind of core. A tracepoint has none.
    pub encodings: Vec<Encoding>,
    /// Whether it needs one of the CPU's few counters.
    pub hardware: bool,
    pub modifiers: Modifiers,
    /// The `branch_sample_type`, or 0 for no branch records.
    pub branch_types: u64,
    /// Whether its program takes the kernel's stack.
    pub has_stacks: bool,
    /// From a `period` or `freq` term.
    pub rate: Option<Rate>,
}

impl Event {
    pub fn software(name: &str, config: u32) -> Self {
        let encodings = vec![Encoding::new(abi::PERF_TYPE_SOFTWARE, config.into())];
        Self { name: name.into(), encodings, ..Self::default() }
    }

    pub fn cpu_clock() -> Self {
        Self::software("cpu-clock", abi::PERF_COUNT_SW_CPU_CLOCK)
    }

    pub fn is_software(&self, config: u32) -> bool {
        self.encodings
            .iter()
            .any(|own| own.kind == abi::PERF_TYPE_SOFTWARE && own.config[0] == u64::from(config))
    }

    pub fn is_clock(&self) -> bool {
        self.is_software(abi::PERF_COUNT_SW_CPU_CLOCK)
            || self.is_software(abi::PERF_COUNT_SW_TASK_CLOCK)
    }

    /// `None` on a CPU whose kind of core lacks the event.
    pub fn attr(&self, cpu: u32) -> Option<Attr> {
        let encoding = self
            .encodings
            .iter()
            .find(|own| own.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu)))?;
        let [config, config1, config2, config3] = encoding.config;
        let mut attr = Attr { type_: encoding.kind, config, config3, ..Attr::default() };
        attr.__bindgen_anon_3.config1 = config1;
        attr.__bindgen_anon_4.config2 = config2;

        if self.branch_types != 0 {
            (attr.sample_type, attr.branch_sample_type) =
                (abi::PERF_SAMPLE_BRANCH_STACK.into(), self.branch_types);
        }

        // The kernel attaches such a program to a precise event only if that has a call chain.
        if self.has_stacks && self.modifiers.precise > 0 {
            attr.sample_type |= u64::from(abi::PERF_SAMPLE_CALLCHAIN);
        }

        let modifiers = self.modifiers;
        let [user, kernel, hypervisor] = modifiers.levels();
        attr.set_exclude_user((!user).into());
        attr.set_exclude_kernel((!kernel).into());
        attr.set_exclude_hv((!hypervisor).into());
        let host_implied = modifiers.host || modifiers.user || modifiers.precise > 0;
        attr.set_exclude_guest((host_implied && !modifiers.guest).into());
        attr.set_exclude_host((modifiers.guest && !modifiers.host).into());
        attr.set_exclude_idle(modifiers.not_idle.into());
        attr.set_precise_ip(modifiers.precise.into());
        attr.set_pinned(modifiers.pinned.into());
        attr.set_exclusive(modifiers.exclusive.into());
        Some(attr)
    }

    /// Why `perf_event_open` refused the event, in a user's terms.
    pub fn refusal(&self, error: &io::Error, has_pmu: bool) -> String {
        match error.raw_os_error().unwrap_or(0) {
            libc::EACCES | libc::EPERM => {
                "permission denied: run as root, or with CAP_PERFMON".into()
            }
            libc::EMFILE => "too many open files: raise the hard limit of `ulimit -n`".into(),
            _ if self.hardware && !has_pmu => {
                "this host has no hardware counters (PMU), as in most virtual machines".into()
            }
            libc::ENOENT => "this CPU or kernel does not offer the event".into(),
            libc::EBUSY => "another user holds the PMU exclusively".into(),
            libc::EOPNOTSUPP | libc::EINVAL => {
                format!("its PMU does not support this use of it ({error})")
            }
            _ => error.to_string(),
        }
    }
}
