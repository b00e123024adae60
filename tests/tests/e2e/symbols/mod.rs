//! Names that come from elsewhere than a symbol table, and files that are not what they should be.

mod formats;
mod fuse;
mod hostile;
mod jit;

use std::fs;

use agent_tests::agent::Trace;
use agent_tests::{Scratch, command, output};

use self::formats::*;
use self::hostile::*;
use self::jit::*;

crate::tests! {
    stripped_go_programs_have_names_lines_and_inlined_calls: [Root, Tools],
    mini_debug_info_adds_to_the_exported_names: [Root, Tools],
    what_dwz_moved_to_a_supplement_is_found: [Root, Tools],
    a_32_bit_program_has_names_code_and_lines: [Root, Tools, X86],
    node_and_python_are_named_from_inside_a_container: [Root, Tools],
    the_jvm_is_named_by_a_map_from_its_exit_or_from_jcmd: [Root, Tools],
    a_perf_map_is_followed_as_it_grows: [Root],
    the_last_dump_counts_and_one_past_the_limit_is_refused: [Root, Native],
    a_perf_map_of_another_process_or_user_gives_no_names: [Root, Native],
    links_do_not_lead_out_of_a_container: [Root, Tools],
    a_fifo_a_device_or_a_hole_is_not_read: [Root, Tools],
    a_sparse_program_of_ten_gigabytes_costs_no_memory: [Root, Tools],
    a_file_that_shrinks_keeps_the_names_that_were_read: [Root, Tools],
    a_hung_file_system_costs_only_its_own_names: [Root, Native],
    names_outlast_the_process_that_reads_files: [Root, Native],
}

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sources/symbols");

#[track_caller]
fn run(line: &str) {
    output(&mut command(line));
}

/// Waits until the agent has a file of this name open, or has none.
#[track_caller]
fn await_holding(trace: &Trace, name: &str, wanted: bool) {
    let holds = || {
        let all = fs::read_dir(format!("/proc/{}/fd", trace.process.0.id())).unwrap().flatten();
        all.filter_map(|link| fs::read_link(link.path()).ok()).any(|file| file.ends_with(name))
    };
    assert!((0..600).any(|_| (crate::pause(50), holds() == wanted).1), "{name}: not {wanted}");
}

/// Builds a copy of app.c, both in `scratch`. Returns the program's path.
fn build_c(scratch: &Scratch, name: &str, options: &str) -> String {
    let source = format!("{scratch}/app.c");
    if !fs::exists(&source).unwrap() {
        fs::copy(format!("{SOURCES}/app.c"), &source).unwrap();
    }
    run(&format!("gcc -O1 -g -Wall -Wextra -Werror {options} {source} -o {scratch}/{name}"));
    format!("{scratch}/{name}")
}
