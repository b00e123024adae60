//! perf.data files from real branch hardware.

use std::collections::BTreeMap;

use agent_tests::agent::{self, number};
use agent_tests::{Scratch, command, output, rig};

crate::tests! {
    the_known_totals_are_read: [Recordings],
    edges_are_those_of_perf_script: [Recordings, Tools],
    kernel_frames_are_those_of_perf_script: [Recordings, Tools],
    the_kernel_folds_them_as_the_import_does: [Root, Recordings],
}

/// The name, the samples, the branch entries, and those that are mispredicted, and empty or leaked.
const RECORDINGS: [(&str, u64, u64, u64, u64); 7] = [
    ("westmere", 9232, 147_712, 9319, 0),
    ("skylake-pie", 3740, 119_424, 5, 5),
    ("amd", 8, 128, 9, 0),
    ("skylake-small", 13, 416, 21, 29),
    ("callchain-branch", 1856, 29_696, 1716, 296),
    ("arm-hw-index", 5, 116, 0, 0),
    ("event-group", 13, 0, 0, 0),
];

/// An empty `--symfs` keeps this host's files out of it.
fn file(name: &str, nothing: &Scratch) -> String {
    format!("{}/{name}.perf.data --symfs {nothing}", rig::recordings())
}

/// The taken and mispredicted counts of each edge, in order.
fn edges(report: &agent::Report) -> Vec<(u64, u64)> {
    let counts = report
        .list("branches")
        .iter()
        .map(|edge| (number(&edge["taken"]), edge["mispredicted"].as_u64().unwrap_or(0)));
    let mut counts: Vec<_> = counts.collect();
    counts.sort_unstable();
    counts
}

fn the_known_totals_are_read() {
    let nothing = Scratch::default();
    for (name, samples, entries, mispredicted, dropped) in RECORDINGS {
        let report = agent::json(&format!("report {}", file(name, &nothing)));
        let sums =
            edges(&report).iter().fold((0, 0), |sums, edge| (sums.0 + edge.0, sums.1 + edge.1));
        assert_eq!(
            (report.hits(|_| true), sums, report.paths()),
            (samples, (entries - dropped, mispredicted), vec!["/"]),
            "{name}"
        );
        match name {
            "westmere" => assert!(edges(&report).contains(&(18_021, 1789))),
            "skylake-pie" => assert!(edges(&report).contains(&(9871, 5))),
            "event-group" => assert!(
                ["cache-references", "branch-misses"]
                    .iter()
                    .all(|event| report.hits(|row| row["event"] == *event) > 0)
            ),
            _ => {}
        }
    }
}

/// perf gives addresses and the agent offsets in files, so edges are matched by their places in a page.
fn edges_are_those_of_perf_script() {
    let nothing = Scratch::default();
    for (name, ..) in RECORDINGS.iter().filter(|(_, _, entries, ..)| *entries > 0) {
        let mut sums = [BTreeMap::new(), BTreeMap::new()];
        let mut add = |tool: usize, [from, to]: [u64; 2], counts: [u64; 2]| {
            let [taken, mispredicted] =
                sums[tool].entry((from % 4096, to % 4096)).or_insert([0; 2]);
            (*taken, *mispredicted) = (*taken + counts[0], *mispredicted + counts[1]);
        };
        // Entries such as "0x4001a2/0x4001b0/M/-/-/0".
        for entry in
            output(&mut command(&format!("perf script -F brstack -i {}", file(name, &nothing))))
                .split_whitespace()
        {
            let [from, to, prediction, ..] = entry.split('/').collect::<Vec<_>>()[..] else {
                panic!("{entry}")
            };
            let ends = [from, to].map(|address| u64::from_str_radix(&address[2..], 16).unwrap());
            let is_leaked = *name == "skylake-pie" && ends[0] >> 63 == 1;
            if ends != [0, 0] && !is_leaked {
                add(0, ends, [1, u64::from(prediction == "M")]);
            }
        }
        for edge in agent::json(&format!("report {}", file(name, &nothing))).list("branches") {
            add(
                1,
                ["from", "to"].map(|end| number(&edge[end]["offset"])),
                [number(&edge["taken"]), edge["mispredicted"].as_u64().unwrap_or(0)],
            );
        }
        assert!(
            sums[0] == sums[1] && sums[0].len() > 5,
            "{name}: {} edges for {}",
            sums[1].len(),
            sums[0].len()
        );
    }
}

/// There are no symbols, so the samples are compared by how many frames they have in the kernel.
fn kernel_frames_are_those_of_perf_script() {
    let nothing = Scratch::default();
    let (file, mut depths) = (file("callchain-branch", &nothing), [[0; 128]; 2]);
    for (stack, hits) in crate::imports::folded(&file) {
        depths[0][stack.split(';').filter(|name| *name == "[kernel]").count()] += hits;
    }
    let script = output(&mut command(&format!("perf script -F ip -i {file}")));
    for sample in script.split_terminator("\n\n") {
        depths[1][sample.split_whitespace().take_while(|it| it.starts_with("ffff")).count()] += 1;
    }
    assert_eq!(depths[0], depths[1]);
    assert!(depths[0][2..].iter().sum::<u64>() > 100);
}

fn the_kernel_folds_them_as_the_import_does() {
    let nothing = Scratch::default();
    for (name, ..) in RECORDINGS.iter().filter(|(_, _, entries, ..)| *entries > 0) {
        crate::branches::assert_kernel_folds_alike(
            &file(name, &nothing),
            (*name == "westmere").then_some("test.binary"),
        );
    }
}
