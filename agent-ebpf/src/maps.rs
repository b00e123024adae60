//! The maps and the settings.
//!
//! User space makes most maps itself, in the shape that the request needs, and gives them to
//! the programs in place of these one-entry declarations.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::mem::MaybeUninit;

use agent_common::branches::{BranchKey, BranchSum, Stack};
use agent_common::counters::{CpuState, Slot};
use agent_common::notice::{Notice, kind};
use agent_common::probe::{Key, Scratch, Transitions};
use agent_common::samples::{self, SampleKey, SampleSum};
use agent_common::settings::Settings;
use agent_common::stacks::{PAGE, Ring};
use agent_common::{CgroupId, Control, Loss};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerfEventArray, RingBuf};

#[unsafe(no_mangle)]
pub static SETTINGS: MaybeUninit<Settings> = MaybeUninit::zeroed();

/// One field of the settings. The verifier sees a constant.
macro_rules! setting {
    ($($field:tt)+) => {
        // SAFETY: the loader has filled the static, and nothing writes to it.
        unsafe { (&raw const (*$crate::maps::SETTINGS.as_ptr()).$($field)+).read_volatile() }
    };
}
pub(crate) use setting;

/// Declares functions that the verifier checks once, and not again on each path to each call.
///
/// Their arguments and results must be plain numbers, and each must use all of its arguments.
macro_rules! global {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[inline(never)]
        $visibility extern "C" fn $name($($argument: $type),*) -> $result $body
    )*};
}
pub(crate) use global;

/// Passes a kernel pointer through a map, after which the verifier takes it for a plain number.
#[inline(always)]
pub fn untyped(place: &mut u64, pointer: u64) -> u64 {
    *place = pointer;
    // SAFETY: a reference is valid and aligned.
    unsafe { core::ptr::from_mut(place).read_volatile() }
}

#[map]
static CONTROL: Array<Control> = Array::with_max_entries(1, 0);
#[map]
pub static CPUS: Array<CpuState> = Array::with_max_entries(1, 0);
#[map]
static NOTICES: RingBuf = RingBuf::with_byte_size(512 << 10, 0);
/// The top cgroup of each selected subtree, and the subtree's number.
#[map]
pub static SUBTREES: HashMap<CgroupId, u64> = HashMap::with_max_entries(1, 0);
#[map]
pub static SLOTS: Array<Slot> = Array::with_max_entries(1, 0);
#[map]
pub static EVENTS: PerfEventArray<()> = PerfEventArray::new(0);
/// The last reading of each entry of `EVENTS`.
#[map]
pub static READINGS: Array<u64> = Array::with_max_entries(1, 0);
#[map]
pub static SAMPLES_0: HashMap<SampleKey, SampleSum> = HashMap::with_max_entries(1, 0);
#[map]
pub static SAMPLES_1: HashMap<SampleKey, SampleSum> = HashMap::with_max_entries(1, 0);
#[map]
pub static ANNOUNCED: Array<u64> = Array::with_max_entries(samples::ANNOUNCED, 0);
#[map]
pub static STACK_RINGS: Array<Ring> = Array::with_max_entries(1, 0);
#[map]
pub static STACK_PAGES: Array<[u64; PAGE as usize / 8]> = Array::with_max_entries(1, 0);
#[map]
pub static STACKS: Array<Stack> = Array::with_max_entries(1, 0);
#[map]
pub static BRANCHES_0: HashMap<BranchKey, BranchSum> = HashMap::with_max_entries(1, 0);
#[map]
pub static BRANCHES_1: HashMap<BranchKey, BranchSum> = HashMap::with_max_entries(1, 0);
/// The pids of the pid rule, each with a time by which its process had started.
#[map]
pub static PIDS: HashMap<u32, u64> = HashMap::with_max_entries(1, 0);
#[map]
pub static COUNTS_0: HashMap<Key, u64> = HashMap::with_max_entries(1, 0);
#[map]
pub static COUNTS_1: HashMap<Key, u64> = HashMap::with_max_entries(1, 0);
#[map]
pub static BREAKDOWNS_0: HashMap<Key, u64> = HashMap::with_max_entries(1, 0);
#[map]
pub static BREAKDOWNS_1: HashMap<Key, u64> = HashMap::with_max_entries(1, 0);

// Each load of a tracepoint program has its own of these. It never interrupts itself.
#[map]
pub static SCRATCH: Array<Scratch> = Array::with_max_entries(1, 0);
#[map]
pub static STATES: Array<Transitions> = Array::with_max_entries(1, 0);
/// One more than the index of each system call's counter, or 0.
#[map]
pub static SYSCALLS: Array<u64> = Array::with_max_entries(1, 0);

/// A value that the compiler may assume nothing of. The verifier still knows it.
#[inline(always)]
pub fn opaque_address(mut value: u64) -> u64 {
    // SAFETY: there is no instruction.
    unsafe { core::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack)) };
    value
}

/// As the bound of a loop, it keeps the compiler from unrolling it, which would slow the verifier.
#[inline(always)]
pub fn opaque(bound: u32) -> u32 {
    opaque_address(bound.into()) as u32
}

#[inline(always)]
pub fn entry<T>(array: &Array<T>, index: u32) -> Option<&'static mut T> {
    // SAFETY: an array's values live as long as the program. Each caller writes only to what its
    // CPU owns, or uses `add`.
    array.get_ptr_mut(index).map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn add(sum: &mut u64, amount: u64) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(sum, amount) };
}

#[inline(always)]
pub fn this_cpu() -> Option<(u32, &'static mut CpuState)> {
    // SAFETY: the helper has no preconditions.
    let cpu = unsafe { bpf_get_smp_processor_id() };
    Some((cpu, entry(&CPUS, cpu)?))
}

#[inline(always)]
pub fn generation() -> u32 {
    // SAFETY: a reference is valid and aligned. User space writes the field at any time.
    entry(&CONTROL, 0)
        .map_or(0, |control| unsafe { (&raw const control.generation).read_volatile() } as u32)
}

#[inline(always)]
pub fn lose(what: Loss) {
    if let Some(control) = entry(&CONTROL, 0) {
        add(&mut control.lost[what as usize], 1);
    }
}

#[inline(always)]
pub fn send(bytes: &[u8]) {
    if NOTICES.output::<[u8]>(bytes, 0).is_err() {
        lose(Loss::Notices);
    }
}

#[inline(never)]
pub fn notify(kind: u32, number: u32) {
    send(bytemuck::bytes_of(&Notice { kind, number, cgroup: CgroupId(0), parent: CgroupId(0) }));
}

/// Counts one more taken place, and asks for a drain as the count reaches `allowance`.
#[inline(always)]
pub fn take(taken: &mut u64, allowance: u32) {
    *taken += 1;
    if *taken == u64::from(allowance) {
        notify(kind::FILLING, 0);
    }
}

/// User space drains a table only once it has seen each CPU outside of any such `write`.
#[inline(always)]
pub fn writing(state: &mut CpuState, write: impl FnOnce(&mut CpuState)) {
    add(&mut state.writers, 1);
    barrier();
    write(state);
    barrier();
    add(&mut state.writers, u64::MAX);
}

#[inline(always)]
pub fn barrier() {
    // SAFETY: there is no instruction. The compiler moves no load or store across it.
    unsafe { core::arch::asm!("", options(nostack)) };
}

/// Runs `change` on the value of `key`, which starts as `empty`, in the table being filled. It is also
/// given that table's generation.
#[inline(always)]
pub fn update<K, V>(
    state: &mut CpuState,
    tables: [&HashMap<K, V>; 2],
    key: &K,
    empty: &V,
    loss: Loss,
    change: impl FnOnce(&mut V, u32),
) {
    writing(state, |state| {
        let generation = generation();
        let table = if generation == 0 { tables[0] } else { tables[1] };
        let value = table.get_ptr_mut(key).or_else(|| {
            // This fails if another CPU was first, and then the second look-up finds its entry.
            let _ = table.insert(key, empty, BPF_NOEXIST.into());
            take(&mut state.entries_taken, setting!(entries_per_cpu));
            table.get_ptr_mut(key)
        });
        match value {
            // SAFETY: the entry is not removed while this CPU has a writer.
            Some(value) => change(unsafe { &mut *value }, generation),
            None => lose(loss),
        }
    });
}
