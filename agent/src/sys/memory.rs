//! Memory that is shared with the kernel.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

struct Mapping {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: a mapping belongs to the whole process, and is reached only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: impl AsFd, length: usize, access: ProtFlags, flags: MapFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(ptr::null_mut(), length, access, flags, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, length })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every borrow of the memory has ended.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.length) };
    }
}

/// The contents of a BPF array or of a perf ring.
pub struct SharedWords(Mapping);

impl SharedWords {
    pub(super) fn new(file: impl AsFd, bytes: usize) -> io::Result<Self> {
        Mapping::new(file, bytes, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED).map(Self)
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and this long, and its file cannot shrink.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr().cast(), self.0.length / 8) }
    }
}

/// Gives freed memory back to the kernel. glibc does that by itself only at the top of a heap.
pub fn trim() {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Makes each large block go back to the kernel when it is freed. By default, the first such block
/// teaches glibc to keep up to 64 MiB at the top of each thread's heap, which [`trim`] cannot reach.
pub fn keep_little() {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10)
    };
}

/// Maps a page of `file` as code for a moment, so that the kernel writes a mapping record for it.
///
/// The page is never touched. Returns its address.
pub fn provoke_mapping_record(file: impl AsFd) -> io::Result<u64> {
    let page = Mapping::new(file, 1, ProtFlags::READ | ProtFlags::EXEC, MapFlags::PRIVATE)?;
    Ok(page.start.addr().get() as u64)
}
