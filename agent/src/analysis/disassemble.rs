//! x86 and arm64 machine code.

use capstone::Capstone;
use capstone::arch::{BuildsCapstone, arm64};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Formatter, GasFormatter, Mnemonic, OpKind};

use crate::snapshot::{Architecture, BranchKind};

/// What a conditional branch tests in the flags, by its architecture's four-bit code.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Condition {
    X86(u8),
    Arm64(u8),
}

/// Whether a branch is taken with this value of `eflags` or `pstate`.
pub fn holds(condition: Condition, flags: u64) -> bool {
    let flag = |bit: u32| flags >> bit & 1 == 1;
    // In both, an odd code is the opposite of the even one before it.
    let (code, even) = match condition {
        Condition::X86(code) => {
            let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(flag);
            (
                code,
                [
                    overflow,
                    carry,
                    zero,
                    carry || zero,
                    sign,
                    parity,
                    sign != overflow,
                    zero || sign != overflow,
                ],
            )
        }
        Condition::Arm64(code) => {
            let [overflow, carry, zero, sign] = [28, 29, 30, 31].map(flag);
            (
                code,
                [
                    zero,
                    carry,
                    sign,
                    overflow,
                    carry && !zero,
                    sign == overflow,
                    !zero && sign == overflow,
                    true,
                ],
            )
        }
    };
    even[usize::from(code / 2 % 8)] != (code % 2 == 1)
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub offset: u64,
    pub length: u64,
    /// `None` if it is no branch.
    pub kind: Option<BranchKind>,
    /// `None` also for a branch that tests a register.
    pub condition: Option<Condition>,
    pub is_padding: bool,
    /// Where a direct jump or call leads.
    pub target: Option<u64>,
    /// The address of a memory operand that is relative to the instruction.
    pub memory: Option<u64>,
}

fn x86_decoder(architecture: Architecture, address: u64, code: &[u8]) -> Decoder<'_> {
    let bits = if architecture == Architecture::X86 { 32 } else { 64 };
    Decoder::with_ip(bits, code, address, DecoderOptions::NONE)
}

/// The instructions of code that starts at `address`. Those that are not valid keep their place.
pub fn instructions(
    architecture: Architecture,
    address: u64,
    code: &[u8],
) -> impl Iterator<Item = Instruction> {
    let is_x86 = matches!(architecture, Architecture::X86 | Architecture::X86_64);
    let x86 = is_x86.then(|| decode_x86(x86_decoder(architecture, address, code)));
    let arm64 = (architecture == Architecture::Arm64).then(|| decode_arm64(address, code));
    x86.into_iter().flatten().chain(arm64.into_iter().flatten())
}

pub fn decode(architecture: Architecture, address: u64, code: &[u8]) -> Vec<Instruction> {
    let mut all = Vec::with_capacity(code.len() / 4);
    // Through `next`, each step would ask again which architecture it is.
    instructions(architecture, address, code).for_each(|instruction| all.push(instruction));
    all
}

fn decode_x86(decoder: Decoder) -> impl Iterator<Item = Instruction> {
    let mut offset = 0;
    let convert = move |instruction: iced_x86::Instruction| {
        let length = instruction.len() as u64;
        offset += length;
        let direct = matches!(instruction.op0_kind(), OpKind::NearBranch32 | OpKind::NearBranch64);
        Instruction {
            offset: offset - length,
            length,
            kind: match (instruction.mnemonic(), instruction.flow_control()) {
                (Mnemonic::Syscall | Mnemonic::Sysenter, _) => Some(BranchKind::Syscall),
                (Mnemonic::Sysret | Mnemonic::Sysretq | Mnemonic::Sysexit, _) => {
                    Some(BranchKind::Sysret)
                }
                (Mnemonic::Iretd | Mnemonic::Iretq, _) => Some(BranchKind::Eret),
                (_, FlowControl::ConditionalBranch) => Some(BranchKind::Cond),
                (_, FlowControl::UnconditionalBranch) => Some(BranchKind::Uncond),
                (_, FlowControl::IndirectBranch) => Some(BranchKind::Ind),
                (_, FlowControl::Call) => Some(BranchKind::Call),
                (_, FlowControl::IndirectCall) => Some(BranchKind::IndCall),
                (_, FlowControl::Return) => Some(BranchKind::Ret),
                _ => None,
            },
            // iced's codes are the architecture's, after one for "none".
            condition: instruction
                .is_jcc_short_or_near()
                .then(|| Condition::X86(instruction.condition_code() as u8 - 1)),
            is_padding: matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3),
            target: direct.then(|| instruction.near_branch_target()),
            memory: instruction
                .is_ip_rel_memory_operand()
                .then(|| instruction.ip_rel_memory_address()),
        }
    };
    decoder.into_iter().map(convert)
}

fn decode_arm64(address: u64, code: &[u8]) -> impl Iterator<Item = Instruction> {
    // The register that the previous instruction, an `adrp`, loaded with a page's address.
    let mut page = None;
    let convert = move |(word, offset): (&[u8; 4], u64)| {
        let word = u32::from_le_bytes(*word);
        let here = address.wrapping_add(offset);
        let signed =
            |low: u32, bits: u32| i64::from((word << (32 - low - bits)) as i32 >> (32 - bits));
        let is = |mask: u32, pattern: u32| word & mask == pattern;
        let distance = match () {
            () if is(0x7c00_0000, 0x1400_0000) => Some(signed(0, 26)), // b, bl
            () if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => {
                Some(signed(5, 19))
            } // b.cond, cbz
            () if is(0x7e00_0000, 0x3600_0000) => Some(signed(5, 14)), // tbz
            () => None,
        };
        let loads_from_page =
            |(register, _): &(u32, u64)| is(0xffc0_03e0, 0xf940_0000 | register << 5);
        let memory =
            page.filter(loads_from_page).map(|(_, page)| page + u64::from(word >> 10 & 0xfff) * 8);
        page = is(0x9f00_0000, 0x9000_0000).then(|| {
            let pages = signed(5, 19) << 2 | i64::from(word >> 29 & 3);
            (word & 31, (here & !0xfff).wrapping_add_signed(pages << 12))
        });
        let kind = match () {
            () if is(0xfc00_0000, 0x1400_0000) => Some(BranchKind::Uncond),
            () if is(0xfc00_0000, 0x9400_0000) => Some(BranchKind::Call),
            () if distance.is_some() => Some(BranchKind::Cond),
            // br, blr, ret and eret, with or without pointer authentication.
            () if is(0xfe1f_0000, 0xd61f_0000) => [
                BranchKind::Ind,
                BranchKind::IndCall,
                BranchKind::Ret,
                BranchKind::Unknown,
                BranchKind::Eret,
            ]
            .get(word as usize >> 21 & 7)
            .copied(),
            () if is(0xffe0_001f, 0xd400_0001) => Some(BranchKind::Syscall),
            () => None,
        };
        let condition = (is(0xff00_0000, 0x5400_0000) && word & 15 < 14)
            .then_some(Condition::Arm64(word as u8 & 15));
        let target = distance.map(|words| here.wrapping_add_signed(words * 4));
        Instruction {
            offset,
            length: 4,
            kind,
            condition,
            is_padding: word == 0xd503_201f,
            target,
            memory,
        }
    };
    code.as_chunks().0.iter().zip((0..).step_by(4)).map(convert)
}

/// The text of each instruction that [`decode`] gives. A direct target is the last word.
pub fn texts(architecture: Architecture, address: u64, code: &[u8]) -> Vec<String> {
    match architecture {
        Architecture::X86 | Architecture::X86_64 => {
            let mut formatter = GasFormatter::new();
            let options = formatter.options_mut();
            options.set_uppercase_hex(false);
            options.set_rip_relative_addresses(true);
            options.set_small_hex_numbers_in_decimal(false);
            let format = |instruction| {
                let mut text = String::with_capacity(40);
                formatter.format(&instruction, &mut text);
                text
            };
            x86_decoder(architecture, address, code).into_iter().map(format).collect()
        }
        Architecture::Arm64 => {
            let capstone = Capstone::new().arm64().mode(arm64::ArchMode::Arm).build().ok();
            let format = |(word, offset): (&[u8; 4], u64)| {
                let known = capstone.as_ref().and_then(|capstone| {
                    let decoded =
                        capstone.disasm_count(word, address.wrapping_add(offset), 1).ok()?;
                    let instruction = decoded.first()?;
                    Some(
                        format!("{} {}", instruction.mnemonic()?, instruction.op_str()?)
                            .trim_end()
                            .into(),
                    )
                });
                known.unwrap_or_else(|| format!(".inst {:#010x}", u32::from_le_bytes(*word)))
            };
            code.as_chunks().0.iter().zip((0..).step_by(4)).map(format).collect()
        }
        Architecture::Other => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_target_is_the_last_word_of_its_text(code in prop::collection::vec(any::<u8>(), 0..400)) {
            for architecture in [Architecture::X86_64, Architecture::Arm64] {
                let (decoded, texts) = (decode(architecture, 1 << 32, &code), texts(architecture, 1 << 32, &code));
                prop_assert_eq!(decoded.len(), texts.len());
                for (instruction, text) in decoded.iter().zip(texts).filter(|(_, text)| !text.starts_with(".inst")) {
                    let last = text.rsplit_once("0x").and_then(|(_, digits)| u64::from_str_radix(digits, 16).ok());
                    prop_assert!(instruction.target.is_none_or(|target| last == Some(target)), "{}", text);
                }
            }
        }
    }

    #[test]
    fn conditions_are_those_of_the_comparisons_that_they_are_named_for() {
        let numbers = [0, 1, 5, 0x7f, 0x80, 0xff_u8];
        for (a, b) in numbers.into_iter().flat_map(|a| numbers.map(|b| (a, b))) {
            let (signed_a, signed_b) = (a as i8, b as i8);
            let (difference, overflow) = signed_a.overflowing_sub(signed_b);
            let bits =
                |flags: [(bool, u32); 4]| flags.iter().map(|(on, bit)| u64::from(*on) << bit).sum();
            let eflags = bits([(a < b, 0), (a == b, 6), (difference < 0, 7), (overflow, 11)]);
            let pstate = bits([(a >= b, 29), (a == b, 30), (difference < 0, 31), (overflow, 28)]);
            // jne, jb, ja, jl and jle; b.ne, b.lo, b.hi, b.lt and b.le.
            for (x86, arm64, truth) in [
                (0x75, 1, a != b),
                (0x72, 3, a < b),
                (0x77, 8, a > b),
                (0x7c, 11, signed_a < signed_b),
                (0x7e, 13, signed_a <= signed_b),
            ] {
                let taken = |architecture, code: &[u8], flags| {
                    holds(decode(architecture, 0, code)[0].condition.unwrap(), flags)
                };
                assert_eq!(taken(Architecture::X86_64, &[x86, 0], eflags), truth);
                assert_eq!(taken(Architecture::Arm64, &[arm64, 0, 0, 0x54], pstate), truth);
            }
        }
    }

    #[test]
    fn an_arm64_plt_entry_names_its_slot() {
        // adrp x16, 0x20000; ldr x17, [x16, #8]; add x16, x16, #8; br x17
        let code = [0x9000_0110_u32, 0xf940_0611, 0x9100_2210, 0xd61f_0220].map(u32::to_le_bytes);
        let entry = decode(Architecture::Arm64, 0x5f0, code.as_flattened());
        assert_eq!((entry[1].memory, entry[3].kind), (Some(0x20008), Some(BranchKind::Ind)));
    }
}
