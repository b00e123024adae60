use std::fs;

use super::super::pmu;
use super::*;

/// The sysfs of an Alder Lake laptop, cut down: CPUs 0 to 3 are performance cores.
const HYBRID: [(&str, &str); 16] = [
    ("cpu_core/type", "4"),
    ("cpu_core/cpus", "0-3"),
    ("cpu_core/format/event", "config:0-7,32-35"),
    ("cpu_core/format/umask", "config:8-15"),
    ("cpu_core/format/edge", "config:18"),
    ("cpu_core/format/ldlat", "config1:0-15"),
    ("cpu_core/events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
    ("cpu_core/events/asks", "event=0x1,umask=?"),
    ("cpu_atom/type", "10"),
    ("cpu_atom/cpus", "4-5,8"),
    ("cpu_atom/format/event", "config:0-7"),
    ("cpu_atom/events/mem-loads", "event=0xd0"),
    ("uncore_imc/type", "20"),
    ("uncore_imc/cpumask", "0"),
    ("msr/type", "9"),
    ("msr/events/tsc", "config=0"),
];

pub fn hybrid_devices() -> tempfile::TempDir {
    let devices = tempfile::tempdir().unwrap();
    for (path, text) in HYBRID {
        let path = devices.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    devices
}

fn parse(list: &str) -> Result<Vec<Vec<Event>>> {
    Parser::new(&pmu::discover(hybrid_devices().path())).list(list)
}

/// The type and config with which the event is opened on a CPU.
fn opened(text: &str, cpu: u32) -> Option<(u32, u64)> {
    parse(text).unwrap()[0][0].attr(cpu).map(|attr| (attr.type_, attr.config))
}

#[test]
fn each_event_is_opened_on_the_pmu_of_its_cpu() {
    for (text, on_core, on_atom) in [
        ("instructions", Some((0, 4 << 32 | 1)), Some((0, 10 << 32 | 1))),
        ("LLC-store-misses", Some((3, 4 << 32 | 0x1_0102)), Some((3, 10 << 32 | 0x1_0102))),
        ("r1a2", Some((4, 0x1a2)), Some((10, 0x1a2))),
        ("mem-loads", Some((4, 0x1cd)), Some((10, 0xd0))),
        ("cpu_atom/event=7/", None, Some((10, 7))),
        ("cpu_core/cycles/", Some((0, 4 << 32)), None),
        (" Page-Faults\r", Some((1, 2)), Some((1, 2))),
        ("msr/TSC/", Some((9, 0)), Some((9, 0))),
    ] {
        assert_eq!((opened(text, 3), opened(text, 8)), (on_core, on_atom), "{text}");
    }
}

#[test]
fn terms_fill_their_bits_in_order() {
    assert_eq!(
        opened("cpu_core/event=0x1c2, umask=3,edge/", 0),
        Some((4, 1 << 32 | 1 << 18 | 0x3c2))
    );
    assert_eq!(opened("cpu_core/asks,umask=2/", 0), Some((4, 0x201)));
    let event = &parse("cpu_core/mem-loads,ldlat=30,period=1000,name=slow/upp").unwrap()[0][0];
    assert_eq!((event.encodings[0].config[1], event.rate), (30, Some(Rate::Period(1000))));
    let attr = event.attr(0).unwrap();
    assert_eq!(
        (event.name.as_str(), attr.precise_ip(), attr.exclude_user(), attr.exclude_kernel()),
        ("slow", 2, 0, 1)
    );
}

#[test]
fn a_group_passes_its_modifiers_on() {
    let groups = parse("cs, {cycles,cpu_core/event=1,umask=2/,branches:p}:k,faults").unwrap();
    let names: Vec<Vec<_>> = groups
        .iter()
        .map(|group| group.iter().map(|event| event.name.as_str()).collect())
        .collect();
    assert_eq!(
        names,
        [&["cs"][..], &["cycles:k", "cpu_core/event=1,umask=2/k", "branches:pk"], &["faults"]]
    );
    assert!(groups[1].iter().all(|event| event.modifiers.levels() == [false, true, false]));
}

#[test]
fn each_mistake_is_named() {
    for (text, phrase) in [
        ("cycles:uu", "twice"),
        ("cycles:pppp", "ppp"),
        ("{a,{b}}", "nested"),
        ("cycles}", "has no '{'"),
        ("msr/tsc", "not closed"),
        ("cpu_cor/event=1/", "did you mean cpu_core"),
        ("cpu_core/evnt=1/", "its terms: edge, event"),
        ("cpu_core/umask=256/", "8 bits"),
        ("cpu_core/event/", "needs a value"),
        ("cpu_core/asks/", "'umask'"),
        ("cpu_core/event=1x/", "not a decimal"),
        ("uncore_imc/config=1/", "whole socket"),
        ("iTLB-stores", "unknown event"),
        ("cycles/period=0/", "above 0"),
        ("{cpu_core/event=100,name=/kpp}:", "name is empty"),
    ] {
        let error = format!("{:#}", parse(text).unwrap_err());
        assert!(error.contains(phrase), "{text}: {error}");
    }
}
