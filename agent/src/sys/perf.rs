//! `perf_event_open` and what is done with its descriptors.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

pub use perf_event_open_sys::bindings as abi;
use perf_event_open_sys::{ioctls, perf_event_open};

use super::check;
use super::memory::SharedWords;

pub type Attr = abi::perf_event_attr;

/// Where an event counts.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cpu(u32),
    Cgroup(BorrowedFd<'a>, u32),
    /// 0 is the calling thread.
    Thread(u32),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub count: u64,
    pub enabled: u64,
    pub running: u64,
}

pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Opens an event. One that has no `leader` starts disabled.
    pub fn open(mut attr: Attr, target: Target, leader: Option<&Self>) -> io::Result<Self> {
        attr.size = size_of::<Attr>() as u32;
        attr.read_format =
            (abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
        attr.set_disabled(leader.is_none().into());
        let (pid, cpu, flag) = match target {
            Target::Cpu(cpu) => (-1, cpu as i32, 0),
            Target::Cgroup(directory, cpu) => {
                (directory.as_raw_fd(), cpu as i32, abi::PERF_FLAG_PID_CGROUP)
            }
            Target::Thread(id) => (id as i32, -1, 0),
        };
        let leader = leader.map_or(-1, |leader| leader.0.as_raw_fd());
        let flags = (flag | abi::PERF_FLAG_FD_CLOEXEC).into();
        // SAFETY: `attr` is as large as it says. Its only pointers are those of probe events, which
        // the kernel reads and checks.
        let fd = check(unsafe { perf_event_open(&mut attr, pid, cpu, leader, flags) })?;
        // SAFETY: the call returned a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: the argument is not a pointer.
        check(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Enables it until it has overflowed so many times.
    pub fn enable_for(&self, overflows: u32) -> io::Result<()> {
        // SAFETY: the argument is not a pointer.
        check(unsafe { ioctls::REFRESH(self.0.as_raw_fd(), overflows as i32) }).map(drop)
    }

    pub fn disable(&self) -> io::Result<()> {
        // SAFETY: the argument is not a pointer.
        check(unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Runs `program` at each overflow, until the event is closed.
    pub fn attach(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: the argument is not a pointer.
        check(unsafe { ioctls::SET_BPF(self.0.as_raw_fd(), program.as_raw_fd() as u32) }).map(drop)
    }

    /// `None` for a pinned event that lost its counter.
    pub fn read(&self) -> Option<Reading> {
        let mut words = [0_u64; 3];
        let length = rustix::io::read(&self.0, bytemuck::bytes_of_mut(&mut words)).ok()?;
        let [count, enabled, running] = words;
        (length > 0).then_some(Reading { count, enabled, running })
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An event and the ring that it writes records to.
pub struct Ring {
    pub event: PerfEvent,
    memory: SharedWords,
}

impl Ring {
    /// `bytes` is a power of two, and at least a page.
    pub fn new(event: PerfEvent, bytes: usize) -> io::Result<Self> {
        let memory = SharedWords::new(&event, rustix::param::page_size() + bytes)?;
        Ok(Self { event, memory })
    }

    fn header(&self, offset: usize) -> &AtomicU64 {
        &self.memory.words()[offset / 8]
    }

    /// Takes the waiting records. Also returns the least room that the ring had since the last call.
    pub fn take(&mut self) -> (Vec<u8>, usize) {
        let head = self.header(offset_of!(abi::perf_event_mmap_page, data_head));
        let tail = self.header(offset_of!(abi::perf_event_mmap_page, data_tail));
        let data = &self.memory.words()[rustix::param::page_size() / 8..];
        let (start, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        let mut records = Vec::with_capacity((end - start) as usize);
        for word in start / 8..end / 8 {
            records.extend(
                data[word as usize & (data.len() - 1)].load(Ordering::Relaxed).to_ne_bytes(),
            );
        }
        tail.store(end, Ordering::SeqCst);
        let most_used = (head.load(Ordering::SeqCst) - start) as usize;
        (records, (data.len() * 8).saturating_sub(most_used))
    }
}
