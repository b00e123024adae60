//! What the agent may do, and on whose behalf.

use std::io::ErrorKind;

use anyhow::{Result, anyhow};
use rustix::process::{Gid, Resource, Rlimit, Uid, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::event::Event;
use crate::sys::perf::{PerfEvent, Target};
use crate::sys::spawn::User;

/// Why this process may not trace, if it may not.
pub fn refusal() -> Option<&'static str> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    if held.contains(CapabilitySet::SYS_ADMIN) {
        return None;
    }
    if !held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON) {
        return Some(
            "tracing needs root, or CAP_BPF and CAP_PERFMON: run it with sudo, or in a privileged container",
        );
    }
    let clock = Event::cpu_clock().attr(0).unwrap_or_default();
    let opened = PerfEvent::open(clock, Target::Thread(0), None);
    opened.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied).then_some(
        "perf events are refused despite CAP_PERFMON: on Debian and Ubuntu, set \
         kernel.perf_event_paranoid to 2 or add CAP_SYS_ADMIN; in a container, check its seccomp profile",
    )
}

pub fn can_trace() -> bool {
    refusal().is_none()
}

pub fn require() -> Result<()> {
    refusal().map_or(Ok(()), |reason| Err(anyhow!(reason)))
}

/// The user who called `sudo`.
pub fn sudo_user() -> Option<User> {
    let id = |name| std::env::var(name).ok()?.parse::<u32>().ok().filter(|id| *id != u32::MAX);
    let (uid, gid) = id("SUDO_UID")
        .zip(id("SUDO_GID"))
        .filter(|(uid, _)| *uid != 0 && rustix::process::getuid().is_root())?;
    let groups =
        uzers::get_user_by_uid(uid).and_then(|user| uzers::get_user_groups(user.name(), gid));
    let groups =
        groups.unwrap_or_default().iter().map(|group| Gid::from_raw(group.gid())).collect();
    Some(User { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups })
}

/// Makes room for a descriptor for each CPU and event, and for maps, which Linux 5.10 counts as
/// locked memory. Returns the old limits.
pub fn raise_limits() -> Vec<(Resource, Rlimit)> {
    let raise = |resource| {
        let old = getrlimit(resource);
        let unlimited = setrlimit(resource, Rlimit { current: None, maximum: None });
        let _ = unlimited.or_else(|_| setrlimit(resource, Rlimit { current: old.maximum, ..old }));
        (resource, old)
    };
    [Resource::Nofile, Resource::Memlock].map(raise).into()
}
