//! Makes true branch stacks without branch hardware, by single-stepping a program.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::workload::Process;

/// Values of `branch_sample_type`.
pub const ANY: u64 = 1 << 3;
pub const CALL_STACK: u64 = ANY | 1 << 11;
pub const COND: u64 = 1 << 10;
/// Each run is said to have taken this long for each of its instructions.
pub const CYCLES_PER_INSTRUCTION: u64 = 2;
/// Every this many times that a branch is taken, it is said to be mispredicted.
pub const MISPREDICT_EVERY: u64 = 4;
const DEPTH: usize = 16;

pub struct Steps {
    /// As `perf_branch_entry`, oldest first.
    taken: Vec<[u64; 3]>,
    maps: String,
}

fn instruction_pointer(pid: Pid) -> u64 {
    let mut registers = [0_u64; 34];
    let mut place =
        libc::iovec { iov_base: registers.as_mut_ptr().cast(), iov_len: size_of_val(&registers) };
    // SAFETY: `place` describes `registers`.
    unsafe {
        libc::ptrace(libc::PTRACE_GETREGSET, pid.as_raw_pid(), libc::NT_PRSTATUS, &mut place)
    };
    registers[if cfg!(target_arch = "x86_64") { 16 } else { 32 }]
}

fn length(memory: &File, address: u64) -> u64 {
    let mut bytes = [0; 15];
    let _ = memory.read_at(&mut bytes, address);
    if cfg!(target_arch = "x86_64") {
        iced_x86::Decoder::new(64, &bytes, 0).decode().len() as u64
    } else {
        4
    }
}

fn record(kind: u64, misc: u64, words: &[u64]) -> Vec<u64> {
    [&[kind | misc << 32 | (8 + 8 * words.len() as u64) << 48], words].concat()
}

impl Steps {
    /// The program must ask to be traced, and stop itself.
    pub fn record(command: &mut Command) -> Self {
        let process = std::mem::ManuallyDrop::new(Process::spawn(command));
        let pid = Pid::from_child(&process.0);
        let is_stopped = || waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap().1.stopped();
        assert!(is_stopped());
        let (maps, memory) = (
            fs::read_to_string(format!("/proc/{pid}/maps")).unwrap(),
            File::open(format!("/proc/{pid}/mem")).unwrap(),
        );
        let (mut taken, mut times, mut instructions) = (Vec::new(), HashMap::new(), 0);
        loop {
            let from = instruction_pointer(pid);
            let next = from + length(&memory, from);
            // SAFETY: the request takes no pointer.
            unsafe { libc::ptrace(libc::PTRACE_SINGLESTEP, pid.as_raw_pid(), 0, 0) };
            if !is_stopped() {
                return Self { taken, maps };
            }
            instructions += 1;
            let to = instruction_pointer(pid);
            if to != next && to != from {
                let time: &mut u64 = times.entry(from).and_modify(|time| *time += 1).or_insert(1);
                let prediction = if time.is_multiple_of(MISPREDICT_EVERY) { 1 } else { 2 };
                taken.push([
                    from,
                    to,
                    prediction | (CYCLES_PER_INSTRUCTION * std::mem::take(&mut instructions)) << 4,
                ]);
            }
        }
    }

    /// A perf.data with `copies` of the steps. Each stack starts with the entry that
    /// the one before ends with, so every run of the program is in it once for each copy.
    pub fn perf_data(&self, branch_types: u64, copies: usize) -> Vec<u8> {
        const PID: u64 = 7 << 32 | 7;
        // cycles:u at a period of 1,000, with the address, the process, the time and the stack.
        let attr =
            [96 << 32, 0, 1000, 0b111 | 1 << 11, 0, 1 << 5 | 1 << 8, 0, 0, 0, branch_types, 0, 0];
        // The header has the places of the event, which has no ids, and of the records.
        let header =
            [u64::from_le_bytes(*b"PERFILE2"), 104, 112, 104, 112, 216, 0, 0, 0, 0, 0, 0, 0];
        let mut words = [&header[..], &attr, &[0, 0]].concat();
        for line in self.maps.lines() {
            let [range, "r-xp", offset, _, _, path] =
                line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let (start, end) = range.split_once('-').unwrap();
            let [start, end, offset] =
                [start, end, offset].map(|digits| u64::from_str_radix(digits, 16).unwrap());
            let mut mapping = vec![PID, start, end - start, offset];
            mapping.resize(5 + path.len() / 8, 0);
            bytemuck::cast_slice_mut(&mut mapping[4..])[..path.len()]
                .copy_from_slice(path.as_bytes());
            words.extend(record(1, 2, &mapping));
        }
        let starts = (0..self.taken.len() - 1).step_by(DEPTH - 1);
        for (start, time) in std::iter::repeat_n(starts, copies).flatten().zip(1000..) {
            let stack = &self.taken[start..self.taken.len().min(start + DEPTH)];
            let mut sample = vec![stack[stack.len() - 1][1], PID, time, stack.len() as u64];
            sample.extend(stack.iter().rev().flatten());
            words.extend(record(9, 2, &sample));
            words.extend((time % 500 == 0).then(|| record(68, 0, &[])).into_iter().flatten());
        }
        words[6] = 8 * words.len() as u64 - words[5];
        bytemuck::cast_slice(&words).into()
    }
}
