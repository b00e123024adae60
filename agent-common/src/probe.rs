//! What is done with one tracepoint's events: a compiled filter, and the fields to count by.

use bytemuck::{Pod, Zeroable};

use crate::{Owner, limits};

/// Where a field's value is.
pub mod place {
    pub const NUMBER: u32 = 0;
    pub const CPU: u32 = 1;
    /// The thread's id in the initial pid namespace, as the kernel's `common_pid`.
    pub const THREAD: u32 = 2;
    /// The process's id in the agent's pid namespace.
    pub const PROCESS: u32 = 3;
    // The rest are text.
    pub const COMM: u32 = 4;
    pub const ARRAY: u32 = 5;
    pub const DATA_LOC: u32 = 6;
    pub const REL_LOC: u32 = 7;
    pub const POINTER: u32 = 8;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
pub struct Field {
    pub place: u32,
    /// In the event's record.
    pub offset: u32,
    /// Of the number, or the most bytes that the text can have.
    pub size: u32,
    pub signed: u32,
}

/// So many 32-bit words of a record, after its header, can be loaded without a helper call.
pub const DIRECT_WORDS: u32 = 16;

impl Field {
    /// The first of the direct words that hold the number, if it is made of them.
    #[inline(always)]
    pub const fn first_word(&self) -> Option<u32> {
        let is_direct = (self.offset | self.size).is_multiple_of(4)
            && self.offset + self.size <= 8 + 4 * DIRECT_WORDS;
        if is_direct { Some((self.offset / 4).wrapping_sub(2)) } else { None }
    }

    #[inline(always)]
    pub const fn is_text(&self) -> bool {
        self.place >= place::COMM
    }

    /// Cuts a number to the field's size, and extends its sign if it has one.
    #[inline(always)]
    pub const fn widen(&self, raw: u64) -> u64 {
        let unused = 64 - 8 * self.size;
        let high = raw.wrapping_shl(unused);
        if self.signed == 0 {
            high.wrapping_shr(unused)
        } else {
            (high as i64).wrapping_shr(unused) as u64
        }
    }

    /// The bytes that it takes in a [`Key`]. Text ends with a NUL.
    #[inline(always)]
    pub const fn key_bytes(&self) -> u32 {
        match self.size {
            _ if !self.is_text() => 8,
            size if size < limits::KEY_TEXT => (size + 8) & !7,
            _ => limits::KEY_TEXT,
        }
    }
}

/// One comparison. Whatever its result, the next is a later one, so evaluation always ends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
pub struct Test {
    pub field: Field,
    /// With a `mask` of 0 a number passes if it is from `low` to `low + span`, which may wrap.
    /// For text, `low` is the automaton's first state.
    pub low: u64,
    pub span: u64,
    pub mask: u64,
    /// The test that follows, or [`ACCEPT`] or [`REJECT`].
    pub if_true: u32,
    pub if_false: u32,
}

pub const ACCEPT: u32 = 1000;
pub const REJECT: u32 = 1001;

/// A state of the automaton that matches text: the state that each byte leads to.
pub type Transitions = [u16; 256];

/// The automaton's final states. A NUL always leads to one of them.
pub const MISMATCH: u16 = 0;
pub const MATCH: u16 = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
pub struct Probe {
    pub tests: [Test; limits::FILTER_TESTS],
    pub by: [Field; limits::BY_FIELDS],
    pub histogram: Field,
    pub test_count: u32,
    pub by_count: u32,
    pub has_histogram: u32,
    /// Whether a key tells the system calls of 32-bit programs, whose numbers differ, from others.
    pub marks_compat: u32,
    /// The index of the counter, or of the sampled event.
    pub event: u32,
    /// One more than the column of the slots that it counts in, or 0 to count in a hash map.
    pub column: u32,
    /// 0 to count the events, or else to sample one in this many.
    pub period: u64,
    /// Whether a sample is taken at the user code that made a system call.
    pub samples_caller: u32,
    /// A bit for each direct word that a field needs.
    pub words: u32,
}

/// One event of a tracepoint.
pub trait Event {
    /// The field's bytes, and perhaps others above them.
    fn number(&self, field: &Field) -> u64;
    /// False for text that cannot be read, as in the kernel's filters.
    fn matches(&self, field: &Field, first_state: u32) -> bool;
}

impl Probe {
    #[inline(always)]
    pub fn accepts(&self, event: &impl Event) -> bool {
        let mut next = 0;
        // Visiting every test in order shows the verifier that the loop ends.
        for (index, test) in (0..self.test_count).zip(&self.tests) {
            if next != index {
                continue;
            }
            let passes = if test.field.is_text() {
                event.matches(&test.field, test.low as u32)
            } else {
                let value = test.field.widen(event.number(&test.field));
                if test.mask == 0 {
                    value.wrapping_sub(test.low) <= test.span
                } else {
                    value & test.mask != 0
                }
            };
            next = if passes { test.if_true } else { test.if_false };
        }
        next != REJECT
    }
}

/// The key of a count. In a breakdown the values of the fields follow it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Key {
    pub owner: Owner,
    pub event: u32,
    pub bucket: u16,
    pub compat: u16,
}

/// Stands in a key for text that could not be read.
pub const UNREADABLE: [u8; 2] = [0, 1];

/// Room for one program to work in on one CPU. The stack is too small.
#[repr(C)]
pub struct Scratch {
    pub key: Key,
    pub values: [u8; limits::BY_FIELDS * limits::KEY_TEXT as usize],
    pub text: [u8; limits::FILTERED_TEXT],
}

/// 0 holds the negative numbers, 1 holds zero, and `2 + k` those from 2^k to 2^(k+1) - 1.
#[inline(always)]
pub const fn bucket(value: u64, signed: bool) -> u16 {
    if signed && (value as i64) < 0 {
        return 0;
    }
    // Smearing the highest bit and counting needs no branch, each of which the verifier must follow.
    let mut smeared = value;
    let mut shift = 1;
    while shift < 64 {
        smeared |= smeared >> shift;
        shift *= 2;
    }
    1 + smeared.count_ones() as u16
}

/// The lowest and highest number in a bucket.
pub const fn bucket_range(bucket: u32) -> (i128, i128) {
    match bucket {
        0 => (i64::MIN as i128, -1),
        1 => (0, 0),
        _ => (1 << (bucket - 2), (1 << (bucket - 1)) - 1),
    }
}

pub const BUCKETS: u32 = 66;

const _: () =
    assert!(size_of::<Test>() == 48 && size_of::<Key>() == 24 && size_of::<Probe>() == 1656);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_number_is_within_its_bucket() {
        for value in (0..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit, u64::MAX << bit]) {
            for (signed, number) in [(false, i128::from(value)), (true, i128::from(value as i64))] {
                let (low, high) = bucket_range(bucket(value, signed).into());
                assert!(
                    (low..=high).contains(&number) && u32::from(bucket(value, signed)) < BUCKETS,
                    "{number}"
                );
            }
        }
    }
}
