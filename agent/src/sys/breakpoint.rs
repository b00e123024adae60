//! Execute breakpoints, and a function to try one on.

use std::hint::black_box;

use super::perf::{Attr, abi};

pub fn attr(address: u64) -> Attr {
    let mut attr =
        Attr { type_: abi::PERF_TYPE_BREAKPOINT, bp_type: abi::HW_BREAKPOINT_X, ..Attr::default() };
    attr.__bindgen_anon_3.bp_addr = address;
    attr.__bindgen_anon_4.bp_len = if cfg!(target_arch = "x86_64") { 8 } else { 4 };
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

#[inline(never)]
extern "C" fn trial() {
    black_box("a function of its own");
}

pub fn trial_address() -> u64 {
    trial as *const () as u64
}

pub fn call_trial() {
    black_box(trial as extern "C" fn())();
}
