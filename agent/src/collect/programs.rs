//! Loads the BPF object and attaches its programs.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use agent_common::probe::Probe;
use agent_common::settings::{Sampler, Settings};
use anyhow::{Result, ensure};
use aya::maps::{MapData, RingBuf};
use aya_log::EbpfLogger;
use log::{LevelFilter, Log};

use crate::sys::loader::{Loader, Program};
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

/// The BPF object, with its maps and settings.
pub struct Object {
    loader: Loader,
    settings: Settings,
    /// The programs log nothing above `warn`, so by default their logging is dead code.
    log_level: u8,
}

impl Object {
    pub fn new<'a>(settings: Settings, maps: impl IntoIterator<Item = &'a Map>) -> Result<Self> {
        let log_level =
            if log::max_level() > LevelFilter::Warn { log::max_level() as u8 } else { 0 };
        Ok(Self { loader: Loader::new(OBJECT, maps)?, settings, log_level })
    }

    pub fn load(&self, name: &str) -> Result<Program> {
        self.load_with(name, &self.settings, &Probe::default(), &[], 0)
    }

    pub fn load_sampler(&self, sampler: Sampler) -> Result<Program> {
        self.load_with("sample", &Settings { sampler, ..self.settings }, &Probe::default(), &[], 0)
    }

    /// A tracepoint's program, with maps of its own.
    pub fn load_probe(&self, name: &str, probe: &Probe, maps: &[Map]) -> Result<Program> {
        self.load_with(name, &self.settings, probe, maps, 0)
    }

    fn load_with(
        &self,
        name: &str,
        settings: &Settings,
        probe: &Probe,
        maps: &[Map],
        btf_id: u32,
    ) -> Result<Program> {
        let (settings, probe) = (bytemuck::bytes_of(settings), bytemuck::bytes_of(probe));
        self.loader.load(
            name,
            &[("SETTINGS", settings), ("PROBE", probe), (aya_log::LEVEL, &[self.log_level])],
            maps,
            btf_id,
        )
    }
}

/// The programs that follow context switches, cgroups and CPUs, and what they send.
///
/// Dropping it detaches them, and so does the end of the process.
pub struct Programs {
    flush: Program,
    _links: Vec<OwnedFd>,
    pub notices: RingBuf<MapData>,
    pub logs: Option<EbpfLogger<&'static dyn Log>>,
}

impl Programs {
    pub fn attach(object: &Object, switch_type: u32) -> Result<Self> {
        let (flush, named) = (object.load("cgroup_attach_task")?, object.load("cgroup_named")?);
        let _links = vec![
            named.attach(Some("cgroup_mkdir"))?,
            named.attach(Some("cgroup_rename"))?,
            object.load("cgroup_rmdir")?.attach(Some("cgroup_rmdir"))?,
            object.load("cpuhp_exit")?.attach(Some("cpuhp_exit"))?,
            flush.attach(Some("cgroup_attach_task"))?,
            object
                .load_with("sched_switch", &object.settings, &Probe::default(), &[], switch_type)?
                .attach(None)?,
        ];
        let logs = if object.log_level > 0 {
            Some(EbpfLogger::init_from_id(flush.statistic("prog_id").unwrap_or(0) as u32)?)
        } else {
            None
        };
        Ok(Self { flush, _links, notices: object.loader.map("NOTICES")?.try_into()?, logs })
    }

    /// Ends the open slice of each CPU. One that has gone offline has none.
    pub fn flush(&self, cpus: &[u32]) -> Result<()> {
        for &cpu in cpus {
            if let Err(error) = self.flush.run_on(cpu) {
                let offline = error.raw_os_error() == Some(libc::ENXIO);
                ensure!(
                    offline,
                    "cannot run a BPF program on CPU {cpu}, which needs Linux 5.10: {error}"
                );
            }
        }
        Ok(())
    }
}
