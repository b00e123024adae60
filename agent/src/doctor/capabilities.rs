//! What a user other than root needs besides `CAP_BPF` and `CAP_PERFMON`.

use rustix::thread::{CapabilitySet, capabilities};

use super::{Check, Status};

const WANTED: [(CapabilitySet, &str); 5] = [
    (CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE, for the functions of other users' processes"),
    (CapabilitySet::DAC_READ_SEARCH, "CAP_DAC_READ_SEARCH, for tracepoints and private files"),
    (CapabilitySet::SYSLOG, "CAP_SYSLOG, for the names of kernel functions"),
    (CapabilitySet::SYS_RAWIO, "CAP_SYS_RAWIO, for the kernel's code"),
    (CapabilitySet::CHECKPOINT_RESTORE, "CAP_CHECKPOINT_RESTORE, for deleted libraries"),
];

pub fn check() -> Check {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let missing = WANTED.iter().filter(|(capability, _)| !held.contains(*capability));
    let missing: Vec<_> = missing.map(|(_, name)| *name).collect();
    let absent = !missing.is_empty();
    Check {
        name: "capabilities",
        status: if absent { Status::Absent } else { Status::Present },
        detail: match absent {
            true => format!("it lacks {}", missing.join("; ")),
            false => "it has all that add to what can be seen".into(),
        },
        lost: absent.then_some("what each is for; counters need none of them"),
        remedy: absent.then_some("use sudo, or grant those that you want"),
    }
}
