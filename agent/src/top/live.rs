//! Cuts a running recording at each refresh, and keeps the last few cuts.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::Instant;

use super::sheet::{Subject, Symbol};
use crate::analysis::narrow;
use crate::collect::plan::Plan;
use crate::event::branches::Filter;
use crate::recording::{Recording, TICK, Update};
use crate::resolve::Detail;
use crate::snapshot::merge::Merger;
use crate::snapshot::{Sample, Snapshot};

/// Functions and instructions are summed over this many refreshes, as one has too few samples.
const WINDOW: usize = 10;
const FIRST_REFRESH: Duration = Duration::from_millis(500);

pub struct Live {
    /// `None` once it has failed.
    recording: Option<Recording>,
    branches: Option<Filter>,
    interval: Duration,
    /// `None` while a cut is under way, so that they cannot pile up.
    due: Option<Instant>,
    asked_at: Instant,
    /// The newest first. It starts with one that has only the names of the events.
    cuts: VecDeque<Rc<Snapshot>>,
    /// The function on the screen. Reading DWARF is costly, so only this one gets lines, and once.
    open: Option<Symbol>,
    /// What the cut that is under way was asked to describe.
    describing: Option<Symbol>,
    /// A cut that has the lines of the open function, with no weight left in it.
    described: Option<Snapshot>,
}

impl Live {
    pub fn start(plan: Plan, branches: Option<Filter>, interval: Duration) -> Result<Self> {
        let cuts = [Rc::new(plan.heading.clone())].into();
        let recording = Some(Recording::start(plan, Detail::None, TICK, None)?);
        let asked_at = Instant::now();
        let due = Some(asked_at + interval.min(FIRST_REFRESH));
        let (open, describing, described) = (None, None, None);
        Ok(Self { recording, branches, interval, due, asked_at, cuts, open, describing, described })
    }

    /// Waits until there is something new to show. The wait may be abandoned at any time.
    pub async fn changed(&mut self, is_paused: bool) -> Result<()> {
        loop {
            let recording = self.recording.as_mut().context("the recording has ended")?;
            let due = tokio::time::sleep_until(self.due.unwrap_or_else(Instant::now));
            tokio::select! {
                () = due, if self.due.is_some() => {
                    self.describing = self.open.clone().filter(|_| self.described.is_none());
                    let name = self.describing.as_ref().map(|symbol| symbol.name.clone());
                    recording.set_detail(name.map_or(Detail::None, Detail::Named));
                    recording.cut()?;
                    (self.due, self.asked_at) = (None, Instant::now());
                }
                update = recording.updates.recv() => match update {
                    Some(Update::Cut(cut)) => {
                        self.due = Some(self.asked_at + self.interval);
                        if self.add(*cut, is_paused) {
                            return Ok(());
                        }
                    }
                    Some(_) => {}
                    None => {
                        self.recording.take().map(Recording::finish).transpose()?;
                        bail!("the recording has ended");
                    }
                },
            }
        }
    }

    /// Returns whether the cut changes what is shown.
    fn add(&mut self, mut cut: Snapshot, is_paused: bool) -> bool {
        self.branches.into_iter().for_each(|filter| narrow::to_branches(&mut cut, filter));
        let wanted = self.describing.take().filter(|symbol| self.open.as_ref() == Some(symbol));
        let described = wanted.and_then(|symbol| description(&cut, &symbol));
        let is_news = described.is_some() || !is_paused;
        self.described = described.or(self.described.take());
        if !is_paused {
            self.cuts.push_front(cut.into());
            self.cuts.truncate(WINDOW);
        }
        is_news
    }

    pub fn snapshot(&mut self, subject: &Subject) -> Result<Rc<Snapshot>> {
        let open = match subject {
            Subject::Instructions(_, symbol) => Some(symbol.clone()),
            _ => None,
        };
        if open != self.open {
            (self.open, self.described) = (open, None);
        }
        if *subject == Subject::Cgroups {
            return Ok(self.cuts[0].clone());
        }
        let mut merger = Merger::default();
        let cuts = || self.cuts.iter().map(Rc::as_ref);
        self.described.iter().chain(cuts()).try_for_each(|cut| merger.add(cut))?;
        let duration_ns = cuts().map(|cut| cut.duration_ns).sum();
        Ok(Snapshot { duration_ns, ..merger.finish() }.into())
    }
}

/// A merge copies only the functions that have a sample, so one without weight is left in it.
fn description(cut: &Snapshot, symbol: &Symbol) -> Option<Snapshot> {
    let sample = cut.samples.iter().find(|it| it.function.is_some_and(|it| symbol.is(cut, it)))?;
    let mut kept =
        Snapshot { samples: vec![Sample { hits: 0, period: 0, ..*sample }], ..cut.clone() };
    (kept.stacks, kept.edges, kept.runs, kept.tallies, kept.lost) = Default::default();
    Some(kept)
}
