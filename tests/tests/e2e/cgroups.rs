//! Which cgroups are selected, and what they are called.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use agent_tests::agent::{self, Trace, assert_fails};
use agent_tests::cgroup::{self, Cgroup};
use agent_tests::workload::Workload;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::counters::SCOPES;
use crate::{assert_near, pause};

crate::tests! {
    children_that_come_and_go_keep_their_names: [Root],
    ten_thousand_short_lived_cgroups_are_each_counted: [Root, Native],
    a_selected_cgroup_that_is_made_again_is_followed: [Root],
    overlapping_selections_count_once: [Root],
    a_path_may_be_typed_in_many_ways: [Root],
    descriptors_do_not_grow_with_cgroups: [Root],
    a_cgroup_at_any_depth_is_counted: [Root],
    hostile_names_stay_text: [Root],
    a_renamed_cgroup_gets_its_new_name: [Root, V1],
    a_hierarchy_without_perf_event_names_the_right_one: [Root, OtherV1],
    a_full_table_is_counted_and_recovers: [Root],
}

fn visit(count: usize, scope: &str) {
    let top = Cgroup::default();
    let trace = Trace::start(&format!("--cgroup {top} --scope {scope}"));
    Workload::run(&top, &format!("touch=1 visit={count}:{top}"));
    let report = trace.stop();
    assert_eq!((report.paths().len(), &report.0["lost"]["map_full"]), (count + 1, &0.into()));
    for child in &report.list("cgroups")[1..] {
        let name = child["path"].as_str().unwrap().strip_prefix(&format!("{}/", top.path)).unwrap();
        let faults = agent::number(&child["counts"]["page-faults"]["self"]);
        assert!(name.parse::<usize>().unwrap() < count && (8..=10).contains(&faults), "{child}");
    }
}

fn children_that_come_and_go_keep_their_names() {
    SCOPES.into_iter().for_each(|scope| visit(30, scope));
}

fn ten_thousand_short_lived_cgroups_are_each_counted() {
    visit(10_000, "auto");
}

fn a_selected_cgroup_that_is_made_again_is_followed() {
    let parent = Cgroup::default();
    for scope in SCOPES {
        let service = parent.child("service");
        let trace = Trace::start(&format!("--cgroup {service} --scope {scope} --sample none"));
        Workload::run(&parent, &format!("touch=1 join={service} touch=3000 join={parent}"));
        pause(300);
        drop(service);
        let service = parent.child("service");
        pause(100);
        Workload::run(&parent, &format!("touch=1 join={service} touch=4000 join={parent}"));
        assert_near("both lives", trace.stop().own(&service.path, "page-faults"), 7000, 1.0);
    }
}

fn overlapping_selections_count_once() {
    let (first, second) = (Cgroup::default(), Cgroup::default());
    let inner = first.child("inner");
    for scope in SCOPES {
        let mut workloads =
            [&inner, &second].map(|cgroup| Workload::start(cgroup, "touch=1 wait touch=2000 wait"));
        let selection =
            format!("--cgroup {inner} --cgroup {second} --cgroup {first} --cgroup {first}/");
        let trace = Trace::start(&format!("{selection} --scope {scope} --sample none"));
        Workload::step_together(&mut workloads);
        let report = trace.stop();
        assert_eq!(report.paths().len(), 3);
        assert_near("the first subtree", report.total(&first.path, "page-faults"), 2000, 1.0);
        assert_near("the second subtree", report.total(&second.path, "page-faults"), 2000, 1.0);
    }
}

fn a_path_may_be_typed_in_many_ways() {
    let top = Cgroup::default();
    let (cgroup, name) = (top.child("a b"), &top.path[1..]);
    let spellings = [
        format!("{cgroup}/"),
        format!("{name}//a b"),
        format!(" /{name}/a b\r\n"),
        format!("0::/{name}/a b"),
        "./a b".into(),
    ];
    for spelling in spellings {
        let mut trace = agent::agent(&format!(
            "trace --format json --sample none -d 1ms --cgroup '{spelling}'"
        ));
        let report = agent::Report::parse(&agent_tests::output(trace.current_dir(&top.directory)));
        assert_eq!(report.paths(), [&cgroup.path], "{spelling:?}");
    }
    assert_fails(
        &mut agent::agent(&format!("trace --cgroup '{top}/A B'")),
        1,
        &["no cgroup", "did you mean a b?"],
    );
}

fn descriptors_do_not_grow_with_cgroups() {
    let descriptors = |children: usize| {
        let top = Cgroup::default();
        (0..children).for_each(|number| fs::create_dir(format!("{top}/{number}")).unwrap());
        let events = "cpu-clock,cs,faults,migrations,minor-faults,major-faults";
        let mut command = agent::agent(&format!("trace --format json --cgroup {top} -e {events}"));
        let limit = || {
            Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) })?)
        };
        // SAFETY: the closure makes one system call.
        let trace = Trace::spawn(unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut command, limit)
        });
        let open = || fs::read_dir(format!("/proc/{}/fd", trace.process.0.id())).unwrap().count();
        // It opens a file now and then.
        let descriptors = (0..5).map(|_| (pause(5), open()).1).min();
        assert_eq!(trace.stop().paths().len(), children + 1);
        descriptors
    };
    assert_eq!(descriptors(1000), descriptors(1));
}

fn a_cgroup_at_any_depth_is_counted() {
    let top = Cgroup::default();
    let trace = Trace::start(&format!("--cgroup {top} --sample none"));
    // Longer than the 1,024 bytes of the kernel's own tracepoint.
    let below = "/twenty-bytes-of-name".repeat(70);
    fs::create_dir_all(format!("{top}{below}")).unwrap();
    Workload::run(&top, &format!("touch=1 join={top}{below} touch=2000 join={top}"));
    assert_near(
        "a deep cgroup",
        trace.stop().own(&format!("{}{below}", top.path), "page-faults"),
        2000,
        1.0,
    );
    assert_fails(
        &mut agent::agent(&format!("trace --cgroup {top}{below}")),
        1,
        &["31 levels", "ancestor"],
    );
}

fn hostile_names_stay_text() {
    let top = Cgroup::default();
    fs::create_dir(top.directory.join(std::ffi::OsStr::from_bytes(b"\x1b[2J\r\xff"))).unwrap();
    let report = agent::json(&format!("trace --cgroup {top} -d 1ms"));
    assert_eq!(report.paths()[1], format!("{}/\x1b[2J\r\\xff", top.path));
    let text = agent_tests::output(
        agent::agent(&format!("trace --cgroup {top} -d 1ms")).env("CLICOLOR_FORCE", "1"),
    );
    assert!(text.contains(r"\u{1b}[2J\r\xff") && !text.contains("\x1b[2J"), "{text}");
}

fn a_renamed_cgroup_gets_its_new_name() {
    let top = Cgroup::default();
    fs::create_dir_all(format!("{top}/old/inner")).unwrap();
    let trace = Trace::start(&format!("--cgroup {top} --sample none"));
    fs::rename(format!("{top}/old"), format!("{top}/new")).unwrap();
    Workload::run(&top, &format!("touch=1 join={top}/new/inner touch=2000 join={top}"));
    assert_near(
        "after the rename",
        trace.stop().own(&format!("{}/new/inner", top.path), "page-faults"),
        2000,
        1.0,
    );
}

fn a_hierarchy_without_perf_event_names_the_right_one() {
    let right = cgroup::mount().unwrap().to_str().unwrap();
    assert_fails(
        &mut agent::agent("trace --cgroup /sys/fs/cgroup/freezer"),
        1,
        &["'freezer'", "perf_event", right],
    );
}

fn a_full_table_is_counted_and_recovers() {
    let top = Cgroup::default();
    let later = top.child("later");
    let trace = Trace::start(&format!("--cgroup {top} --map-entries 8"));
    // A stopped agent cannot drain its tables.
    trace.process.signal(rustix::process::Signal::STOP);
    Workload::run(&top, &format!("pin=0 touch=1 visit=40:{top} kernel=100 libc=100"));
    trace.process.signal(rustix::process::Signal::CONT);
    pause(400);
    Workload::run(&top, &format!("touch=1 join={later} touch=2000 spin=300 join={top}"));
    let report = trace.stop();
    let lost = |kind| agent::number(&report.0["lost"][kind]);
    assert!(lost("slices_map") > 0 && lost("samples_map") > 0, "{}", report.0["lost"]);
    assert_eq!(lost("map_full"), lost("slices_map") + lost("samples_map"));
    for child in report.list("cgroups")[1..].iter().filter(|child| child["path"] != *later.path) {
        assert!(
            matches!(agent::number(&child["counts"]["page-faults"]["self"]), 0 | 8..=10),
            "{child}"
        );
    }
    assert_near("after the drain", report.own(&later.path, "page-faults"), 2000, 1.0);
    assert!(report.hits_in("spin") > 100);
}
