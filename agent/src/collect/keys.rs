//! Reads the values in the key of a breakdown.

use agent_common::limits;
use agent_common::probe::{Field, Key, UNREADABLE};

use crate::event::compile::Tracepoint;
use crate::event::syscalls;
use crate::names;
use crate::snapshot::{Datum, Tally, Value};

pub fn tally(tracepoint: &Tracepoint, key: &Key, mut bytes: &[u8], count: u64) -> Tally {
    let values = tracepoint.probe.by.iter().zip(&tracepoint.query.by).map(|(field, name)| {
        let bytes = bytes.split_off(..field.key_bytes() as usize).unwrap_or_default();
        if field.is_text() {
            text(bytes)
        } else {
            number(tracepoint, field, name, key, bytemuck::pod_read_unaligned(bytes))
        }
    });
    let bucket = (tracepoint.probe.has_histogram != 0).then_some(key.bucket.into());
    Tally { cgroup: 0, counter: key.event, values: values.collect(), bucket, count }
}

fn text(bytes: &[u8]) -> Value {
    if bytes.starts_with(&UNREADABLE) {
        return Value { datum: None, label: "[unreadable]".into() };
    }
    let text = names::until_nul(bytes);
    let cut = if text.len() + 1 == limits::KEY_TEXT as usize { "…" } else { "" };
    Value { datum: Some(Datum::Text(names::from_bytes(text) + cut)), label: String::new() }
}

/// Names are stored, since the reader's machine may number its system calls in another way.
fn number(
    Tracepoint { format, .. }: &Tracepoint,
    field: &Field,
    name: &str,
    key: &Key,
    value: u64,
) -> Value {
    let is_pointer = format.member(name).is_some_and(|member| member.declared.contains('*'));
    let label = match name {
        "id" if key.compat != 0 => Some(format!("32-bit call {value}")),
        "id" if format.name.starts_with("raw_syscalls:") => syscalls::name(value).map(String::from),
        "__syscall_nr" => syscalls::name(value).map(String::from),
        "ret" | "retval" | "err" | "error" if field.signed != 0 => {
            syscalls::error_name(value as i64).map(String::from)
        }
        _ => is_pointer.then(|| format!("{value:#x}")),
    };
    let datum =
        if field.signed == 0 { Datum::Unsigned(value) } else { Datum::Signed(value as i64) };
    Value { datum: Some(datum), label: label.unwrap_or_default() }
}
