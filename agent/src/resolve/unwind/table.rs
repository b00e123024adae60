//! A file's `.eh_frame`. Only its index stays in memory: the section can have tens of megabytes,
//! of which a trace needs a few entries.

use addr2line::gimli::{
    self, BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, LittleEndian,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
};
use object::{Object, ObjectSection};

use super::rule::{PC, Rule, Value, X86};
use crate::resolve::contents::Elf;

/// The bytes of one entry.
const LARGEST_ENTRY: u32 = 1 << 20;

pub struct Table {
    /// Of the section.
    address: u64,
    /// Sorted: the distance from the section to a function, and the offset of its entry.
    entries: Vec<(i32, u32)>,
}

fn from_header(elf: &Elf, mut add: impl FnMut(u64, usize)) -> Option<()> {
    let section = elf.section_by_name(".eh_frame_hdr")?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(section.address());
    let header = EhFrameHdr::new(section.data().ok()?, LittleEndian).parse(&bases, 8).ok()?;
    let (table, start) = (header.table()?, header.eh_frame_ptr().pointer());
    let mut entries = table.iter(&bases);
    while let Ok(Some((function, entry))) = entries.next() {
        add(function.pointer(), entry.pointer().wrapping_sub(start) as usize);
    }
    Some(())
}

fn section(bytes: &[u8]) -> EhFrame<gimli::EndianSlice<'_, LittleEndian>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_vendor(if X86 { gimli::Vendor::Default } else { gimli::Vendor::AArch64 });
    section
}

impl Table {
    pub fn new(elf: &Elf) -> Option<Self> {
        let frames = elf.section_by_name(".eh_frame")?;
        let (address, mut entries) = (frames.address(), Vec::new());
        let mut add = |function: u64, offset: usize| {
            let distance = i32::try_from(function.wrapping_sub(address) as i64).ok();
            entries.extend(distance.zip(u32::try_from(offset).ok()));
        };
        // GCC links a static program without the header.
        if from_header(elf, &mut add).is_none() {
            let (section, bases) =
                (section(frames.data().ok()?), BaseAddresses::default().set_eh_frame(address));
            let mut all = section.entries(&bases);
            while let Ok(Some(entry)) = all.next() {
                if let CieOrFde::Fde(entry) = entry
                    && let Ok(entry) = entry.parse(EhFrame::cie_from_offset)
                {
                    add(entry.initial_address(), entry.offset());
                }
            }
        }
        entries.sort_unstable();
        entries.shrink_to_fit();
        Some(Self { address, entries })
    }

    /// `read` gives the file's bytes at an address.
    pub fn rule(&self, address: u64, read: impl Fn(u64, &mut [u8]) -> Option<()>) -> Option<Rule> {
        let distance = address.wrapping_sub(self.address) as i64;
        let after = self.entries.partition_point(|(function, _)| i64::from(*function) <= distance);
        let own_address = self.address.wrapping_add(self.entries[after.checked_sub(1)?].1.into());
        let entry = |address: u64| {
            let mut length = [0; 4];
            read(address, &mut length)?;
            let length = Some(u32::from_le_bytes(length))
                .filter(|length| (4..LARGEST_ENTRY).contains(length))?;
            let mut bytes = vec![0; 4 + length as usize];
            read(address, &mut bytes).map(|()| bytes)
        };
        // A section of just two entries: the common one that the function's points back to, and it.
        let mut own = entry(own_address)?;
        let back = u32::from_le_bytes(own[4..8].try_into().ok()?);
        let mut bytes = entry(own_address.wrapping_add(4).wrapping_sub(back.into()))?;
        let offset = bytes.len();
        own[4..8].copy_from_slice(&(offset as u32 + 4).to_le_bytes());
        bytes.append(&mut own);
        decode(&bytes, own_address.wrapping_sub(offset as u64), offset, address)
    }
}

fn decode(bytes: &[u8], start: u64, offset: usize, address: u64) -> Option<Rule> {
    let (section, bases) = (section(bytes), BaseAddresses::default().set_eh_frame(start));
    let entry =
        section.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
    let mut context = UnwindContext::new();
    let row = entry.unwind_info_for_address(&section, &bases, &mut context, address).ok()?;
    let code = |expression: &UnwindExpression<usize>| {
        Some(expression.get(&section).ok()?.0.slice().into())
    };
    let cfa = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            Value::Register(register.0.into(), *offset)
        }
        CfaRule::Expression(expression) => Value::Expression(code(expression)?),
    };
    let mut saved = Vec::new();
    for (register, rule) in row.registers().filter(|(register, _)| usize::from(register.0) <= PC) {
        let value = match rule {
            RegisterRule::SameValue => continue,
            RegisterRule::Offset(offset) => Value::AtCfa(*offset),
            RegisterRule::ValOffset(offset) => Value::Cfa(*offset),
            RegisterRule::Register(other) => Value::Register(other.0.into(), 0),
            RegisterRule::Expression(expression) => Value::AtExpression(code(expression)?),
            RegisterRule::ValExpression(expression) => Value::Expression(code(expression)?),
            _ => Value::Unknown,
        };
        saved.push((register.0.into(), value));
    }
    let rule = Rule::new(cfa, saved);
    Some(if entry.is_signal_trampoline() { rule.of_signal() } else { rule })
}
