//! Branches with known outcomes: single-stepped, probed, and where there is hardware, recorded.

use std::fs;

use agent_tests::agent::{self, Report, assert_fails, number};
use agent_tests::stepper::{self, Steps};
use agent_tests::{Scratch, command, output, workload};
use serde_json::{Value, json};

use crate::annotate::instructions;
use crate::assert_near;

crate::tests! {
    stepped_stacks_give_the_exact_figures: [],
    incomplete_stacks_give_no_taken_share: [],
    the_kernel_folds_stacks_as_the_import_does: [Root],
    each_pgo_tool_makes_a_profile: [Tools],
    probes_read_thirty_percent: [Root, Breakpoints],
    without_branch_records_the_way_out_is_named: [Root, NoPmu],
    live_records_read_thirty_percent: [Root, BranchRecords],
}

/// The file of a thousand stepped turns of `thirty_percent`.
pub fn stepped(scratch: &Scratch, branch_types: u64) -> String {
    let steps = Steps::record(&mut command(&format!("{} stepped=1000", workload::path())));
    let file = format!("{scratch}/{branch_types}.data");
    fs::write(&file, steps.perf_data(branch_types, 1)).unwrap();
    file
}

/// The figures of the function's two conditional branches.
fn conditionals(annotated: &Report) -> [&Value; 2] {
    let is_conditional = |row: &&Value| {
        ["jne ", "b.ne "].iter().any(|start| row["text"].as_str().unwrap().starts_with(start))
    };
    let found: Vec<_> =
        instructions(annotated).iter().filter(is_conditional).map(|row| &row["branch"]).collect();
    found.try_into().unwrap()
}

fn stepped_stacks_give_the_exact_figures() {
    let scratch = Scratch::default();
    let file = stepped(&scratch, stepper::ANY);
    let annotated = agent::json(&format!("annotate {file} thirty_percent"));
    let [thirty, back] = conditionals(&annotated);
    let figures = |branch: &Value| {
        json!([
            branch["executed"],
            branch["taken"],
            branch["mispredicted"],
            branch["ipc"],
            branch["probed"]
        ])
    };
    assert_eq!(figures(thirty), json!([1000, 300, 300 / stepper::MISPREDICT_EVERY, 0.5, false]));
    assert_eq!(figures(back), json!([1000, 999, 999 / stepper::MISPREDICT_EVERY, 0.5, false]));
    let text = agent::text(&format!("annotate {file} thirty_percent"));
    assert!(
        text.contains("taken 30.00% of 1,000, predicted 75.00%, ")
            && text.contains(" cycles, IPC 0.50"),
        "{text}"
    );

    let kinds = |filter: &str| {
        let report = agent::json(&format!("report {file} -j {filter}"));
        report
            .list("branches")
            .iter()
            .map(|branch| branch["kind"].as_str().unwrap().to_owned())
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert!(kinds("any").is_superset(&["cond", "call", "ret"].map(String::from).into()));
    assert_eq!(
        (kinds("COND"), kinds("any_ret,u"), kinds("k")),
        (["cond".into()].into(), ["ret".into()].into(), [].into())
    );
    assert_eq!(
        conditionals(&agent::json(&format!("annotate {file} thirty_percent -j cond")))[0],
        thirty
    );
    let report = agent::text(&format!("report {file}"));
    assert!(
        ["Hottest branches", "Most mispredicted", "thirty_percent+0x", "unverified"]
            .iter()
            .all(|part| report.contains(part)),
        "{report}"
    );
}

fn incomplete_stacks_give_no_taken_share() {
    let scratch = Scratch::default();
    for file in [stepper::COND, stepper::CALL_STACK].map(|types| stepped(&scratch, types)) {
        let annotated = agent::json(&format!("annotate {file} thirty_percent"));
        assert!(
            conditionals(&annotated)
                .iter()
                .all(|branch| branch["executed"].is_null() && number(&branch["taken"]) >= 300)
        );
        assert!(!agent::text(&format!("annotate {file} thirty_percent")).contains("% of 1,"));
        let exported = agent::agent(&format!("export {file} --format bolt")).output().unwrap();
        assert!(
            !exported.status.success()
                && String::from_utf8_lossy(&exported.stderr).contains("agent trace -b")
        );
    }
}

/// Edges are compared in the report, and runs in an export.
pub fn assert_kernel_folds_alike(file: &str, object: Option<&str>) {
    let exports = object.map(|object| format!("export {file} --format autofdo --object {object}"));
    for command in exports.into_iter().chain([format!("report {file} --format json")]) {
        let [here, in_kernel] =
            ["", "--fold-in-kernel"].map(|option| agent::text(&format!("{command} {option}")));
        assert!(here == in_kernel && here.len() > 50, "{command}");
    }
}

fn the_kernel_folds_stacks_as_the_import_does() {
    assert_kernel_folds_alike(&stepped(&Scratch::default(), stepper::ANY), Some("workload"));
}

const PROGRAM: &str = "#include <signal.h>\n#include <sys/ptrace.h>\n#include <unistd.h>
volatile int sink;
__attribute__((noinline)) void rare(int i) {
    sink += i;
}
__attribute__((noinline)) void work(void) {
    for (int i = 0; i < 1000; i++)
        if (i % 10 < 3)
            rare(i);
}
int main(void) {
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    raise(SIGSTOP);
    work();
    _exit(0);
}";

fn each_pgo_tool_makes_a_profile() {
    let scratch = Scratch::default();
    fs::write(format!("{scratch}/app.c"), PROGRAM).unwrap();
    fs::write(format!("{scratch}/main.c"), "int run(void); int main(void) { return run(); }")
        .unwrap();
    let run = |line: &str| {
        let done = command(line).current_dir(scratch.to_string()).output().unwrap();
        let said = [done.stdout, done.stderr]
            .map(|text| String::from_utf8_lossy(&text).into_owned())
            .concat();
        assert!(done.status.success(), "{line}: {said}");
        said
    };
    for (options, object) in [
        ("-no-pie -o app", "app"),
        ("-pie -o app", "app"),
        ("-shared -fPIC -Dmain=run -Wl,-Bsymbolic -o lib.so", "lib.so"),
    ] {
        run(&format!("gcc -O1 -gdwarf-4 -Wl,--emit-relocs,-z,now app.c {options}"));
        if object == "lib.so" {
            run(&format!("gcc main.c {scratch}/lib.so -Wl,-z,now -o app"));
        }
        let steps = Steps::record(&mut command(&format!("{scratch}/app")));
        fs::write(format!("{scratch}/perf.data"), steps.perf_data(stepper::ANY, 1)).unwrap();
        let text = agent::text(&format!("annotate {scratch}/perf.data work"));
        assert!(
            text.contains("taken 30.00% of 1,000") || text.contains("taken 70.00% of 1,000"),
            "{text}"
        );
        for format in ["autofdo", "llvm", "bolt"] {
            output(&mut agent::agent(&format!(
                "export {scratch}/perf.data --object {object} --format {format} -o {scratch}/{format}"
            )));
        }

        let said = run(&format!(
            "llvm-profgen-22 --binary={object} --unsymbolized-profile=llvm --format=text --output=llvm.prof"
        ));
        let profile = fs::read_to_string(format!("{scratch}/llvm.prof")).unwrap();
        assert!(
            profile.contains("work:")
                && profile.contains(" rare:3")
                && profile.contains(" 1: 300\n")
                && !said.contains("warning"),
            "{options}: {said}{profile}"
        );

        run(&format!(
            "create_gcov --profiler=text --profile=autofdo --binary={object} --gcov=app.gcov -gcov_version=1"
        ));
        let profile = run("dump_gcov app.gcov -gcov_version=1");
        assert!(
            profile.contains("work total:")
                && profile.contains(" rare:3")
                && profile.contains(" 1: 300\n"),
            "{options}: {profile}"
        );

        let said = run(&format!("perf2bolt-22 --pa -p bolt -o app.fdata {object}"));
        let profile = fs::read_to_string(format!("{scratch}/app.fdata")).unwrap();
        assert!(
            said.contains("disassembled function contents: 0\n") || said.contains("contents: 0 "),
            "{options}: {said}"
        );
        assert!(
            profile.lines().any(|line| line.starts_with("1 work ") && line.contains(" 1 rare 0 ")),
            "{profile}"
        );
    }
    let ambiguous =
        agent::agent(&format!("export {scratch}/perf.data --format llvm")).output().unwrap();
    assert!(String::from_utf8_lossy(&ambiguous.stderr).contains("--object must name one of these"));
    assert_fails(
        &mut agent::agent(&format!(
            "export {scratch}/perf.data --format llvm -o {scratch}/perf.data"
        )),
        1,
        &["is the input"],
    );
}

fn probes_read_thirty_percent() {
    let scratch = Scratch::default();
    let is_native = agent_tests::rig::Feature::Native.is_present();
    let (milliseconds, least_hits, points) =
        if is_native { (12_000, 4000, 3.0) } else { (4000, 40, 12.0) };
    let report = agent::json(&format!(
        "trace --probe-branches -o {scratch}/s -- {} thread thirty={milliseconds}",
        workload::path()
    ));
    let annotated = agent::json(&format!("annotate {scratch}/s thirty_percent"));
    let [thirty, _] = conditionals(&annotated);
    let hits = number(&thirty["executed"]);
    assert!(
        hits >= least_hits && thirty["probed"] == true && thirty["mispredicted"].is_null(),
        "{thirty}"
    );
    assert_near("probes that were taken", number(&thirty["taken"]), hits * 3 / 10, points / 0.3);
    let listed = report
        .list("branches")
        .iter()
        .find(|branch| branch["executed"] == hits && branch["taken"] == thirty["taken"])
        .unwrap();
    assert!(
        listed["probed"] == true
            && listed["kind"] == "cond"
            && listed["to"]["symbol"] == "thirty_percent"
    );
    assert!(agent::text(&format!("report {scratch}/s")).contains("probed"));
}

fn without_branch_records_the_way_out_is_named() {
    for option in ["-b", "-j cond,u", "-j any_call --sample cpu-clock"] {
        assert_fails(
            &mut agent::agent(&format!("trace -d 1 {option}")),
            1,
            &["branch records", "--probe-branches"],
        );
    }
    assert_fails(&mut agent::agent("trace -j conditional"), 2, &["any, cond"]);
}

fn live_records_read_thirty_percent() {
    let scratch = Scratch::default();
    let trace = |filter: &str| {
        agent::json(&format!(
            "trace -j {filter} -o {scratch}/s -- {} thirty=3000",
            workload::path()
        ))
    };
    trace("any,u");
    let annotated = agent::json(&format!("annotate {scratch}/s thirty_percent"));
    let [thirty, _] = conditionals(&annotated);
    assert_near(
        "runs that were taken",
        number(&thirty["taken"]),
        number(&thirty["executed"]) * 3 / 10,
        10.0,
    );
    let report = trace("cond,u");
    assert!(
        report
            .list("branches")
            .iter()
            .all(|branch| branch["kind"] == "cond" && branch["from"]["object"] != "[kernel]")
    );
    assert_eq!(report.list("branches")[0]["from"]["symbol"], "thirty_percent");
}
