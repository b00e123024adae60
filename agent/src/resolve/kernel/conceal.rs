//! Takes the kernel's own addresses out of its x86-64 code. A snapshot is made to be passed on, and
//! one of them would tell where the kernel is.

use agent_common::samples::is_kernel;
use iced_x86::{Decoder, DecoderOptions, OpKind};

/// Small negative numbers, masks and the fixed bases of the memory map are not addresses.
fn is_address(value: u64) -> bool {
    (0xff00_0000_0000_0000..0xffff_ffff_ff00_0000).contains(&value) && value.trailing_zeros() < 31
}

/// Each becomes 0, as in a module that has not been loaded. `code` starts at `address`.
pub fn conceal(address: u64, code: &mut [u8]) {
    let original = code.to_vec();
    let mut decoder = Decoder::with_ip(64, &original, address, DecoderOptions::NONE);
    while decoder.can_decode() {
        let (start, instruction) = (decoder.position(), decoder.decode());
        let places = decoder.get_constant_offsets(&instruction);
        let mut operands = instruction.op_kinds().zip(0..);
        let has_immediate = operands.any(|(kind, index)| {
            matches!(kind, OpKind::Immediate32to64 | OpKind::Immediate64)
                && is_address(instruction.immediate(index))
        });
        let displacement = instruction.memory_displacement64();
        let has_displacement = match instruction.is_ip_rel_memory_operand() {
            // Per-CPU data starts at 0, so the distance to it is the instruction's own address.
            true => !is_kernel(displacement),
            false => is_address(displacement),
        };
        if has_immediate {
            code[start + places.immediate_offset()..][..places.immediate_size()].fill(0);
        }
        if has_displacement {
            code[start + places.displacement_offset()..][..places.displacement_size()].fill(0);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn addresses_go_and_other_constants_stay() {
        for (before, after) in [
            // mov $0xffffffff9a123450,%rdi; mov 0xffffffff9a123450(,%rax,8),%rax; movabs
            ("48c7c75034129a", "48c7c700000000"),
            ("488b04c55034129a", "488b04c500000000"),
            ("48b85034120080a1ffff", "48b80000000000000000"),
            // incl %gs:0x2ea00, by its distance.
            ("65ff05f9e90266", "65ff0500000000"),
            // mov $-22,%rax; and $-4096,%rax; mov $0x9a123450,%eax; a load and a call nearby.
            ("48c7c0eaffffff482500f0ffff", "48c7c0eaffffff482500f0ffff"),
            ("b85034129a488b0500100000e800100000", "b85034129a488b0500100000e800100000"),
        ] {
            let mut code = hex::decode(before).unwrap();
            super::conceal(0xffff_ffff_9a00_0000, &mut code);
            assert_eq!(hex::encode(code), after);
        }
    }
}
