//! A tracepoint's fields, from its `format` file.

use agent_common::limits;
use agent_common::probe::{Field, place};
use anyhow::{Context, Result, bail, ensure};
use tracepoint_decode::{PerfEventFormat, PerfFieldArray, PerfFieldFormat};

use crate::names;

/// The types of system call arguments that are not `unsigned long`, with their size and sign.
/// The format gives each argument 8 unsigned bytes, of which the rest can hold anything.
const ARGUMENTS: [(&[&str], u32, bool); 4] = [
    (
        &[
            "int",
            "pid_t",
            "clockid_t",
            "timer_t",
            "mqd_t",
            "key_t",
            "key_serial_t",
            "rwf_t",
            "__s32",
        ],
        4,
        true,
    ),
    (
        &["unsigned int", "unsigned", "u32", "__u32", "uint32_t", "uid_t", "gid_t", "qid_t"],
        4,
        false,
    ),
    (&["umode_t"], 2, false),
    (&["long", "off_t", "loff_t"], 8, true),
];

const fn generic(place: u32, size: u32) -> Field {
    Field { place, offset: 0, size, signed: 1 }
}

/// What every event has, unless it has a field of that name. The upper-case names never clash.
const GENERIC: [(&[&str], Field); 4] = [
    (&["comm", "COMM"], generic(place::COMM, 15)),
    (&["cpu", "CPU", "common_cpu"], generic(place::CPU, 4)),
    (&["common_pid"], generic(place::THREAD, 4)),
    (&["pid", "PID"], generic(place::PROCESS, 4)),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    /// As in C, without the name.
    pub declared: String,
    /// `None` for what is neither a number nor text. For an array of numbers, its first element.
    field: Option<Field>,
    elements: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Format {
    /// `SYSTEM:NAME`.
    pub name: String,
    pub id: u32,
    pub members: Vec<Member>,
}

impl Member {
    /// What a filter can do with it.
    pub fn kind(&self) -> &'static str {
        match self.field {
            None => "other",
            Some(field) if field.is_text() => "text",
            Some(_) if self.elements.is_some() => "array",
            Some(_) => "number",
        }
    }
}

fn member(parsed: &PerfFieldFormat, is_syscall: bool) -> Member {
    let (before, after) = parsed.field().rsplit_once(parsed.name()).unwrap_or((parsed.field(), ""));
    let declared = format!("{}{after}", before.trim_end());
    let (offset, size) = (u32::from(parsed.offset()), u32::from(parsed.size()));
    let text =
        |place, size| declared.contains("char").then_some(Field { place, offset, size, signed: 0 });
    let number = |size: u32, signed: bool| {
        matches!(size, 1 | 2 | 4 | 8).then_some(Field {
            place: place::NUMBER,
            offset,
            size,
            signed: signed.into(),
        })
    };
    let (unbounded, signed) = (limits::FILTERED_TEXT as u32 - 1, parsed.signed().unwrap_or(false));
    let plain = declared.trim_start_matches("const ");
    let (field, elements) = match parsed.array() {
        PerfFieldArray::DataLoc4 => (text(place::DATA_LOC, unbounded), None),
        PerfFieldArray::RelLoc4 => (text(place::REL_LOC, unbounded), None),
        _ if declared.ends_with(']') && declared.contains("char") => {
            (text(place::ARRAY, if size == 0 { unbounded } else { size.min(unbounded) }), None)
        }
        PerfFieldArray::Fixed => {
            let elements = u32::from(parsed.specified_array_count());
            (size.checked_div(elements).and_then(|size| number(size, signed)), Some(elements))
        }
        PerfFieldArray::None if plain == "char *" => (text(place::POINTER, unbounded), None),
        PerfFieldArray::None => {
            match ARGUMENTS.iter().find(|(types, ..)| is_syscall && types.contains(&plain)) {
                Some(&(_, size, signed)) => (number(size, signed), None),
                None => (number(size, signed), None),
            }
        }
        _ => (None, None),
    };
    Member { name: parsed.name().into(), declared, field, elements }
}

impl Format {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let system = name.split_once(':').map_or(name, |(system, _)| system);
        let parsed = PerfEventFormat::parse(true, system, text)
            .with_context(|| format!("the format of {name} is not understood"))?;
        let is_syscall = system == "syscalls";
        // BPF programs get neither the common fields nor the strings that Linux 7 adds to system calls.
        let own = parsed.fields().iter().filter(|field| field.offset() >= 8);
        let own = own.filter(|field| !is_syscall || field.array() == PerfFieldArray::None);
        Ok(Self {
            name: name.into(),
            id: parsed.id(),
            members: own.map(|field| member(field, is_syscall)).collect(),
        })
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }

    /// Looks up `NAME`, or `NAME[INDEX]` in an array.
    pub fn field(&self, text: &str) -> Result<Field> {
        // The kernel must be told that a pointer is to user memory. Here its value tells.
        let text = text.strip_suffix(".ustring").unwrap_or(text);
        let (name, index) = match text.strip_suffix(']').and_then(|text| text.split_once('[')) {
            Some((name, index)) => {
                (name, Some(index.parse::<u32>().ok().context("an index is a decimal number")?))
            }
            None => (text, None),
        };
        let Some(Member { declared, field, elements, .. }) = self.member(name) else {
            let found = GENERIC.iter().find(|(names, _)| index.is_none() && names.contains(&name));
            return found.map(|(_, field)| *field).with_context(|| {
                format!(
                    "{} has no field '{text}'{}",
                    self.name,
                    names::suggestion(name, self.field_names())
                )
            });
        };
        let field = field.with_context(|| {
            format!("{name} is a {declared}, which is neither a number nor text")
        })?;
        match (*elements, index) {
            (None, None) => Ok(field),
            (None, Some(_)) => bail!("{name} is not an array of numbers"),
            (Some(_), None) => bail!("{name} is an array; name one element, as in {name}[0]"),
            (Some(elements), Some(index)) => {
                ensure!(index < elements, "{name} has {elements} elements");
                Ok(Field { offset: field.offset + index * field.size, ..field })
            }
        }
    }

    /// Its own, and then the generic ones.
    pub fn field_names(&self) -> Vec<&str> {
        let generic = GENERIC.iter().filter_map(|(names, _)| {
            names.iter().copied().find(|name| self.member(name).is_none())
        });
        self.members.iter().map(|member| member.name.as_str()).chain(generic).collect()
    }
}
