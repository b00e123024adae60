//! Every analysis and renderer, on a snapshot that has passed validation.

use std::io;

use clap::ValueEnum;

use super::snapshots::example;
use crate::analysis::{annotate, calls, narrow};
use crate::render::{self, pgo};
use crate::snapshot::merge::Merger;
use crate::snapshot::{Snapshot, file};

/// The inputs put this in names. A terminal must never get it.
pub const BELL: &str = "\x07";

fn written(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn render(snapshot: &Snapshot) {
    snapshot.validate().unwrap();
    let histograms = annotate::histograms(snapshot);
    let percent = "global-hits".parse().unwrap();
    for text in [
        written(|out| render::report::write(out, snapshot, 3)),
        written(|out| render::annotation::write(out, snapshot, &histograms, percent, 3)),
    ] {
        assert!(!text.contains(BELL), "{text:?}");
    }
    for json in [
        written(|out| render::json::report(out, snapshot)),
        written(|out| render::json::annotations(out, snapshot, &histograms)),
    ] {
        serde_json::from_str::<serde::de::IgnoredAny>(&json).unwrap();
    }
    calls::tree(snapshot, &calls::Calls::new(snapshot), &snapshot.stacks);
    let _ = render::pprof::write(&mut io::sink(), snapshot);
    for format in pgo::Format::value_variants() {
        let _ = pgo::export(snapshot, None, *format);
    }
}

pub fn check(mut snapshot: Snapshot) {
    let mut saved = Vec::new();
    file::write(&snapshot, &mut saved).unwrap();
    assert!(file::read(saved.as_slice()).unwrap() == snapshot);
    render(&snapshot);

    let mut merger = Merger::default();
    if [&snapshot, &example(), &snapshot].into_iter().try_for_each(|it| merger.add(it)).is_ok() {
        render(&merger.finish());
    }

    if let Some(cgroup) = snapshot.cgroups.last().cloned() {
        let _ = narrow::to_cgroup(&mut snapshot, &cgroup.path);
    }
    if let Some(event) = snapshot.events.last().cloned() {
        let _ = narrow::to_event(&mut snapshot, &event);
    }
    narrow::to_branches(&mut snapshot, "cond,u".parse().unwrap());
    render(&snapshot);
}
