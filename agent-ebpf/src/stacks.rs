//! Copies a sample's stacks into its CPU's ring.

use core::ffi::c_void;

use agent_common::notice::kind;
use agent_common::samples::{Origin, is_kernel};
use agent_common::stacks::{Head, PAGE, Ring, Summary, page_index, register};
use agent_common::{Loss, limits};
use aya_ebpf::helpers::generated::{bpf_get_stack, bpf_probe_read_kernel, bpf_probe_read_user};

use crate::kernel::Task;
use crate::maps::{self, STACK_PAGES, STACK_RINGS, setting};

/// x86-64 code may keep registers this far below the stack pointer.
const RED_ZONE: u64 = 128;

pub struct Sample<'a> {
    pub context: *mut c_void,
    /// With the process, even for an address in the kernel.
    pub origin: &'a Origin,
    pub address: u64,
    pub period: u64,
    pub time: u64,
}

#[inline(always)]
fn page(cpu: u32, place: u64) -> Option<*mut u8> {
    Some(STACK_PAGES.get_ptr_mut(page_index(cpu, place, setting!(stack_pages_per_cpu)))?.cast())
}

#[inline(always)]
fn head(cpu: u32, place: u64) -> Option<&'static mut Head> {
    // SAFETY: a page is aligned and large enough, and this CPU owns those past its ring's end.
    page(cpu, place).map(|page| unsafe { &mut *page.cast() })
}

/// Zeroes `to` if the memory is not there.
#[inline(always)]
fn read_user<T>(to: *mut T, from: u64) -> bool {
    // SAFETY: the helper survives any source address, and the verifier checks the room at `to`.
    unsafe { bpf_probe_read_user(to.cast(), size_of::<T>() as u32, from as *const _) == 0 }
}

#[inline(always)]
pub fn record(cpu: u32, generation: u32, sample: &Sample) {
    let Some(ring) = maps::entry(&STACK_RINGS, cpu) else { return maps::lose(Loss::Stacks) };
    maps::add(&mut ring.writers, 1);
    maps::barrier();
    let (start, capacity) = (ring.next, u64::from(setting!(stack_pages_per_cpu)));
    let room = capacity.saturating_sub(start - ring.released);
    if ring.writers == 1 && room > 0 {
        let end = start + write(cpu, ring, room, sample);
        (ring.next, ring.ends[generation as usize % 2]) = (end, end);
        // Each time that the ring passes one more eighth.
        if (start ^ end) >= capacity / 8 {
            maps::notify(kind::FILLING, 0);
        }
    } else {
        maps::lose(Loss::Stacks);
    }
    maps::barrier();
    maps::add(&mut ring.writers, u64::MAX);
}

/// Returns how many pages it used.
#[inline(always)]
fn write(cpu: u32, ring: &Ring, room: u64, sample: &Sample) -> u64 {
    let Some(head) = head(cpu, ring.next) else { return 0 };
    let (task, &Sample { context, origin, address, period, time }) = (Task::current(), sample);
    head.summary = Summary {
        origin: *origin,
        address,
        period,
        time,
        pages: 0,
        lowest: 0,
        process_start: task.process_start(),
        kernel_depth: 0,
        link_count: 0,
    };
    if is_kernel(address) {
        let (to, size) = (head.kernel.as_mut_ptr().cast(), size_of_val(&head.kernel) as u32);
        // SAFETY: the first argument is the program's context, and `size` is the room at `to`.
        head.summary.kernel_depth =
            unsafe { bpf_get_stack(context, to, size, 0) }.max(0) as u64 / 8;
    }
    if head.summary.process_start == 0 {
        return 1;
    }
    let (to, size) = (head.registers.as_mut_ptr().cast(), size_of_val(&head.registers) as u32);
    // SAFETY: the helper survives any source address, and `size` is the room at `to`.
    unsafe { bpf_probe_read_kernel(to, size, task.user_registers() as *const _) };
    head.summary.link_count = follow_links(cpu, ring.next);
    head.summary.pages = copy_stack(cpu, ring.next, room - 1);
    1 + head.summary.pages
}

/// The distance from the stack pointer to the top of its stack, or a huge one if that is not known.
#[inline(always)]
fn used(head: &Head) -> u64 {
    let (pointer, goroutine) =
        (head.registers[register::STACK], head.registers[register::GOROUTINE]);
    // A goroutine starts with the bounds of its stack, whose size is a power of two.
    let mut bounds = [0_u64; 2];
    if is_pointer(goroutine) {
        read_user(&raw mut bounds, goroutine);
    }
    let size = bounds[1].wrapping_sub(bounds[0]);
    let of_goroutine =
        if size & size.wrapping_sub(1) == 0 && bounds[0] < pointer { bounds[1] } else { 0 };
    // C libraries put a thread's own data at the top of its stack.
    let task = Task::current();
    let tops =
        [head.summary.process_start, task.thread_pointer(), task.signal_stack_top(), of_goroutine];
    tops.iter().fold(u64::MAX, |least, top| least.min(top.wrapping_sub(pointer)))
}

/// A read that fails takes a fault, which costs as much as copying several pages.
#[inline(always)]
fn is_pointer(value: u64) -> bool {
    value.is_multiple_of(8) && (1 << 22..1 << 48).contains(&value)
}

maps::global! {
    /// Returns how many pages it copied, after the head at `place`.
    fn copy_stack(cpu: u32, place: u64, room: u64) -> u64 {
        let Some(head) = head(cpu, place) else { return 0 };
        let (pointer, used) = (head.registers[register::STACK], used(head));
        let is_bounded = used <= limits::STACK_COPY;
        let lowest = pointer.wrapping_sub(RED_ZONE) & !(PAGE - 1);
        let top = pointer.wrapping_add(if is_bounded { used } else { limits::UNBOUNDED_STACK_COPY });
        head.summary.lowest = lowest;
        copy_pages(cpu, place + 1, lowest, (top.wrapping_sub(lowest) / PAGE + 1).min(room), is_bounded.into())
    }

    /// A large frame can have pages that were never touched, so a stack whose top is known goes on
    /// past one that cannot be read.
    fn copy_pages(cpu: u32, place: u64, lowest: u64, count: u64, is_bounded: u32) -> u64 {
        const MOST: u32 = (limits::STACK_COPY / PAGE) as u32 + 2;
        for index in (0..maps::opaque(MOST)).map(u64::from) {
            // The first page may hold nothing but the red zone.
            let may_be_absent = u64::from(is_bounded) | u64::from(index == 0);
            if copy_page(cpu, place + index, lowest + index * PAGE, count.wrapping_sub(index), may_be_absent) == 0 {
                return index;
            }
        }
        MOST.into()
    }

    /// Returns 0 at the end of the stack.
    fn copy_page(cpu: u32, place: u64, from: u64, left: u64, may_be_absent: u64) -> u32 {
        let to = page(cpu, place).filter(|_| left != 0);
        to.is_some_and(|to| read_user(to.cast::<[u8; PAGE as usize]>(), from) || may_be_absent != 0).into()
    }

    /// Returns how many links it read.
    fn follow_links(cpu: u32, place: u64) -> u64 {
        let Some(head) = head(cpu, place) else { return 0 };
        let mut frame = head.registers[register::FRAME];
        for index in 0..maps::opaque(limits::FRAME_LINKS as u32) {
            let link = &mut head.links[index as usize % limits::FRAME_LINKS];
            if !is_pointer(frame) || !read_user(link, frame) {
                return index.into();
            }
            frame = link[0];
        }
        limits::FRAME_LINKS as u64
    }
}
