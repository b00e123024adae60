//! Rust (legacy and v0) and C++ names as they are written in source.

use std::fmt::{self, Write};

/// A short mangled name can stand for an enormous one.
const LONGEST: usize = 16 << 10;

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > LONGEST { Err(fmt::Error) } else { self.0.write_str(text) }
    }
}

/// A name that is not mangled, or that cannot be demangled, stays as it is. So does an ending such
/// as `@plt` or `+0x10`.
pub fn demangle(whole: &str) -> String {
    let (name, ending) = whole.split_at(whole.find(['@', '+']).unwrap_or(whole.len()));
    let mut text = Bounded(String::new());
    let done = match rustc_demangle::try_demangle(name) {
        Ok(rust) if name.starts_with('_') => write!(text, "{rust:#}").is_ok(),
        // The C++ grammar would take a C function `i` for the type `int`.
        _ if name.starts_with("_Z") => {
            let options = cpp_demangle::DemangleOptions::new().no_return_type();
            cpp_demangle::Symbol::new(name)
                .is_ok_and(|cpp| cpp.structured_demangle(&mut text, &options).is_ok())
        }
        _ => false,
    };
    if done { text.0 + ending } else { whole.into() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_scheme_is_undone() {
        for (mangled, plain) in [
            ("_ZN4shop4Cart5totalEi", "shop::Cart::total(int)"),
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvNtCs1234_7mycrate3foo3bar", "mycrate::foo::bar"),
            ("_RNvNtCs1234_7mycrate3foo3bar.llvm.123", "mycrate::foo::bar"),
            ("_Z3addii@plt", "add(int, int)@plt"),
            ("_Z3addii+0x10", "add(int, int)+0x10"),
            ("Sum::operator+(int)", "Sum::operator+(int)"),
            ("i", "i"),
            ("_Znonsense", "_Znonsense"),
        ] {
            assert_eq!(super::demangle(mangled), plain);
        }
    }
}
