//! The kernel's records of code mappings, forks, execs and exits, from every CPU.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use bytes::{Buf, TryGetError};
use rustix::event::epoll;

use super::events;
use crate::resolve::records::{self, Change, KernelCode, Record, RecordSource};
use crate::sys::clock;
use crate::sys::perf::{Attr, PerfEvent, Ring, Target, abi};

/// The largest record is a mapping with a path of `PATH_MAX` bytes.
const LARGEST_RECORD: usize = 4096 + 128;
/// Records kept for a resolver that has fallen behind.
const BACKLOG: usize = 1 << 18;

#[derive(Default)]
struct Rings {
    /// By CPU, with the time of the ring's latest record.
    rings: BTreeMap<u32, (Ring, u64)>,
    waiting: Vec<Record>,
    /// With their times.
    kernel_code: Vec<(u64, KernelCode)>,
    gaps: u64,
}

impl Rings {
    fn gap(&mut self, since: u64) {
        self.waiting.push(Record {
            time: since,
            pid: 0,
            change: Change::Gap { until: clock::now() },
        });
        self.gaps += 1;
    }

    fn read(&mut self) {
        let mut gap_since = None;
        for (ring, latest) in self.rings.values_mut() {
            let (bytes, least_room) = ring.take();
            let mut rest = bytes.as_slice();
            while let Ok(record) = next_record(&mut rest, &mut self.kernel_code) {
                *latest = record.as_ref().map_or(*latest, |record| record.time);
                // A process outside the agent's pid namespace has pid 0.
                self.waiting.extend(record.filter(|record| record.pid != 0));
            }
            // The kernel's own record of a loss comes too late: only with the next that fits.
            if least_room < LARGEST_RECORD {
                gap_since = Some(gap_since.unwrap_or(u64::MAX).min(*latest));
            }
        }
        if self.waiting.len() > BACKLOG {
            gap_since = self.waiting.drain(..).map(|record| record.time).min();
        }
        gap_since.into_iter().for_each(|since| self.gap(since));
    }
}

fn next_record(
    bytes: &mut &[u8],
    kernel_code: &mut Vec<(u64, KernelCode)>,
) -> Result<Option<Record>, TryGetError> {
    let (kind, misc, size) =
        (bytes.try_get_u32_ne()?, bytes.try_get_u16_ne()?, bytes.try_get_u16_ne()?);
    let requested = usize::from(size).saturating_sub(16);
    let body =
        bytes.split_off(..requested).ok_or(TryGetError { requested, available: bytes.len() })?;
    let time = bytes.try_get_u64_ne()?;
    if kind == abi::PERF_RECORD_KSYMBOL && kernel_code.len() < BACKLOG {
        kernel_code.push((time, KernelCode::parse(body)?));
    }
    Ok(records::parse(kind, misc, body)?.map(|(pid, change)| Record { time, pid, change }))
}

/// The collector reads the rings when they fill, and the resolver when it needs to be up to date.
#[derive(Clone)]
pub struct Mappings {
    rings: Arc<Mutex<Rings>>,
    filling: Arc<OwnedFd>,
    ring_bytes: usize,
}

impl Mappings {
    pub fn new(cpus: usize) -> Result<Self> {
        let filling = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        Ok(Self {
            rings: Arc::default(),
            filling,
            ring_bytes: if cpus <= 16 { 512 << 10 } else { 128 << 10 },
        })
    }

    fn lock(&self) -> MutexGuard<'_, Rings> {
        self.rings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self, cpu: u32) -> Result<()> {
        let mut attr = Attr {
            type_: abi::PERF_TYPE_SOFTWARE,
            config: abi::PERF_COUNT_SW_DUMMY.into(),
            sample_type: abi::PERF_SAMPLE_TIME.into(),
            clockid: libc::CLOCK_MONOTONIC,
            ..Attr::default()
        };
        // No `build_id`: a process can forge one, and the kernel then marks other users' records too.
        for set in
            [Attr::set_mmap, Attr::set_mmap2, Attr::set_comm, Attr::set_comm_exec, Attr::set_task]
        {
            set(&mut attr, 1);
        }
        attr.set_ksymbol(1);
        attr.set_sample_id_all(1);
        attr.set_use_clockid(1);
        attr.set_watermark(1);
        attr.__bindgen_anon_2.wakeup_watermark = self.ring_bytes as u32 / 4;
        let ring = match PerfEvent::open(attr, Target::Cpu(cpu), None) {
            Err(error) if events::is_gone(&error, None) => return Ok(()),
            opened => opened.and_then(|event| Ring::new(event, self.ring_bytes)),
        };
        let ring = ring
            .context("cannot follow the mappings of processes; this needs root, or CAP_IPC_LOCK")?;
        let wake_once = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&self.filling, &ring.event, epoll::EventData::new_u64(0), wake_once)?;
        ring.event.enable()?;
        self.lock().rings.insert(cpu, (ring, clock::now()));
        Ok(())
    }

    pub fn close(&self, cpu: u32) {
        let mut rings = self.lock();
        rings.read();
        rings.rings.remove(&cpu);
    }

    /// Says that records from `since` until now may be missing.
    pub fn mark_gap(&self, since: u64) {
        self.lock().gap(since);
    }

    /// Makes room in the rings.
    pub fn read(&self) {
        let mut ready = Vec::with_capacity(64);
        let _ = epoll::wait(
            &self.filling,
            rustix::buffer::spare_capacity(&mut ready),
            Some(&Default::default()),
        );
        self.lock().read();
    }

    pub fn gaps(&self) -> u64 {
        self.lock().gaps
    }
}

/// Readable when a ring is filling.
impl AsFd for Mappings {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.filling.as_fd()
    }
}

impl RecordSource for Mappings {
    fn take(&self) -> Vec<Record> {
        let mut rings = self.lock();
        rings.read();
        std::mem::take(&mut rings.waiting)
    }

    fn take_kernel_code(&self) -> Vec<KernelCode> {
        let mut all = std::mem::take(&mut self.lock().kernel_code);
        all.sort_by_key(|(time, _)| *time);
        all.into_iter().map(|(_, code)| code).collect()
    }
}
