//! What a traced command does between `fork` and `exec`.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit};
use rustix::thread::{
    clear_ambient_capability_set, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};

pub struct User {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

/// Makes `command` join a cgroup, take `limits`, and then become `user`.
pub fn prepare(
    command: &mut Command,
    cgroup_procs: OwnedFd,
    limits: Vec<(Resource, Rlimit)>,
    user: Option<User>,
) {
    let steps = move || {
        rustix::io::write(&cgroup_procs, b"0")?;
        for &(resource, limit) in &limits {
            setrlimit(resource, limit)?;
        }
        // What an agent without root was granted is not for its command.
        clear_ambient_capability_set()?;
        if let Some(User { uid, gid, groups }) = &user {
            set_thread_groups(groups)?;
            set_thread_res_gid(*gid, *gid, *gid)?;
            set_thread_res_uid(*uid, *uid, *uid)?;
        }
        Ok(())
    };
    // SAFETY: the steps are plain system calls, which neither allocate nor lock.
    unsafe { command.pre_exec(steps) };
}
