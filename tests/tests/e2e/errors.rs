//! Bad input gets one message, with the cause and the remedy, before tracing starts.

use agent_tests::Scratch;
use agent_tests::agent::{agent, assert_fails, unprivileged};
use agent_tests::cgroup::Cgroup;

crate::tests! {
    bad_usage: [],
    bad_places: [Root],
    no_privilege: [Root],
}

fn bad_usage() {
    for (arguments, phrases) in [
        ("trace -e cylces", &["unknown event 'cylces'", "did you mean cycles"][..]),
        ("trace --sample nonsense", &["unknown event 'nonsense'", "agent list"]),
        ("trace -e cycles:x", &["cycles:x", "modifiers u, k"]),
        ("trace -e {cycles", &["not closed"]),
        ("trace -e ,", &["names no event"]),
        ("trace -d soon", &["--duration"]),
        ("trace -d 0", &["from 1ms"]),
        ("trace -I 1000", &["1000ms or 1000s"]),
        ("trace -F 0", &["--freq"]),
        ("trace -F 9 -c 9", &["cannot be used with"]),
        ("annotate x --percent-type local", &["local-period, global-period"]),
    ] {
        assert_fails(&mut agent(arguments), 2, phrases);
    }
}

fn bad_places() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    for (options, phrases) in [
        (
            format!("--cgroup {cgroup}/absent"),
            ["there is no cgroup", "directories under /sys/fs/cgroup"],
        ),
        (format!("--cgroup {scratch}"), ["a directory but not a cgroup", "/sys/fs/cgroup"]),
        (format!("--cgroup {cgroup}/cgroup.procs"), ["a file but not a cgroup", "/sys/fs/cgroup"]),
        ("--cgroup ''".into(), ["--cgroup", "value is required"]),
        (format!("--cgroup {cgroup} -o {scratch}/absent/s"), ["cannot write to", "No such file"]),
        (format!("--cgroup {cgroup} -o {scratch}"), ["cannot write to", "Is a directory"]),
    ] {
        let status = if options.ends_with("''") { 2 } else { 1 };
        assert_fails(&mut agent(&format!("trace -d 1 {options}")), status, &phrases);
    }
}

fn no_privilege() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    assert_fails(
        &mut unprivileged(&format!("trace --cgroup {cgroup} -d 1"), &scratch),
        1,
        &["needs root", "sudo"],
    );
}
