//! Loads the BPF object and attaches its programs.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use agent_common::settings::Settings;
use anyhow::{Context, Result, ensure};
use aya::programs::{
    BtfTracePoint, PerfEvent, Program, ProgramFd, RawTracePoint, RawTracePointRunOptions, TestRun,
};
use aya::{Btf, Ebpf, EbpfLoader};
use log::Log;

use crate::sys::maps::Map;

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/aarch64.o");

/// The kernel's `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The value of [`Settings::pid_namespace`].
pub fn pid_namespace() -> Result<u32> {
    let own =
        std::fs::read_link("/proc/self").is_ok_and(|pid| pid == *std::process::id().to_string());
    ensure!(
        own,
        "/proc belongs to another pid namespace; mount this one's, as `unshare --mount-proc` does"
    );
    // A kernel without pid namespaces has no such file.
    let inode = std::fs::metadata("/proc/self/ns/pid")
        .map_or(INITIAL_PID_NAMESPACE, |namespace| namespace.ino());
    Ok(if inode == INITIAL_PID_NAMESPACE { 0 } else { inode as u32 })
}

/// Dropping it detaches everything, and so does the end of the process.
pub struct Programs {
    object: Ebpf,
}

impl Programs {
    pub fn load<'a>(settings: &Settings, maps: impl IntoIterator<Item = &'a Map>) -> Result<Self> {
        let log_level = log::max_level() as u8;
        let object = EbpfLoader::new()
            .btf(None)
            .override_global("SETTINGS", bytemuck::bytes_of(settings), true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .load(OBJECT)
            .context("cannot load the BPF object")?;
        maps.into_iter().try_for_each(|map| map.install(&object))?;
        Ok(Self { object })
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.object
            .program_mut(name)
            .with_context(|| format!("the BPF object has no program {name}"))
    }

    fn load_raw(&mut self, name: &str) -> Result<&mut RawTracePoint> {
        let program: &mut RawTracePoint = self.program(name)?.try_into()?;
        program.load().with_context(|| refused(name))?;
        Ok(program)
    }

    /// Attaches the programs that follow context switches, cgroups and CPUs.
    pub fn attach(&mut self) -> Result<()> {
        self.load_raw("flush")?;
        for (name, tracepoints) in [
            ("cgroup_named", &["cgroup_mkdir", "cgroup_rename"][..]),
            ("cgroup_rmdir", &["cgroup_rmdir"]),
            ("cgroup_attach_task", &["cgroup_attach_task"]),
            ("cpuhp_exit", &["cpuhp_exit"]),
        ] {
            let program = self.load_raw(name)?;
            for tracepoint in tracepoints {
                program
                    .attach(tracepoint)
                    .with_context(|| format!("cannot attach to the tracepoint {tracepoint}"))?;
            }
        }
        let program: &mut BtfTracePoint = self.program("sched_switch")?.try_into()?;
        program
            .load("sched_switch", &Btf::from_sys_fs()?)
            .with_context(|| refused("sched_switch"))?;
        program.attach().context("cannot attach to the tracepoint sched_switch")?;
        Ok(())
    }

    /// Loads the program of the sampled event with this index.
    pub fn sampler(&mut self, index: usize) -> Result<ProgramFd> {
        let name = format!("sample_{index}");
        let program: &mut PerfEvent = self.program(&name)?.try_into()?;
        program.load().with_context(|| refused(&name))?;
        Ok(program.fd()?.try_clone()?)
    }

    /// Ends the open slice of each CPU. One that has gone offline has none.
    pub fn flush(&mut self, cpus: &[u32]) -> Result<()> {
        let program: &mut RawTracePoint = self.program("flush")?.try_into()?;
        for &cpu in cpus {
            if let Err(error) =
                program.test_run(RawTracePointRunOptions { cpu: Some(cpu), ..Default::default() })
            {
                let offline = matches!(&error, aya::programs::ProgramError::SyscallError(call)
                    if call.io_error.raw_os_error() == Some(libc::ENXIO));
                ensure!(
                    offline,
                    "cannot run a BPF program on CPU {cpu}, which needs Linux 5.10: {error}"
                );
            }
        }
        Ok(())
    }

    pub fn take_inbox(&mut self) -> Result<Inbox> {
        let notices = self
            .object
            .take_map("NOTICES")
            .context("the BPF object has no map NOTICES")?
            .try_into()?;
        Ok(Inbox { notices, logs: aya_log::EbpfLogger::init(&mut self.object)? })
    }
}

fn refused(name: &str) -> String {
    format!("the kernel refused the BPF program {name}; `agent doctor` shows what this host lacks")
}

/// What the programs send to user space.
pub struct Inbox {
    pub notices: aya::maps::RingBuf<aya::maps::MapData>,
    pub logs: aya_log::EbpfLogger<&'static dyn Log>,
}

impl Inbox {
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.notices.as_fd(), self.logs.as_fd()]
    }
}
