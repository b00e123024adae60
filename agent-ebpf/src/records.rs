//! Reads the fields of a tracepoint's event.

use agent_common::Loss;
use agent_common::limits::FILTERED_TEXT;
use agent_common::probe::{self, DIRECT_WORDS, Field, MATCH, place};
use agent_common::samples::is_kernel;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::{bpf_probe_read_kernel_str, bpf_probe_read_user_str};

use crate::kernel::{Memory, Probed, Registers, Task};
use crate::maps::{self, SCRATCH, STATES};

/// The bytes of an event, laid out as its `format` file says.
pub trait Record {
    /// A number, and perhaps other bytes above it.
    fn load(&self, field: &Field) -> u64;
    fn address(&self) -> u64;
    #[inline(always)]
    fn pointer(&self, offset: u32) -> u64 {
        Probed::read(self.address(), offset)
    }
}

/// The context of a tracepoint program, with a copy of the words that its numbers are in.
pub struct Context {
    pub address: u64,
    words: [u32; DIRECT_WORDS as usize],
}

impl Context {
    /// Before Linux 7 a load from the context must have its offset in the instruction, and a load
    /// past the record's end is refused. `wanted` is a constant, so the other loads are dead code.
    #[inline(always)]
    pub fn new(address: u64, wanted: u32) -> Self {
        let mut words = [0; DIRECT_WORDS as usize];
        macro_rules! copy {
            ($($word:literal)*) => {$(
                if wanted & 1 << $word != 0 {
                    let word: u64;
                    // SAFETY: the kernel checks at attach time that the event has these bytes.
                    unsafe { core::arch::asm!("{} = *(u32 *)({} + {})", out(reg) word, in(reg) address, const 8 + 4 * $word) };
                    words[$word] = word as u32;
                }
            )*};
        }
        copy!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        Self { address, words }
    }
}

impl Record for Context {
    #[inline(always)]
    fn load(&self, field: &Field) -> u64 {
        let word =
            |index: u32| u64::from(self.words[(maps::opaque(index) % DIRECT_WORDS) as usize]);
        match field.first_word() {
            Some(first) if field.size == 4 => word(first),
            Some(first) => word(first) | word(first + 1) << 32,
            None => Probed::read(self.address, field.offset),
        }
    }

    #[inline(always)]
    fn address(&self) -> u64 {
        self.address
    }
}

/// What the record of a `syscalls` tracepoint would hold.
pub struct SystemCall {
    pub number: u32,
    pub registers: Registers,
    /// On the way out.
    pub result: Option<u64>,
}

impl Record for SystemCall {
    #[inline(always)]
    fn load(&self, field: &Field) -> u64 {
        match self.result {
            _ if field.offset < 16 => self.number.into(),
            Some(result) => result,
            None => self.pointer(field.offset),
        }
    }

    #[inline(always)]
    fn pointer(&self, offset: u32) -> u64 {
        self.registers.argument(offset / 8 - 2)
    }

    /// Its only text is behind pointers.
    #[inline(always)]
    fn address(&self) -> u64 {
        0
    }
}

pub struct Event<R> {
    pub record: R,
    pub cpu: u32,
}

impl<R: Record> Event<R> {
    /// Copies text and a NUL into `room` bytes at `to`. Returns whether it could be read.
    #[inline(always)]
    pub fn copy_text(&self, field: &Field, to: *mut u8, room: u32) -> bool {
        let start = self.record.address();
        let mut from = match field.place {
            place::COMM => Task::current().comm(),
            place::ARRAY => start + u64::from(field.offset),
            place::POINTER => self.record.pointer(field.offset),
            _ => Probed::read::<u16>(start, field.offset).into(),
        };
        if field.place == place::DATA_LOC {
            from += start;
        } else if field.place == place::REL_LOC {
            from += start + u64::from(field.offset + 4);
        }
        let room = room.min(field.size + 1);
        // SAFETY: the helpers survive any source address, and the verifier checks the room at `to`.
        let length = unsafe {
            if field.place == place::POINTER && !is_kernel(from) {
                bpf_probe_read_user_str(to.cast(), room, from as *const _)
            } else {
                bpf_probe_read_kernel_str(to.cast(), room, from as *const _)
            }
        };
        if length < 0 && field.place == place::POINTER && from != 0 {
            maps::lose(Loss::UnreadableStrings);
        }
        length >= 0
    }
}

impl<R: Record> probe::Event for Event<R> {
    #[inline(always)]
    fn number(&self, field: &Field) -> u64 {
        match field.place {
            place::NUMBER => self.record.load(field),
            place::CPU => self.cpu.into(),
            place::THREAD => bpf_get_current_pid_tgid(),
            _ => Task::current().pid().into(),
        }
    }

    #[inline(always)]
    fn matches(&self, field: &Field, first_state: u32) -> bool {
        maps::entry(&SCRATCH, self.cpu).is_some_and(|scratch| {
            self.copy_text(field, scratch.text.as_mut_ptr(), FILTERED_TEXT as u32)
                && run_automaton(self.cpu, first_state) == u32::from(MATCH)
        })
    }
}

/// The verifier follows each turn of a loop, so one of 4,096 is made of two of 64.
const CHUNK: usize = 64;

maps::global! {
    /// The state in which the automaton is at the end of this CPU's text.
    fn run_automaton(cpu: u32, first_state: u32) -> u32 {
        let mut state = first_state;
        for chunk in 0..maps::opaque((FILTERED_TEXT / CHUNK) as u32) {
            state = run_chunk(cpu, state, chunk);
            if state <= u32::from(MATCH) {
                break;
            }
        }
        state
    }

    fn run_chunk(cpu: u32, first_state: u32, chunk: u32) -> u32 {
        let Some(scratch) = maps::entry(&SCRATCH, cpu) else { return 0 };
        let bytes = &scratch.text.as_chunks::<CHUNK>().0[chunk as usize % (FILTERED_TEXT / CHUNK)];
        let mut state = first_state;
        for byte in bytes.iter().take(maps::opaque(CHUNK as u32) as usize) {
            state = maps::entry(&STATES, state).map_or(0, |next| next[usize::from(*byte)].into());
            if state <= u32::from(MATCH) {
                break;
            }
        }
        state
    }
}
