//! Every analysis and renderer, on a snapshot that has passed validation.

use std::io::{self, Write};

use super::snapshots::example;
use crate::analysis::diff::{Diff, Sides};
use crate::analysis::functions::Measure;
use crate::analysis::{annotate, flames, narrow};
use crate::render::{self, csv, flamegraph, folded, html, pgo, pprof};
use crate::snapshot::merge::Merger;
use crate::snapshot::{Snapshot, file};

/// The inputs put this in names. A terminal must never get it.
pub const BELL: &str = "\x07";

fn check_text(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    let text = String::from_utf8(bytes).unwrap();
    assert!(!text.contains(BELL), "{text:?}");
}

fn check_json(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    serde_json::from_slice::<serde::de::IgnoredAny>(&bytes).unwrap();
}

/// An export may refuse a snapshot.
fn check_export(write: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>) {
    check_text(|out| write(out).or(Ok(())));
}

fn render(snapshot: &Snapshot) {
    snapshot.validate().unwrap();
    let (histograms, percent) = (annotate::histograms(snapshot), "global-hits".parse().unwrap());
    check_text(|out| render::report::write(out, snapshot, 3));
    check_text(|out| render::annotation::write(out, snapshot, &histograms, percent, 3));
    check_json(|out| render::json::report(out, snapshot));
    check_json(|out| render::json::annotations(out, snapshot, &histograms));
}

fn export(snapshot: &Snapshot) {
    check_export(|out| csv::write(out, snapshot));
    check_export(|out| html::write(out, snapshot));
    check_export(|out| folded::write(out, snapshot, flames::event(snapshot)?, Measure::Hits));
    check_export(|out| flamegraph::write(out, snapshot, flames::event(snapshot)?, Measure::Period));
    let _ = pprof::write(&mut io::sink(), snapshot);
    for format in [pgo::Format::Autofdo, pgo::Format::Llvm, pgo::Format::Bolt] {
        let _ = pgo::export(snapshot, None, format);
    }
}

fn compare(sides: Sides<&Snapshot>) {
    if let Ok(diff) = Diff::new(sides) {
        check_text(|out| render::diff::write(out, &diff, 3));
        check_json(|out| render::json::diff(out, &diff));
    }
    check_export(|out| flamegraph::write_diff(out, sides, "cycles", Measure::Period));
}

pub fn check(mut snapshot: Snapshot) {
    let (mut saved, example) = (Vec::new(), example());
    file::write(&snapshot, &mut saved).unwrap();
    assert!(file::read(saved.as_slice()).unwrap() == snapshot);
    render(&snapshot);
    export(&snapshot);
    if snapshot.duration_ns > 0 {
        compare(Sides { before: &snapshot, after: &example });
        compare(Sides { before: &example, after: &snapshot });
    }

    let mut merger = Merger::default();
    if [&snapshot, &example, &snapshot].into_iter().try_for_each(|it| merger.add(it)).is_ok() {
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
