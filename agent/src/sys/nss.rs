//! Where the C library looks up users and hosts.

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// A static glibc would load the modules that `/etc/nsswitch.conf` names, which were built for the
/// host's glibc and can crash another. Since 2.34 it has these services within it.
pub fn use_no_modules() {
    let files = [c"passwd", c"group", c"initgroups"].map(|database| (database, c"files"));
    for (database, services) in files.into_iter().chain([(c"hosts", c"files dns")]) {
        // SAFETY: both are C strings, which it only reads.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
