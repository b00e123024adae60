//! Go's pclntab: a tiny stripped program is damaged, and a recording of it is imported.

use std::fs;
use std::path::Path;

use bytemuck::cast_slice;
use proptest::prelude::*;

use super::perf_data::{import, recording_of};
use super::{damage, outputs, run};
use crate::snapshot::Snapshot;

const BASE: u64 = 0x40_0000;
// The offset of each part in the file.
const SECTIONS: u64 = 128;
const SECTION_NAMES: u64 = 384;
const CODE: u64 = 432;
const HEADER: u64 = 496;
const NAMES: u64 = 504;
const UNITS: u64 = 536;
const FILES: u64 = 544;
const VALUES: u64 = 560;
const FUNCTIONS: u64 = 592;
const INLINING: u64 = 760;
const MODULE: u64 = 800;
const END: u64 = MODULE + 8 * 48;

/// It has two functions of 32 bytes, with a third inlined into the second half of each.
fn program(minor_version: u32) -> Vec<u8> {
    let mut file = vec![0; END as usize];
    let mut put = |at: u64, bytes: &[u8]| file[at as usize..][..bytes.len()].copy_from_slice(bytes);
    put(0, b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01");
    put(32, cast_slice(&[64, SECTIONS]));
    put(52, cast_slice(&[64_u16, 56, 1, 64, 4, 1]));
    put(64, cast_slice(&[1 | 7 << 32, 0, BASE, BASE, END, END, 1]));
    put(SECTION_NAMES, b"\0.shstrtab\0.gopclntab\0.go.module\0.noptrdata");
    let module_name = if minor_version < 26 { 33 } else { 22 };
    let sections =
        [(1, 3, SECTION_NAMES, CODE), (11, 1, HEADER, MODULE), (module_name, 1, MODULE, END)];
    for ((name, kind, start, end), index) in sections.into_iter().zip(1..) {
        let header = [name | kind << 32, 2, BASE + start, start, end - start];
        put(SECTIONS + 64 * index, cast_slice(&header));
    }
    put(CODE, &[0x90; 64]);

    let is_old = minor_version < 20;
    put(HEADER, &[if is_old { 0xf0 } else { 0xf1 }, 0xff, 0xff, 0xff, 0, 0, 1, 8]);
    put(NAMES, b"\0main.a\0main.b\0main.inlined");
    put(FILES, b"/main.go");
    // From the offsets 1, 4 and 9: the files, the lines and the inlined calls.
    put(VALUES, &[0, 4, 32, 0, 20, 16, 2, 16, 0, 0, 16, 2, 16, 0]);
    put(FUNCTIONS, cast_slice(&[0_u32, 24, 32, 96, 64, 0]));
    for (entry, name, at) in [(0_u32, 1, 24), (32, 8, 96)] {
        let mut record = vec![entry, name, 0, 0, 1, 1, 4, 3, 0];
        record.extend((!is_old).then_some(9));
        record.extend([4 << 24, 0, 0, 9, !0, !0, !0, 0]);
        put(FUNCTIONS + at, cast_slice(&record));
    }
    put(INLINING + if is_old { 12 } else { 4 }, cast_slice(&[15_u32, 4]));

    let slices = [NAMES, UNITS, FILES, VALUES, FUNCTIONS, FUNCTIONS].map(|at| [BASE + at, 3, 3]);
    put(MODULE, cast_slice(&[BASE + HEADER]));
    put(MODULE + 8, cast_slice(&slices));
    put(MODULE + 8 * 21, cast_slice(&[BASE + HEADER, BASE + CODE]));
    put(MODULE + 8 * if is_old { 38 } else { 40 }, cast_slice(&[BASE + INLINING]));
    file
}

fn profile(program: &[u8], symfs: &Path) -> Snapshot {
    fs::write(symfs.join("app"), program).unwrap();
    import(&recording_of(&[CODE, CODE + 20, CODE + 63, CODE + 64]), symfs).unwrap()
}

#[test]
fn tables() {
    let (symfs, versions) = (tempfile::tempdir().unwrap(), [18, 20, 26]);
    for version in versions {
        let sound = profile(&program(version), symfs.path());
        assert!(sound.functions.iter().map(|function| &function.name).eq(["main.a", "main.b"]));
        assert!(sound.positions.iter().any(|position| position.inlined == "main.inlined"));
    }
    let damages = (damage(), damage(), damage(), prop::option::weighted(0.2, damage()));
    run(300, (prop::sample::select(versions.to_vec()), damages), |(version, damages)| {
        let (first, second, in_module, anywhere) = damages;
        let mut file = program(version);
        for (damage, part) in
            [(first, HEADER..MODULE), (second, VALUES..MODULE), (in_module, MODULE..END)]
        {
            damage.overwrite(&mut file[part.start as usize..part.end as usize]);
        }
        anywhere.iter().for_each(|damage| damage.apply(&mut file));
        let snapshot = profile(&file, symfs.path());
        let is_named = !snapshot.functions.is_empty();
        outputs::check(snapshot);
        is_named
    });
}
