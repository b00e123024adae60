//! Generated filters count what the kernel's own do.

use agent_tests::agent::Trace;
use agent_tests::cgroup::{self, Cgroup};
use agent_tests::{Scratch, output, workload};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

crate::tests! {
    counts_equal_those_of_perf_stat: [Root, Tools],
}

const NAMES: &[&str] = &["alpha", "beta", "alphabet", "a[b]c", "x*y", "Beta-2", "workload"];
/// The kernel gets a glob wrong if it starts with a digit, or is `*suffix` or `*middle*` on an
/// array, where it searches past the end of the string.
const NAME_GLOBS: &[&str] = &[
    "alpha*",
    "*e[t]*",
    "?eta*",
    "[ab]*a",
    "[!a]*",
    r"a\[*",
    "!al*",
    "x[*]y",
    "[A-Z]e?a-?",
    "*a*e*",
];
const PATHS: &[&str] = &["/bin/true", "/usr/bin/true", "/bin"];
const PATH_GLOBS: &[&str] = &["*true", "*sr/b*", "/usr/*", "/???/*", "!*/usr/*", "*[m-p]/t*e"];

enum Values {
    Numbers(&'static [&'static str]),
    Texts(&'static [&'static str], &'static [&'static str]),
}
use Values::{Numbers, Texts};

/// The events of the workload's `variety`, with values near those that their fields have.
const EVENTS: &[(&str, &[(&str, Values)])] = &[
    (
        "signal:signal_generate",
        &[
            ("sig", Numbers(&["17", "23", "0x1c", "-1"])),
            ("comm", Texts(NAMES, NAME_GLOBS)),
            ("code", Numbers(&["0", "1"])),
        ],
    ),
    (
        "task:task_rename",
        &[
            ("oom_score_adj", Numbers(&["-5", "0", "200", "0454"])),
            ("newcomm", Texts(NAMES, NAME_GLOBS)),
        ],
    ),
    (
        "sched:sched_process_exec",
        &[("filename", Texts(PATHS, PATH_GLOBS)), ("common_pid", Numbers(&["0", "1", "2"]))],
    ),
    (
        "raw_syscalls:sys_exit",
        &[
            ("ret", Numbers(&["-9", "-2", "0", "64", "0x7fffffff"])),
            ("COMM", Texts(NAMES, NAME_GLOBS)),
        ],
    ),
    (
        "syscalls:sys_enter_read",
        &[
            ("count", Numbers(&["1", "64", "4096", "0xffffffffffffffff"])),
            ("fd", Numbers(&["3", "4"])),
        ],
    ),
    (
        "sock:inet_sock_set_state",
        &[("family", Numbers(&["2", "10", "65535"])), ("newstate", Numbers(&["7", "10"]))],
    ),
    (
        "filelock:flock_lock_inode",
        &[("type", Numbers(&["0", "1", "2", "255"])), ("ret", Numbers(&["0", "-11"]))],
    ),
];

fn comparison((field, values): &'static (&str, Values)) -> BoxedStrategy<String> {
    let with = |operators: &'static [&str], values: &'static [&str], quote: &'static str| {
        (select(operators), select(values))
            .prop_map(move |(operator, value)| format!("{field} {operator} {quote}{value}{quote}"))
    };
    match values {
        Numbers(numbers) => with(&["==", "!=", "<", "<=", ">", ">=", "&"], numbers, "").boxed(),
        Texts(texts, globs) => {
            prop_oneof![with(&["==", "!="], texts, "\""), with(&["~"], globs, "\"")].boxed()
        }
    }
}

fn filter(fields: &'static [(&str, Values)]) -> impl Strategy<Value = String> {
    proptest::strategy::Union::new(fields.iter().map(comparison)).prop_recursive(3, 8, 2, |inner| {
        prop_oneof![
            (inner.clone(), select(&["&&", "||"][..]), inner.clone())
                .prop_map(|(left, join, right)| format!("{left} {join} {right}")),
            inner.clone().prop_map(|inner| format!("({inner})")),
            inner.prop_map(|inner| format!("!({inner})")),
        ]
    })
}

fn counts_equal_those_of_perf_stat() {
    let (cgroup, scratch, mut runner) =
        (Cgroup::default(), Scratch::default(), TestRunner::deterministic());
    // Linux 6.9 gave this field its short name.
    let has_short_name =
        !agent_tests::agent::text("list -v filelock:flock_lock_inode").contains("fl_type");
    let cases =
        EVENTS.iter().flat_map(|(event, fields)| std::iter::repeat_n((*event, *fields), 16));
    let cases: Vec<_> = cases
        .map(|(event, fields)| (event, filter(fields).new_tree(&mut runner).unwrap().current()))
        .collect();
    let options: String =
        cases.iter().map(|(event, filter)| format!("-e {event} --filter '{filter}' ")).collect();
    let options = if has_short_name { options } else { options.replace("type ", "fl_type ") };

    let trace = Trace::start(&format!("--cgroup {cgroup} --sample none {options}"));
    let steps = format!(
        "{} join={cgroup} variety join={}",
        workload::path(),
        cgroup::mount().unwrap().display()
    );
    let perf = format!(
        "perf stat -a -x ; -o {scratch}/counts {options} -G {} -- {steps}",
        &cgroup.path[1..]
    );
    output(&mut crate::list::with_tracefs(&perf));
    let report = trace.stop();

    let theirs = std::fs::read_to_string(format!("{scratch}/counts")).unwrap();
    let theirs: Vec<u64> =
        theirs.lines().filter_map(|line| line.split(';').next()?.parse().ok()).collect();
    let ours: Vec<_> =
        report.cgroup(&cgroup.path)["counts"].as_object().unwrap().values().collect();
    assert_eq!((theirs.len(), ours.len()), (cases.len(), cases.len()));
    for ((case, theirs), ours) in cases.iter().zip(&theirs).zip(ours) {
        assert_eq!(ours["self"], *theirs, "{case:?}");
    }
    let distinct: std::collections::BTreeSet<_> = theirs.into_iter().collect();
    assert!(distinct.len() > 20, "the filters tell too little apart: {distinct:?}");
}
