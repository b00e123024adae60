//! How to get a caller's registers at one instruction.

use addr2line::gimli::{self, EndianSlice, EvaluationResult, LittleEndian};

use super::Registers;

pub const X86: bool = cfg!(target_arch = "x86_64");
pub const FP: usize = if X86 { 6 } else { 29 };
pub const SP: usize = if X86 { 7 } else { 31 };
pub const PC: usize = if X86 { 16 } else { 32 };
/// The column of the return address.
pub const RETURN: usize = if X86 { PC } else { 30 };
/// Pointer authentication signs an arm64 return address in the bits above these.
const ADDRESS_BITS: u64 = if X86 { u64::MAX } else { (1 << 48) - 1 };

/// The CFA is the stack pointer that the caller had.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Value {
    Unknown,
    Register(usize, i64),
    Cfa(i64),
    AtCfa(i64),
    Expression(Box<[u8]>),
    AtExpression(Box<[u8]>),
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Rule {
    pub(super) cfa: Value,
    /// The other registers stay as they are.
    pub(super) saved: Vec<(usize, Value)>,
    /// The frame is the kernel's, between a signal handler and the code that it interrupted.
    pub is_signal: bool,
    pub(super) may_change_stack: bool,
    /// Nothing says that the code keeps a frame pointer.
    pub(super) is_guess: bool,
}

impl Rule {
    pub(super) fn new(cfa: Value, saved: Vec<(usize, Value)>) -> Self {
        Self { cfa, saved, is_signal: false, may_change_stack: false, is_guess: false }
    }

    pub fn root() -> Self {
        Self::new(Value::Unknown, vec![(RETURN, Value::Unknown)])
    }

    pub fn stuck() -> Self {
        Self::new(Value::Unknown, Vec::new())
    }

    /// For code that has no unwind table, such as that of a JIT compiler.
    pub fn frame_pointer() -> Self {
        let saved = vec![(FP, Value::AtCfa(-16)), (RETURN, Value::AtCfa(-8))];
        Self { is_guess: true, ..Self::new(Value::Register(FP, 16), saved) }
    }

    /// For a function that has pushed `size` bytes, and saved no register.
    pub fn plain(size: i64) -> Self {
        match X86 {
            true => Self::new(Value::Register(SP, size + 8), vec![(RETURN, Value::AtCfa(-8))]),
            false => Self::new(Value::Register(SP, size), Vec::new()),
        }
    }

    /// For Go code whose frame has `size` bytes.
    pub fn go(size: u64, writes_stack_pointer: bool) -> Self {
        let size = i64::from(size as u32);
        // On arm64 the return address is at the bottom of the frame, above the frame pointer.
        let (cfa, link) = if X86 { (size + 8, -16) } else { (size, -size - 8) };
        match size {
            _ if writes_stack_pointer => {
                Self { is_guess: false, may_change_stack: true, ..Self::frame_pointer() }
            }
            0 => Self::plain(0),
            _ => Self::new(
                Value::Register(SP, cfa),
                vec![(FP, Value::AtCfa(link)), (RETURN, Value::AtCfa(link + 8))],
            ),
        }
    }

    /// For generated code, by its name in a perf map.
    pub fn of_generated(name: Option<&str>) -> Self {
        // Python's trampolines keep no frame pointer on x86-64.
        if X86 && name.is_some_and(|name| name.starts_with("py::")) {
            Self::plain(8)
        } else {
            Self::frame_pointer()
        }
    }

    /// The vDSO of arm64 has no table for its return from a signal, so that is known by its code.
    pub fn arm64_signal(address: u64, read: impl Fn(u64, &mut [u8]) -> Option<()>) -> Option<Self> {
        const RT_SIGRETURN: u64 = 0xd400_0001_d280_1168;
        /// The offset of `uc.uc_mcontext.regs` in `struct rt_sigframe`.
        const SAVED: i64 = 312;
        let mut code = [0; 8];
        let is_it = !X86 && read(address.checked_next_multiple_of(4)?, &mut code).is_some();
        (is_it && u64::from_le_bytes(code) == RT_SIGRETURN).then(|| {
            let saved = (0..=PC).map(|number| (number, Value::AtCfa(SAVED + 8 * number as i64)));
            Self::new(Value::Register(SP, 0), saved.collect()).of_signal()
        })
    }

    pub(super) fn of_signal(self) -> Self {
        Self { is_signal: true, may_change_stack: true, ..self }
    }

    pub(super) fn is_root(&self) -> bool {
        self.saved.contains(&(RETURN, Value::Unknown))
    }

    /// Whether it follows the frame pointer, with no table that tells the size of the frame.
    pub(super) fn is_link(&self) -> bool {
        self.is_guess || (self.may_change_stack && !self.is_signal)
    }

    /// The caller's registers. `None` if its next instruction is not among those found.
    pub(super) fn apply(
        &self,
        own: &Registers,
        read: impl Fn(u64) -> Option<u64>,
    ) -> Option<Registers> {
        let find = |value: &Value, cfa: Option<u64>| match value {
            Value::Unknown => None,
            Value::Register(number, offset) => {
                Some((*own.get(*number)?)?.wrapping_add_signed(*offset))
            }
            Value::Cfa(offset) => Some(cfa?.wrapping_add_signed(*offset)),
            Value::AtCfa(offset) => read(cfa?.wrapping_add_signed(*offset)),
            Value::Expression(code) => evaluate(code, cfa, own, &read),
            Value::AtExpression(code) => read(evaluate(code, cfa, own, &read)?),
        };
        // After a link on arm64 the stack pointer is not known, but the frame pointer is at its own
        // saved value.
        let by_link = || {
            self.saved.iter().find_map(|saved| match saved {
                (FP, Value::AtCfa(offset)) if own[SP].is_none() => {
                    Some(own[FP]?.wrapping_sub(*offset as u64))
                }
                _ => None,
            })
        };
        let cfa = find(&self.cfa, None).or_else(by_link)?;
        let mut caller = *own;
        (caller[SP], caller[PC]) = ((X86 || !self.is_link()).then_some(cfa), None);
        self.saved.iter().for_each(|(number, value)| caller[*number] = find(value, Some(cfa)));
        if caller[PC].is_none() {
            caller[PC] = caller[RETURN].take().map(|address| address & ADDRESS_BITS);
        }
        caller[PC].map(|_| caller)
    }
}

fn evaluate(
    code: &[u8],
    cfa: Option<u64>,
    own: &Registers,
    read: impl Fn(u64) -> Option<u64>,
) -> Option<u64> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation = gimli::Evaluation::new(EndianSlice::new(code, LittleEndian), encoding);
    evaluation.set_max_iterations(64);
    cfa.into_iter().for_each(|cfa| evaluation.set_initial_value(cfa));
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => return evaluation.value_result()?.to_u64(u64::MAX).ok(),
            EvaluationResult::RequiresRegister { register, .. } => evaluation
                .resume_with_register(gimli::Value::Generic((*own.get(usize::from(register.0))?)?)),
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(gimli::Value::Generic(read(address)?))
            }
            _ => return None,
        };
    }
}
