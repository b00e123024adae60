//! The `bpf` system call.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attr, bpf_cmd};

pub fn zeroed_attr() -> bpf_attr {
    // SAFETY: every member of the union is plain integers.
    unsafe { std::mem::zeroed() }
}

/// As much of a name as the kernel keeps for a map or a program.
pub fn short_name(name: &str) -> [libc::c_char; 16] {
    std::array::from_fn(|at| {
        name.as_bytes().get(at).filter(|_| at < 15).map_or(0, |byte| *byte as _)
    })
}

/// # Safety
///
/// Each pointer in `attr` must be valid for what `command` does with it.
pub unsafe fn call(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i64> {
    // SAFETY: the caller's promise.
    super::check(unsafe { libc::syscall(libc::SYS_bpf, command, attr, size_of::<bpf_attr>()) })
}

/// # Safety
///
/// As for [`call`], and `command` must be one that returns a new descriptor.
pub unsafe fn open(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { call(command, attr).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}
