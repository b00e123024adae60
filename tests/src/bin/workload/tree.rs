//! A known call tree, whose leaves each take a known number of page faults.
//!
//! It needs no crate, so that tests can also build it alone with other compiler options.

use std::hint::black_box;

const PAGE: usize = 4096;
const SIGUSR1: i32 = 10;

unsafe extern "C" {
    fn signal(number: i32, handler: extern "C" fn(i32)) -> usize;
    fn raise(number: i32) -> i32;
    fn mmap(at: usize, length: usize, access: i32, flags: i32, fd: i32, offset: i64) -> *mut u8;
}

/// Declares functions that keep their names and their frames.
macro_rules! functions {
    ($(fn $name:ident($argument:ident: $type:ty) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $name($argument: $type) {
            $body;
            black_box(stringify!($name));
        }
    )*};
}

#[inline(always)]
fn tree_inlined(pages: usize) {
    tree_leaf(pages);
    black_box(());
}

#[repr(align(256))]
struct Aligned(#[expect(dead_code, reason = "it only takes room")] u8);

functions! {
    fn tree_leaf(pages: usize) {
        // SAFETY: the mapping is private, anonymous, writable and this long.
        unsafe {
            let start = mmap(0, pages * PAGE, 3, 0x22, -1, 0);
            let mut page = 0;
            while page < pages {
                start.add(page * PAGE).write_volatile(1);
                page += 1;
            }
        }
    }

    fn tree_recurse(depth: usize) {
        if depth == 0 { tree_inlined(20) } else { tree_recurse(black_box(depth - 1)) }
    }

    fn tree_large(pages: usize) {
        let frame = black_box(std::mem::MaybeUninit::<[u8; 70 << 10]>::uninit());
        tree_leaf(pages);
        black_box(&frame);
    }

    fn tree_aligned(pages: usize) {
        let aligned = Aligned(0);
        black_box(&aligned);
        tree_leaf(pages);
    }

    fn tree_handler(_number: i32) {
        tree_leaf(black_box(50));
    }

    fn tree_interrupted(number: i32) {
        // SAFETY: the handler takes no lock.
        unsafe {
            signal(number, tree_handler);
            raise(number);
        }
    }

    fn tree_too_deep(depth: usize) {
        let frame = [0_u8; 16 << 10];
        black_box(&frame);
        if depth == 0 { tree_leaf(60) } else { tree_too_deep(black_box(depth - 1)) }
    }

    fn tree_root(depth: usize) {
        tree_leaf(black_box(10));
        tree_recurse(depth);
        tree_large(black_box(30));
        tree_aligned(black_box(40));
        tree_interrupted(black_box(SIGUSR1));
        tree_too_deep(black_box(80));
    }
}

pub fn main() {
    // Grows the stack while it is shallow. Hundreds of faults with a deep one would fill the rings.
    let top = black_box(std::ptr::from_ref(&black_box(0_u8)).cast_mut());
    // SAFETY: nothing lives this far below the frame, and a thread's stack has 2 MiB.
    (4..350).for_each(|page| unsafe { top.wrapping_sub(page * PAGE).write_volatile(0) });
    tree_root(black_box(199));
}
