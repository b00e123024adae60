//! The numbers and names of this architecture's system calls, and of errors.

use syscalls::{Errno, Sysno};

/// Tracepoints are named after the kernel's function, which for a few calls has another name.
const FUNCTIONS: [(&str, &str); 8] = [
    ("newstat", "stat"),
    ("newlstat", "lstat"),
    ("newfstat", "fstat"),
    ("newfstatat", "fstatat"),
    ("newuname", "uname"),
    ("sendfile64", "sendfile"),
    ("umount", "umount2"),
    ("fadvise64_64", "fadvise64"),
];

/// The raw tracepoint that can stand in for a `syscalls` tracepoint, and the call's number.
pub fn raw_tracepoint(name: &str) -> Option<(&'static str, u32)> {
    let name = name.strip_prefix("syscalls:")?;
    let (raw, function) = ["sys_enter", "sys_exit"]
        .into_iter()
        .find_map(|raw| Some((raw, name.strip_prefix(raw)?.strip_prefix('_')?)))?;
    let other = FUNCTIONS.iter().find(|(known, _)| *known == function).map(|(_, call)| *call);
    Some((raw, function.parse::<Sysno>().ok().or_else(|| other?.parse().ok())?.id() as u32))
}

pub fn name(number: u64) -> Option<&'static str> {
    Some(Sysno::new(number.try_into().ok()?)?.name())
}

/// The name of a negative result.
pub fn error_name(result: i64) -> Option<&'static str> {
    Errno::new(result.checked_neg()?.try_into().ok().filter(|number| *number > 0)?).name()
}
