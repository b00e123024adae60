use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use rangemap::RangeMap;

use super::input::{Reading, keep_apart, say_notes};
use super::output::Destination;
use super::say;
use crate::names::printable;
use crate::resolve::Detail;
use crate::snapshot::merge::Merger;
use crate::snapshot::{Snapshot, file};

/// Join snapshots of different times or hosts into one
#[derive(Args)]
pub struct Merge {
    /// Snapshots or perf.data files; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
    /// Where to save it; - is standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

/// By host, the file that covers each time.
#[derive(Default)]
struct Coverage<'a>(HashMap<String, RangeMap<i64, &'a Path>>);

impl<'a> Coverage<'a> {
    /// Returns an earlier file of the same host and time.
    fn add(&mut self, snapshot: &Snapshot, path: &'a Path) -> Option<&'a Path> {
        let (times, mut earlier) = (self.0.entry(snapshot.host.clone()).or_default(), None);
        for window in snapshot.covered() {
            // Snapshots that follow each other can overlap by the error of reading the clock.
            let is_real = |(other, _): &(&Range<i64>, _)| {
                let shared = other.end.min(window.end).abs_diff(other.start.max(window.start));
                shared > window.end.abs_diff(window.start) / 100
            };
            earlier = earlier.or(times.overlapping(&window).find(is_real).map(|(_, path)| *path));
            times.insert(window, path);
        }
        earlier
    }
}

impl Merge {
    pub fn run(self) -> Result<()> {
        keep_apart(&self.files, &self.output)?;
        let destination = Destination::for_bytes(&self.output)?;
        let (mut merger, mut coverage) = (Merger::default(), Coverage::default());
        for path in &self.files {
            let snapshot = self.reading.whole(path, &Detail::All)?;
            merger.add(&snapshot).with_context(|| format!("cannot merge {}", path.display()))?;
            if let Some(earlier) = coverage.add(&snapshot, path) {
                say(&printable(&format!(
                    "warning: {} and {} are of the same host and time, so a cgroup that both have counts twice",
                    earlier.display(),
                    path.display()
                )));
            }
        }
        let mut merged = merger.finish();
        // Only some of the files may have the part that is wanted, so it is taken from them all.
        if self.reading.narrows() {
            self.reading.narrow(&mut merged)?;
            let mut merger = Merger::default();
            merger.add(&merged)?;
            merged = merger.finish();
        }
        say_notes(&merged);
        destination.write(|out| file::write(&merged, out))
    }
}
