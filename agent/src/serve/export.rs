//! Makes one snapshot of a part of the history.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};
use std::{fmt, io};

use anyhow::{Context, Error, Result, bail, ensure};

use super::history::{self, Entry};
use crate::analysis::narrow;
use crate::cgroup::memory;
use crate::snapshot::merge::Merger;
use crate::snapshot::{Snapshot, file};

/// Memory that is not worth a look at the limits.
const SMALL: u64 = 4 << 20;

/// Whose part is wanted. With neither, everyone's.
#[derive(Default)]
pub struct Subject {
    pub cgroup: Option<String>,
    pub pod: Option<String>,
}

#[derive(Debug)]
pub struct NoMatch;

impl fmt::Display for NoMatch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("nothing matches in that time")
    }
}

/// Merges one snapshot at a time, and keeps nothing of other tenants.
pub struct Extract {
    subject: Subject,
    merger: Merger,
    is_found: bool,
    /// Why the last snapshot that did not have the subject was left out.
    absence: Option<Error>,
    /// The resident memory at the start, and by how much that may grow.
    memory: (u64, u64),
}

impl Extract {
    pub fn new(subject: Subject, most_bytes: u64) -> Self {
        let memory = (memory::resident().unwrap_or(0), most_bytes);
        Self { subject, merger: Merger::default(), is_found: false, absence: None, memory }
    }

    pub fn add(&mut self, mut snapshot: Snapshot) -> Result<()> {
        let narrowed = match &self.subject {
            // The hint in an error takes longer than a merge, so one is enough.
            Subject { cgroup: Some(cgroup), .. }
                if self.absence.is_some() && narrow::find_cgroup(&snapshot, cgroup).is_none() =>
            {
                return Ok(());
            }
            Subject { cgroup: Some(cgroup), .. } => narrow::to_cgroup(&mut snapshot, cgroup),
            Subject { pod: Some(pod), .. } => narrow::to_pod(&mut snapshot, pod),
            _ => Ok(()),
        };
        self.is_found |= narrowed.is_ok();
        match narrowed {
            Ok(()) => self.merger.add(&snapshot)?,
            Err(absence) => self.absence = Some(absence),
        }
        // Under `kubectl exec` the limit is the daemon's too. A table that grows, and the writing
        // of the result, each take about as much again.
        let (start, most) = self.memory;
        let grown = memory::resident().unwrap_or(0).saturating_sub(start);
        ensure!(
            grown < SMALL || grown < most.min(memory::room()),
            "there is no memory for more than {} MiB of it; ask for less time, or for one pod or cgroup",
            grown >> 20
        );
        Ok(())
    }

    pub fn finish(self) -> Result<Snapshot> {
        match self.absence {
            Some(absence) if !self.is_found => Err(absence.context(NoMatch)),
            _ => Ok(self.merger.finish()),
        }
    }
}

/// Each interval that ended after `since`, in nanoseconds since 1970, is taken whole.
pub fn history(
    directory: &Path,
    unsaved: Option<Snapshot>,
    since: i64,
    mut extract: Extract,
) -> Result<Snapshot> {
    let mut entries = history::list(directory)
        .with_context(|| format!("cannot read the history in {}", directory.display()))?;
    let newest = entries.last().map(|entry| entry.end);
    // The daemon may have saved the current interval since it gave out the start of it.
    let current = unsaved.as_ref().map(|unsaved| unsaved.start_unix_ns);
    entries.retain(|entry| entry.end > since && Some(entry.start) != current);

    let (mut damaged, mut intervals) = (Vec::new(), 0);
    for name in entries.iter().map(Entry::name) {
        let read = match File::open(directory.join(&name)) {
            // It has just been pruned.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => file::read(opened.with_context(|| format!("cannot open {name}; use sudo"))?),
        };
        match read {
            Ok(snapshot) => extract.add(snapshot).map(|()| intervals += 1)?,
            Err(_) => damaged.push(name),
        }
    }
    let damage = damaged.first().map(|first| match damaged.len() {
        1 => format!("the history's file {first} is damaged, and is left out"),
        files => format!("{files} files of the history are damaged and left out, from {first} on"),
    });
    match (unsaved, &damage, newest) {
        (Some(unsaved), ..) => extract.add(unsaved)?,
        _ if intervals > 0 => {}
        (None, Some(damage), _) => bail!("there is no history for that time: {damage}"),
        (None, None, None) => bail!("there is no history in {}", directory.display()),
        (None, None, Some(end)) => {
            let end =
                humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(end as u64));
            bail!("the history ends at {end}; give a longer --since")
        }
    }
    let mut snapshot = extract.finish()?;
    snapshot.notes.extend(damage);
    Ok(snapshot)
}
