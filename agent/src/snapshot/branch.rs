//! The stored messages of branches, and the ways from a place in the code to its addresses.

use std::ops::AddAssign;

use prost::{Enumeration, Message};

use super::{Object, Snapshot};

/// A place in the code.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd, Message)]
pub struct Place {
    #[prost(uint32, tag = "1")]
    pub object: u32,
    #[prost(uint32, optional, tag = "2")]
    pub function: Option<u32>,
    /// From the function's start, or else the offset in the file.
    #[prost(uint64, tag = "3")]
    pub offset: u64,
}

/// Up to 14, the kernel's `PERF_BR_*`.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Enumeration, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BranchKind {
    Unknown = 0,
    Cond = 1,
    Uncond = 2,
    Ind = 3,
    Call = 4,
    IndCall = 5,
    Ret = 6,
    Syscall = 7,
    Sysret = 8,
    CondCall = 9,
    CondRet = 10,
    Eret = 11,
    Irq = 12,
    Serror = 13,
    NoTx = 14,
}

/// Of a branch, or of the branch that ends a run.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Outcomes {
    #[prost(uint64, tag = "1")]
    pub taken: u64,
    /// Both are 0 where the hardware does not tell.
    #[prost(uint64, tag = "2")]
    pub predicted: u64,
    #[prost(uint64, tag = "3")]
    pub mispredicted: u64,
    /// The cycles since the branch before, summed over the `timed` entries that had them.
    #[prost(uint64, tag = "4")]
    pub cycles: u64,
    #[prost(uint64, tag = "5")]
    pub timed: u64,
    /// How often a breakpoint saw it run, taken or not.
    #[prost(uint64, tag = "6")]
    pub probed: u64,
}

/// A taken branch, or a run of code that had none but the last.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd, Message)]
pub struct Span {
    #[prost(uint32, tag = "1")]
    pub event: u32,
    #[prost(uint32, tag = "2")]
    pub cgroup: u32,
    #[prost(message, required, tag = "3")]
    pub from: Place,
    #[prost(message, required, tag = "4")]
    pub to: Place,
    /// Unknown for a run.
    #[prost(enumeration = "BranchKind", tag = "5")]
    pub kind: i32,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Flow {
    #[prost(message, required, tag = "1")]
    pub span: Span,
    #[prost(message, required, tag = "2")]
    pub outcomes: Outcomes,
}

/// A part of a file that is loaded.
#[derive(Clone, Copy, Eq, Hash, PartialEq, Message)]
pub struct Segment {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(uint64, tag = "2")]
    pub address: u64,
    #[prost(uint64, tag = "3")]
    pub size: u64,
    #[prost(bool, tag = "4")]
    pub executable: bool,
}

/// An offset in a file, as opposed to an address in the file's own terms.
#[derive(Clone, Copy)]
pub struct FileOffset(pub u64);

fn translate(value: u64, from: u64, to: u64, size: u64) -> Option<u64> {
    to.checked_add(value.checked_sub(from).filter(|distance| *distance < size)?)
}

impl Object {
    pub fn address(&self, FileOffset(offset): FileOffset) -> Option<u64> {
        self.segments
            .iter()
            .find_map(|segment| translate(offset, segment.offset, segment.address, segment.size))
    }

    pub fn offset(&self, address: u64) -> Option<FileOffset> {
        self.segments
            .iter()
            .find_map(|segment| translate(address, segment.address, segment.offset, segment.size))
            .map(FileOffset)
    }
}

impl Snapshot {
    /// `None` if the object's file was not found.
    pub fn address(&self, place: Place) -> Option<u64> {
        match place.function {
            Some(function) => self.functions[function as usize].address.checked_add(place.offset),
            None => self.objects[place.object as usize].address(FileOffset(place.offset)),
        }
    }

    pub fn file_offset(&self, place: Place) -> Option<FileOffset> {
        match place.function {
            Some(_) => self.objects[place.object as usize].offset(self.address(place)?),
            None => Some(FileOffset(place.offset)),
        }
    }
}

impl Outcomes {
    pub fn known_mispredicted(&self) -> Option<u64> {
        (self.predicted | self.mispredicted != 0).then_some(self.mispredicted)
    }

    pub fn mean_cycles(&self) -> Option<f64> {
        (self.cycles != 0 && self.timed != 0).then(|| self.cycles as f64 / self.timed as f64)
    }
}

impl From<agent_common::branches::Outcomes> for Outcomes {
    fn from(
        agent_common::branches::Outcomes { count, predicted, mispredicted, cycles, timed }: agent_common::branches::Outcomes,
    ) -> Self {
        Self { taken: count, predicted, mispredicted, cycles, timed, probed: 0 }
    }
}

impl AddAssign for Outcomes {
    fn add_assign(&mut self, other: Self) {
        let Self { taken, predicted, mispredicted, cycles, timed, probed } = other;
        let sums = [
            &mut self.taken,
            &mut self.predicted,
            &mut self.mispredicted,
            &mut self.cycles,
            &mut self.timed,
            &mut self.probed,
        ];
        for (sum, more) in
            sums.into_iter().zip([taken, predicted, mispredicted, cycles, timed, probed])
        {
            *sum = sum.saturating_add(more);
        }
    }
}
