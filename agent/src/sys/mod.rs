//! System calls that no library wraps safely. All of the agent's `unsafe` code is here.
#![expect(unsafe_code, reason = "this module exists to hold it")]

mod bpf;
pub mod breakpoint;
pub mod btf;
pub mod clock;
pub mod loader;
pub mod maps;
pub mod memory;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub mod nss;
pub mod perf;
pub mod spawn;

use std::io;

/// Turns the C convention of -1 and `errno` into a result.
fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}
