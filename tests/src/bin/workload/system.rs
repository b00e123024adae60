//! Steps that change where the workload runs.

use std::ffi::CString;
use std::fs;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::process::{Pid, Signal, WaitOptions, set_parent_process_death_signal, waitpid};
use rustix::thread::{CpuSet, UnshareFlags, sched_setaffinity, unshare_unsafe};

pub fn pin(cpu: u64) {
    let mut only = CpuSet::new();
    only.set(cpu as usize);
    sched_setaffinity(None, &only).unwrap();
}

pub fn join(cgroup: &Path) {
    fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
}

/// `COUNT:PARENT`. Makes each of that many children, touches 8 pages in it, and removes it.
pub fn visit_new_cgroups(value: &str) {
    let (count, parent) = value.split_once(':').unwrap();
    for number in 0..count.parse::<u32>().unwrap() {
        let child = Path::new(parent).join(number.to_string());
        fs::create_dir(&child).unwrap();
        join(&child);
        crate::code::touch(8);
        join(parent.as_ref());
        fs::remove_dir(child).unwrap();
    }
}

fn unshare(flags: UnshareFlags) {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(flags) }.unwrap();
    if flags == UnshareFlags::NEWNS {
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    }
}

/// `bind:FROM:TO`, `overlay:LAYER,...:TO` or `TYPE::TO`, in a mount namespace of the process's own.
pub fn mount_privately(value: &str) {
    unshare(UnshareFlags::NEWNS);
    match value.split(':').collect::<Vec<_>>()[..] {
        ["bind", from, to] => mount_bind(from, to),
        [kind, "", to] => mount("none", to, kind, MountFlags::empty(), None),
        ["overlay", from, to] => {
            // An overlay needs two layers, and one on another file system gives it its own inode numbers.
            let layers = CString::new(format!("lowerdir={}:/dev", from.replace(',', ":"))).unwrap();
            mount("none", to, "overlay", MountFlags::RDONLY, layers.as_c_str())
        }
        _ => panic!("unknown mount {value}"),
    }
    .unwrap();
}

/// The parent passes on SIGINT, waits, and ends as the child does.
pub fn continue_in_child() {
    static CHILD: std::sync::atomic::AtomicI32 = std::sync::atomic::AtomicI32::new(0);
    extern "C" fn pass_on(signal: i32) {
        // SAFETY: `kill` may be called in a signal handler.
        unsafe { libc::kill(CHILD.load(std::sync::atomic::Ordering::SeqCst), signal) };
    }
    // SAFETY: the process has one thread.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        return set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    };
    CHILD.store(child.as_raw_pid(), std::sync::atomic::Ordering::SeqCst);
    // SAFETY: the handler is safe to run at any time.
    unsafe { libc::signal(libc::SIGINT, pass_on as *const () as usize) };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    std::process::exit(status.exit_status().unwrap_or(1));
}

pub fn enter_pid_namespace() {
    unshare(UnshareFlags::NEWPID);
    continue_in_child();
    unshare(UnshareFlags::NEWNS);
    mount("proc", "/proc", "proc", MountFlags::empty(), None).unwrap();
}

/// The pid namespace of a process, and the mount namespace that has its `/proc`.
pub fn enter_namespaces_of(pid: u64) {
    for namespace in
        ["pid", "mnt"].map(|kind| fs::File::open(format!("/proc/{pid}/ns/{kind}")).unwrap())
    {
        rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&namespace), None)
            .unwrap();
    }
    continue_in_child();
}

pub fn end_this_thread() {
    // SAFETY: nothing of this thread is in use by the other.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
}

/// The end is abrupt, since arm64's atomic operations never finish when they are single-stepped.
pub fn under_ptrace(work: impl FnOnce()) -> ! {
    // SAFETY: none of these calls takes a pointer that it uses.
    unsafe {
        libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0);
        libc::kill(libc::getpid(), libc::SIGSTOP);
        work();
        libc::_exit(0)
    }
}
