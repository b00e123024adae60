//! Stacks that all differ: the calls of `zero` and `one` spell a number, from its lowest bit.

use std::hint::black_box;

use rustix::mm::ProtFlags;

use crate::code::{PAGE, with_fresh_pages};

const BITS: u32 = 16;

#[inline(always)]
fn descend(number: u64, bits: u32, byte: &mut u8) {
    match (bits, number % 2) {
        (0, _) => path_end(byte),
        (_, 0) => path_zero(number / 2, bits - 1, byte),
        _ => path_one(number / 2, bits - 1, byte),
    }
}

/// What follows the call keeps it from being a jump, and the functions from being merged.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn path_zero(number: u64, bits: u32, byte: &mut u8) {
    descend(number, bits, byte);
    black_box(0);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn path_one(number: u64, bits: u32, byte: &mut u8) {
    descend(number, bits, byte);
    black_box(1);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn path_end(byte: &mut u8) {
    *black_box(byte) = 3;
}

/// It sleeps now and then, which keeps it under 20,000 faults a second.
pub fn walk(count: u64) {
    for first in (0..count).step_by(20) {
        with_fresh_pages((count - first).min(20), ProtFlags::empty(), |bytes| {
            let pages = bytes.iter_mut().step_by(PAGE);
            pages.zip(first..).for_each(|(byte, number)| descend(number, BITS, byte));
        });
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
