//! Disassembly, source lines and percentages.

use std::fs;

use agent_tests::agent::{self, Report, number};
use agent_tests::{Scratch, command, output, workload};
use serde_json::Value;

crate::tests! {
    the_loop_has_its_instructions_lines_and_inlined_function: [Root],
    each_percentage_can_be_chosen_in_either_word_order: [Root],
    kernel_code_comes_from_kcore: [Root, Kcore],
    kernel_code_without_kcore_has_offsets_and_a_reason: [Root],
    calls_and_mangled_names_are_resolved: [Root, Tools],
    debug_files_are_found_by_link_and_by_build_id: [Root, Tools],
    a_source_that_is_private_or_edited_is_not_stored: [Root, Tools],
}

pub fn instructions(annotated: &Report) -> &[Value] {
    annotated.list("symbols")[0]["instructions"].as_array().unwrap()
}

fn text(row: &Value) -> &str {
    row["text"].as_str().unwrap()
}

/// Checks that the samples of `spin` are on the two instructions of its loop.
pub fn assert_spin_is_annotated(snapshot: &str) {
    let annotated = agent::json(&format!("annotate {snapshot}"));
    assert_eq!(annotated.list("symbols")[0]["symbol"], "spin");
    let (first, second) =
        if cfg!(target_arch = "x86_64") { ("dec %", "jne") } else { ("subs x", "b.ne") };
    let pair =
        instructions(&annotated).windows(2).find(|pair| text(&pair[0]).starts_with(first)).unwrap();
    assert_eq!(text(&pair[1]), format!("{second} {:#x}", number(&pair[0]["offset"])));
    assert!(
        pair.iter().map(|row| row["percent"]["local_period"].as_f64().unwrap()).sum::<f64>() > 95.0,
        "{pair:?}"
    );
    assert!(pair[0]["file"].as_str().unwrap().ends_with("workload/code.rs"));
    let source = include_str!("../../src/bin/workload/code.rs")
        .lines()
        .nth(number(&pair[0]["line"]) as usize - 1);
    assert!(source.unwrap().contains(&first[..3]), "{source:?}");
    assert_eq!(pair[0]["inlined"][0]["function"], "workload::code::count_down");
}

fn the_loop_has_its_instructions_lines_and_inlined_function() {
    let scratch = Scratch::default();
    let report = agent::text(&format!("trace -o {scratch}/s -- {} spin=300", workload::path()));
    assert_spin_is_annotated(&format!("{scratch}/s"));
    let unsaved = agent::text(&format!("trace -- {} spin=300", workload::path()));
    for text in [report, unsaved] {
        let parts = [
            "page-faults",
            "Hottest functions",
            "Hot spot in spin",
            "count_down, inlined at code.rs:",
        ];
        assert!(parts.iter().all(|part| text.contains(part)) && !text.contains('\x1b'), "{text}");
    }
    let coloured =
        output(agent::agent(&format!("annotate {scratch}/s spin")).env("CLICOLOR_FORCE", "1"));
    assert!(coloured.contains("\x1b[31m"), "{coloured}");
}

fn each_percentage_can_be_chosen_in_either_word_order() {
    let scratch = Scratch::default();
    agent::text(&format!("trace -o {scratch}/s -- {} split=300", workload::path()));
    let (all, named) = (
        agent::json(&format!("annotate {scratch}/s")),
        agent::json(&format!("annotate {scratch}/s hot_thirty")),
    );
    assert_eq!(
        named.list("symbols"),
        &all.list("symbols")[1..2],
        "naming a symbol changes no denominator"
    );
    let hottest = instructions(&named).iter().max_by_key(|row| number(&row["hits"])).unwrap();
    for (scope, weight) in
        [("local", "period"), ("local", "hits"), ("global", "period"), ("global", "hits")]
    {
        let [shown, reversed] =
            [format!("{scope}-{weight}"), format!("{weight}-{scope}")].map(|kind| {
                agent::text(&format!("annotate {scratch}/s hot_thirty --percent-type {kind}"))
            });
        let percent = hottest["percent"][format!("{scope}_{weight}")].as_f64().unwrap();
        assert!(
            shown.contains(&format!("{percent:.2} {:>#7x}", number(&hottest["offset"]))),
            "{shown}"
        );
        assert_eq!(shown, reversed);
        assert_eq!(
            shown == agent::text(&format!("annotate {scratch}/s hot_thirty")),
            (scope, weight) == ("local", "period")
        );
    }
}

fn kernel_code_comes_from_kcore() {
    let scratch = Scratch::default();
    agent::text(&format!("trace -o {scratch}/s -- {} kernel=300", workload::path()));
    let annotated = agent::json(&format!("annotate {scratch}/s"));
    assert_eq!(annotated.list("symbols")[0]["object"], "[kernel]");
    let sampled = instructions(&annotated).iter().filter(|row| row["hits"] != 0);
    assert!(sampled.map(text).all(|text| !text.contains("bad") && !text.starts_with(".inst")));
    assert!(instructions(&annotated).len() > 10);
    // Every x86-64 kernel and module is above this, and no constant in these functions is.
    let all = annotated
        .list("symbols")
        .iter()
        .filter(|symbol| symbol["object"] == "[kernel]")
        .flat_map(|symbol| symbol["instructions"].as_array().unwrap());
    let operands =
        all.filter_map(|row| row["text"].as_str()?.split_once("$0xffffffff")?.1.get(..8));
    let operands = operands.filter_map(|digits| u32::from_str_radix(digits, 16).ok());
    let addresses = Vec::from_iter(operands.filter(|low| (0x8100_0000..0xff00_0000).contains(low)));
    assert!(addresses.is_empty(), "{addresses:x?}");
}

fn kernel_code_without_kcore_has_offsets_and_a_reason() {
    let (scratch, workload) = (Scratch::default(), workload::path());
    // Container runtimes hide it in the same way.
    let hide =
        if fs::exists("/proc/kcore").unwrap() { "mount=bind:/dev/null:/proc/kcore" } else { "" };
    let agent = agent_tests::program("agent");
    output(&mut command(&format!(
        "{workload} {hide} exec={} trace -o {scratch}/s -- {workload} kernel=200",
        agent.display()
    )));
    let annotated = agent::json(&format!("annotate {scratch}/s"));
    let rows = instructions(&annotated);
    assert!(rows.iter().all(|row| row["text"].is_null() && row["hits"] != 0));
    assert!(
        (rows.iter().map(|row| row["percent"]["local_hits"].as_f64().unwrap()).sum::<f64>()
            - 100.0)
            .abs()
            < 1e-6
    );
    assert!(agent::text(&format!("annotate {scratch}/s --top 1")).contains("no code: /proc/kcore"));
}

const SHOP: &str = r#"#include <cstdio>
namespace shop {
__attribute__((noinline)) void round() { asm(""); }
__attribute__((noinline)) void total(int n) {
    for (volatile int i = 0; i < n; i = i + 1); // the hot line
    round();
    puts("done");
}
}
int main() { shop::total(300000000); }
"#;

fn build_shop(scratch: &Scratch, options: &str) {
    fs::write(format!("{scratch}/shop.cc"), SHOP).unwrap();
    output(&mut command(&format!("g++ -O1 -g {options} {scratch}/shop.cc -o {scratch}/shop")));
}

fn annotate_shop(scratch: &Scratch, prefix: &str) -> String {
    agent::text(&format!(
        "trace -o {scratch}/s -- {} {prefix} exec={scratch}/shop",
        workload::path()
    ));
    agent::text(&format!("annotate {scratch}/s --top 1"))
}

fn calls_and_mangled_names_are_resolved() {
    let scratch = Scratch::default();
    for (options, call) in [
        ("-no-pie", " puts@plt"),
        ("-fcf-protection -Wl,-z,now -gz", " puts@plt"),
        ("-fno-plt", "puts"),
    ] {
        build_shop(&scratch, options);
        let text = annotate_shop(&scratch, "");
        let parts = ["shop::total(int)", " shop::round()", call, "shop.cc:5", "// the hot line"];
        assert!(parts.iter().all(|part| text.contains(part)), "{options}: {text}");
    }
    let source = "fn main() { total::<u8>() } #[inline(never)] fn total<T>() { for i in 0..500_000_000 { std::hint::black_box(i); } }";
    fs::write(format!("{scratch}/shop.rs"), source).unwrap();
    output(&mut command(&format!(
        "rustc -O -Csymbol-mangling-version=v0 {scratch}/shop.rs -o {scratch}/shop"
    )));
    assert!(annotate_shop(&scratch, "").starts_with("shop::total::<u8> "));
}

fn debug_files_are_found_by_link_and_by_build_id() {
    let scratch = Scratch::default();
    let strip = |options: &str| {
        build_shop(&scratch, options);
        output(&mut command(&format!(
            "objcopy --only-keep-debug {scratch}/shop {scratch}/shop.debug"
        )));
        output(&mut command(&format!(
            "objcopy --strip-all --add-gnu-debuglink={scratch}/shop.debug {scratch}/shop"
        )));
    };
    let is_found = |prefix: &str| {
        let text = annotate_shop(&scratch, prefix);
        assert_eq!(text.contains("shop::total(int)"), text.contains("// the hot line"), "{text}");
        text.contains("shop::total(int)")
    };
    strip("-Wl,--build-id=none");
    assert!(is_found(""), "by link and checksum");
    fs::rename(format!("{scratch}/shop.debug"), format!("{scratch}/stale.debug")).unwrap();

    strip("-Wl,--build-id=0xabcdef01 -falign-functions=256");
    fs::create_dir_all(format!("{scratch}/store/.build-id/ab")).unwrap();
    fs::rename(
        format!("{scratch}/shop.debug"),
        format!("{scratch}/store/.build-id/ab/cdef01.debug"),
    )
    .unwrap();
    fs::rename(format!("{scratch}/stale.debug"), format!("{scratch}/shop.debug")).unwrap();
    assert!(!is_found(""), "the debug file of another build");

    // An overlay gives the program's own namespace the directory, and leaves the host's alone.
    fs::create_dir(format!("{scratch}/lib")).unwrap();
    fs::rename(format!("{scratch}/store"), format!("{scratch}/lib/debug")).unwrap();
    assert!(is_found(&format!("mount=overlay:{scratch}/lib,/usr/lib:/usr/lib")), "by build id");
}

fn a_source_that_is_private_or_edited_is_not_stored() {
    let scratch = Scratch::default();
    let source = format!("{scratch}/shop.cc");
    let has_text = || {
        let text = annotate_shop(&scratch, "");
        assert!(text.contains("shop.cc:5"), "{text}");
        text.contains("volatile")
    };
    build_shop(&scratch, "");
    fs::set_permissions(&source, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    assert!(has_text());
    std::os::unix::fs::chown(format!("{scratch}/shop"), Some(agent::NOBODY), None).unwrap();
    assert!(!has_text(), "another user's program named root's private file");
    fs::remove_file(&source).unwrap();
    fs::write(&source, format!("\n{SHOP}").replace("(int n) {", "(volatile int n) {")).unwrap();
    assert!(!has_text(), "the source is newer than the program");
}
