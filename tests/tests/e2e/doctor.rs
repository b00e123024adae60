//! `agent doctor` against what the rig is known to have.

use agent_tests::agent::{self, Report};
use agent_tests::rig::Feature;
use agent_tests::{Scratch, output};

crate::tests! {
    it_finds_what_the_rig_has: [Root],
    without_root_it_says_what_it_could_not_try: [],
}

pub fn check<'a>(report: &'a Report, name: &str) -> &'a serde_json::Value {
    report
        .list("checks")
        .iter()
        .find(|check| check["name"] == name)
        .unwrap_or_else(|| panic!("no check {name}"))
}

fn it_finds_what_the_rig_has() {
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
    let report = agent::json("doctor");
    assert_eq!(std::fs::read_to_string("/proc/mounts").unwrap(), mounts);
    let always =
        ["kernel", "btf", "privileges", "cgroups", "cgroup-scope", "tracefs", "kernel-symbols"]
            .map(|name| (name, true));
    for (name, present) in always
        .into_iter()
        .chain([("pmu", Feature::Pmu.is_present()), ("kernel-code", Feature::Kcore.is_present())])
    {
        assert_eq!(
            check(&report, name)["status"],
            if present { "present" } else { "absent" },
            "{}",
            check(&report, name)
        );
    }
    let layout = match (Feature::V2.is_present(), Feature::OtherV1.is_present()) {
        (true, true) => "hybrid",
        (true, false) => "v2",
        (false, _) => "v1",
    };
    assert!(check(&report, "cgroups")["detail"].as_str().unwrap().starts_with(layout));
    if Feature::ExactPmu.is_present() {
        assert!(
            check(&report, "pmu")["detail"].as_str().unwrap().contains("7 counters"),
            "{}",
            check(&report, "pmu")
        );
    }
    if Feature::Guest.is_present() {
        assert_eq!(check(&report, "branch-records")["status"], "absent");
        assert_eq!(check(&report, "breakpoints")["status"], "present");
    }
    for absent in report
        .list("checks")
        .iter()
        .filter(|check| check["status"] == "absent" && check["name"] != "lockdown")
    {
        assert!(absent["lost"].is_string() && absent["remedy"].is_string(), "{absent}");
    }
}

fn without_root_it_says_what_it_could_not_try() {
    let scratch = Scratch::default();
    let report = Report::parse(&output(&mut agent::unprivileged("doctor --format json", &scratch)));
    assert_eq!(check(&report, "privileges")["status"], "absent");
    for name in ["kernel", "cgroup-scope", "kernel-code"] {
        let known_missing = name == "kernel-code" && !Feature::Kcore.is_present();
        assert_eq!(
            check(&report, name)["status"],
            if known_missing { "absent" } else { "unknown" },
            "{name}"
        );
    }
    assert!(
        output(&mut agent::unprivileged("doctor", &scratch)).contains("could not try without root")
    );
}
