//! The functions that tests expect samples and page faults in.

use std::arch::asm;
use std::ffi::CString;
use std::hint::black_box;
use std::io::Read;
use std::time::{Duration, Instant};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::time::{ClockId, clock_gettime};

pub const PAGE: usize = 4096;

pub fn for_milliseconds(milliseconds: u64, mut work: impl FnMut()) {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let end = used() + Duration::from_millis(milliseconds);
    while used() < end {
        (0..8).for_each(|_| work());
    }
}

/// Exactly two instructions a turn.
#[inline(always)]
fn count_down(turns: u64) {
    // SAFETY: the loop touches only its own register and the flags.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(".p2align 6", "2: dec {0}", "jnz 2b", inout(reg) turns => _, options(nomem, nostack));
        #[cfg(target_arch = "aarch64")]
        asm!(".p2align 6", "2: subs {0}, {0}, #1", "b.ne 2b", inout(reg) turns => _, options(nomem, nostack));
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn spin(turns: u64) {
    count_down(turns);
}

/// The constants also keep the compiler from merging these functions.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hot_seventy(unit: u64) {
    count_down(70 * unit);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hot_thirty(unit: u64) {
    count_down(30 * unit);
}

/// Its first conditional branch is taken in three turns of each ten, and the other in all but one.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn thirty_percent(turns: u64) {
    // Three bits of each ten are set, and it is rotated by one at each turn.
    let pattern: u64 = 0b00_1001_0001;
    // SAFETY: the loop touches only its own registers and the flags.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "2: mov {bit}, {pattern}", "shr {pattern}, 1", "and {bit}, 1", "shl {bit}, 9", "or {pattern}, {bit}", "test {bit}, {bit}",

            "jnz 3f", "nop", "3: dec {turns}", "jnz 2b",
            pattern = inout(reg) pattern => _, turns = inout(reg) turns => _, bit = out(reg) _, options(nomem, nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "2: ands {bit}, {pattern}, #1", "lsr {pattern}, {pattern}, #1", "orr {pattern}, {pattern}, {bit}, lsl #9",
            "b.ne 3f", "nop", "3: subs {turns}, {turns}, #1", "b.ne 2b",
            pattern = inout(reg) pattern => _, turns = inout(reg) turns => _, bit = out(reg) _, options(nomem, nostack),
        );
    }
}

pub fn split() {
    // The length varies, so that the samples cannot keep step with it.
    let unit = 500 + clock_gettime(ClockId::Monotonic).tv_nsec as u64 % 499;
    hot_seventy(unit);
    hot_thirty(unit);
}

pub fn in_libc() {
    unsafe extern "C" {
        fn rand_r(seed: &mut u32) -> i32;
    }
    let mut seed = 1;
    // SAFETY: the seed is a valid place.
    (0..5000).for_each(|_| _ = black_box(unsafe { rand_r(&mut seed) }));
}

pub fn in_vdso() {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    for _ in 0..5000 {
        // SAFETY: `time` is a valid place. A coarse clock needs no system call on any machine.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    }
}

pub fn in_kernel() {
    std::fs::File::open("/dev/urandom").unwrap().read_exact(&mut [0; 1 << 13]).unwrap();
}

pub fn with_fresh_pages(pages: u64, access: ProtFlags, work: impl FnOnce(&mut [u8])) {
    let length = pages as usize * PAGE;
    // SAFETY: the mapping is new, and is used only until it is unmapped here.
    unsafe {
        let start = mmap_anonymous(
            std::ptr::null_mut(),
            length,
            access | ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE,
        );
        let start = start.unwrap();
        let _ = madvise(start, length, Advice::LinuxNoHugepage);
        work(std::slice::from_raw_parts_mut(start.cast(), length));
        munmap(start, length).unwrap();
    }
}

pub fn in_anonymous_memory(milliseconds: u64) {
    with_fresh_pages(1, ProtFlags::EXEC, |page| {
        // dec %rdi; jne back; ret, and the same for arm64.
        let code: &[u8] = if cfg!(target_arch = "x86_64") {
            b"\x48\xff\xcf\x75\xfb\xc3"
        } else {
            b"\x00\x04\x00\xf1\xe1\xff\xff\x54\xc0\x03\x5f\xd6"
        };
        page[..code.len()].copy_from_slice(code);
        // SAFETY: the page holds a function of this type.
        let function: extern "C" fn(u64) = unsafe { std::mem::transmute(page.as_ptr()) };
        for_milliseconds(milliseconds, || function(20_000));
    });
}

/// Loads a library, runs its `void work(void)` for a while, and unloads it.
pub fn in_library(path: &str) {
    // SAFETY: the tests give a library that has such a function.
    unsafe {
        let library = libc::dlopen(CString::new(path).unwrap().as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null());
        let work: extern "C" fn() = std::mem::transmute(libc::dlsym(library, c"work".as_ptr()));
        for_milliseconds(700, || work());
        libc::dlclose(library);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn touch_quickly(byte: &mut u8) {
    *black_box(byte) = 1;
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn touch_slowly(byte: &mut u8) {
    *black_box(byte) = 2;
}

pub fn touch(pages: u64) {
    // In parts, so that a small guest can afford it.
    for done in (0..pages).step_by(4096) {
        let touch_each =
            |bytes: &mut [u8]| bytes.iter_mut().step_by(PAGE).for_each(|byte| touch_quickly(byte));
        with_fresh_pages((pages - done).min(4096), ProtFlags::empty(), touch_each);
    }
}

pub fn fill(pages: u64) {
    let mut zero = std::fs::File::open("/dev/zero").unwrap();
    with_fresh_pages(pages, ProtFlags::empty(), |bytes| zero.read_exact(bytes).unwrap());
}

/// Makes `pages` faults at 1,000 a second, and then a hundred times as many at full speed.
pub fn touch_unevenly(pages: u64) {
    with_fresh_pages(pages, ProtFlags::empty(), |bytes| {
        for byte in bytes.iter_mut().step_by(PAGE) {
            touch_slowly(byte);
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(1) {}
        }
    });
    touch(100 * pages);
}
