//! Names that come from elsewhere than a symbol table.

use std::fs;
use std::process::Command;

use agent_tests::agent::{self, number};
use agent_tests::{Scratch, command, output};

use crate::annotate::instructions;

crate::tests! {
    stripped_go_programs_have_names_lines_and_inlined_calls: [Root, Tools],
}

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sources/symbols");

fn in_sources(line: &str) -> Command {
    let mut command = command(line);
    command.current_dir(SOURCES).env("CC", "gcc").env("GOFLAGS", "-buildvcs=false");
    command
}

fn stripped_go_programs_have_names_lines_and_inlined_calls() {
    assert_eq!(output(&mut in_sources("gofmt -l .")), "");
    output(in_sources("go vet").env("CGO_ENABLED", "1"));
    let source = fs::read_to_string(format!("{SOURCES}/main.go")).unwrap();
    let line_of = |mark| source.lines().position(|line| line.ends_with(mark)).unwrap() + 1;
    for (cgo, options) in [
        ("0", "-ldflags=-s"),
        ("0", "-ldflags=-s -buildmode=pie"),
        ("1", "-ldflags=-s"),
        ("1", "-ldflags=-s -buildmode=pie"),
        ("1", ""),
    ] {
        let scratch = Scratch::default();
        output(in_sources(&format!("go build {options} -o {scratch}/app")).env("CGO_ENABLED", cgo));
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
        assert_eq!(hottest["file"], format!("{SOURCES}/main.go"));
        assert_eq!(hottest["line"], line_of("the hot line"));
        assert!(hottest["source"].as_str().unwrap().ends_with("the hot line"));
        assert_eq!(hottest["inlined"][0]["function"], "main.mix");
        assert_eq!(hottest["inlined"][0]["call_line"], line_of("the call"));
    }
}
