//! Programs whose names are not in a plain symbol table.

use std::fs;
use std::process::Command;

use agent_tests::agent::{self, number};
use agent_tests::{Scratch, command, output};

use super::{SOURCES, build_c, run};
use crate::annotate::instructions;

fn in_go_sources(line: &str) -> Command {
    let mut command = command(line);
    command.current_dir(format!("{SOURCES}/go")).env("CC", "gcc").env("GOFLAGS", "-buildvcs=false");
    command
}

pub fn stripped_go_programs_have_names_lines_and_inlined_calls() {
    assert_eq!(output(&mut in_go_sources("gofmt -l .")), "");
    output(in_go_sources("go vet").env("CGO_ENABLED", "1"));
    let source = fs::read_to_string(format!("{SOURCES}/go/main.go")).unwrap();
    let line_of = |mark| source.lines().position(|line| line.ends_with(mark)).unwrap() + 1;
    for (cgo, options) in [
        ("0", "-ldflags=-s"),
        ("0", "-ldflags=-s -buildmode=pie"),
        ("1", "-ldflags=-s"),
        ("1", "-ldflags=-s -buildmode=pie"),
        ("1", ""),
    ] {
        let scratch = Scratch::default();
        output(
            in_go_sources(&format!("go build {options} -o {scratch}/app")).env("CGO_ENABLED", cgo),
        );
        let report = agent::json(&format!("trace -o {scratch}/s -- {scratch}/app"));
        let functions = &report.0["functions"];
        assert!(report.hits_in("main.work") > 30, "{cgo} {options}: {functions}");
        // Go's tables say nothing of C, whose time must not go to a Go function beside it.
        let in_c = report.hits(|row| {
            row["object"] == format!("{scratch}/app")
                && if options.is_empty() {
                    row["symbol"] == "in_c"
                } else {
                    row["symbol"].is_null()
                }
        });
        assert_eq!(in_c > 0, cgo == "1", "{cgo} {options}: {functions}");

        let annotated = agent::json(&format!("annotate {scratch}/s main.work"));

        let hottest = instructions(&annotated).iter().filter(|row| row["inlined"].is_array());
        let hottest = hottest.max_by_key(|row| number(&row["hits"])).unwrap();
        assert_eq!(hottest["file"], format!("{SOURCES}/go/main.go"));
        assert_eq!(hottest["line"], line_of("the hot line"));
        assert!(hottest["source"].as_str().unwrap().ends_with("the hot line"));
        assert_eq!(hottest["inlined"][0]["function"], "main.mix");
        assert_eq!(hottest["inlined"][0]["call_line"], line_of("the call"));
    }
}

pub fn mini_debug_info_adds_to_the_exported_names() {
    let scratch = Scratch::default();
    let (app, mini) = (build_c(&scratch, "app", "-rdynamic"), format!("{scratch}/mini"));
    run(&format!("objcopy --only-keep-debug {app} {mini}"));
    run(&format!("objcopy --strip-all --keep-symbol=hidden {mini}"));
    run(&format!("objcopy --strip-all {app}"));
    let names_with = |length: u64| {
        let file = fs::File::options().write(true).open(&mini).unwrap();
        file.set_len(length.max(file.metadata().unwrap().len())).unwrap();
        run(&format!("xz --keep --force -1 {mini}"));
        run(&format!("objcopy --add-section .gnu_debugdata={mini}.xz {app} {app}2"));
        let report = agent::json(&format!("trace -- {app}2"));
        ["hidden", "exported"].map(|name| report.hits_in(name) > 0)
    };
    assert_eq!(names_with(0), [true, true]);
    assert_eq!(names_with(33 << 20), [false, true], "it unpacks to more than the limit");
}

/// The name of the function that is inlined into `hidden`, and the line of its loop.
fn inlined_loop(snapshot: &str) -> Option<(String, String)> {
    let annotated = agent::json(&format!("annotate {snapshot} hidden"));
    let hottest = instructions(&annotated).iter().max_by_key(|row| number(&row["hits"]))?;
    Some((hottest["inlined"][0]["function"].as_str()?.into(), hottest["source"].as_str()?.into()))
}

#[track_caller]
fn assert_loop_is_known(snapshot: &str) {
    let (function, line) = inlined_loop(snapshot).unwrap();
    assert!(function == "count" && line.ends_with("the hot line"), "{function}: {line}");
}

pub fn what_dwz_moved_to_a_supplement_is_found() {
    let scratch = Scratch::default();
    let [app, twin] = ["app", "twin"].map(|name| build_c(&scratch, name, ""));
    run(&format!("dwz -m {scratch}/shared.debug {app} {twin}"));
    let snapshot = format!("{scratch}/s");
    agent::text(&format!("trace -o {snapshot} -- {app}"));
    assert_loop_is_known(&snapshot);

    fs::copy(&twin, format!("{scratch}/shared.debug")).unwrap();
    agent::text(&format!("trace -o {snapshot} -- {app}"));
    let without = inlined_loop(&snapshot);
    assert!(without.as_ref().is_none_or(|(function, _)| function.is_empty()), "{without:?}");
}

pub fn a_32_bit_program_has_names_code_and_lines() {
    let scratch = Scratch::default();
    // Without a C library, which few hosts have for 32 bits.
    let app = build_c(&scratch, "app", "-m32 -static -nostdlib -fno-pie -DBARE");
    let snapshot = format!("{scratch}/s");
    let report = agent::json(&format!("trace -o {snapshot} -- {app}"));
    assert!(
        report.user_share(|row| row["symbol"] == "hidden" || row["symbol"] == "exported") > 0.9
    );
    assert_loop_is_known(&snapshot);
    let annotated = agent::json(&format!("annotate {snapshot} hidden"));
    let texts: Vec<_> =
        instructions(&annotated).iter().map(|row| row["text"].to_string()).collect();
    assert!(texts.concat().contains("(%esp)") && !texts.concat().contains("%r"), "{texts:?}");
}
