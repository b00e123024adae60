//! Between drains: follows cgroups, processes and CPUs as the kernel tells of them.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use agent_common::notice::{Notice, kind};
use agent_common::{CgroupId, Loss};
use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};

use super::plan::Scope;
use super::{Collector, events};
use crate::sys::clock;

/// Tables that keep filling are drained no more often than this.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
/// A CPU passes through hundreds of states as it comes or goes, and each sends a notice.
const HOTPLUG_PAUSE: Duration = Duration::from_millis(10);

impl Collector {
    /// Serves the kernel's notices until a drain is due. Returns whether `stop` became readable.
    ///
    /// `sampled` is told of each process at its first sample.
    pub fn wait(
        &mut self,
        deadline: Instant,
        stop: BorrowedFd,
        mut sampled: impl FnMut(u32),
    ) -> Result<bool> {
        loop {
            let hurry = self.filling.then_some(self.drained + SHORTEST_INTERVAL);
            let hotplug = self.changed_cpus.as_ref().map(|(_, _, due)| *due);
            let due = [hurry, hotplug].into_iter().flatten().fold(deadline, Instant::min);
            let Some(timeout) = due.checked_duration_since(Instant::now()) else {
                return Ok(false);
            };

            let notices = self.programs.notices.as_fd();
            let logs = self.programs.logs.as_ref().map_or(notices, AsFd::as_fd);
            let mut sources = [stop, self.mappings.as_fd(), notices, logs]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut sources, timeout.try_into().ok().as_ref()))?;
            let [stopped, mappings, ..] = sources.map(|source| !source.revents().is_empty());
            if mappings {
                self.mappings.read();
            }
            self.serve_notices(&mut sampled)?;
            if stopped {
                return Ok(true);
            }
        }
    }

    pub(super) fn serve_notices(&mut self, sampled: &mut dyn FnMut(u32)) -> Result<()> {
        self.programs.logs.iter_mut().for_each(aya_log::EbpfLogger::flush);
        let (mut moved, mut tops) = (false, Vec::new());
        while let Some(bytes) = self.programs.notices.next() {
            let (notice, name) = bytes.split_at(size_of::<Notice>());
            let notice: Notice = bytemuck::pod_read_unaligned(notice);
            match notice.kind {
                kind::CGROUP_NAMED => {
                    let index = self.tree.named(notice.cgroup, notice.parent, name);
                    tops.extend(index.map(|index| (index, notice.cgroup)));
                }
                kind::CGROUP_REMOVED => self.tree.removed(notice.cgroup),
                kind::TASK_MOVED => moved = true,
                kind::PROCESS_SAMPLED => sampled(notice.number),
                kind::FILLING => self.filling = true,
                kind::CPU_CHANGED => {
                    let fresh = || (BTreeSet::new(), clock::now(), Instant::now() + HOTPLUG_PAUSE);
                    self.changed_cpus.get_or_insert_with(fresh).0.insert(notice.number);
                }
                _ => {}
            }
        }
        let lost = self.shared.lost(Loss::Notices);
        if std::mem::replace(&mut self.lost_notices, lost) != lost {
            tops.extend(self.tree.scan());
        }
        if moved {
            self.programs.flush(&self.cpus)?;
        }
        tops.into_iter().try_for_each(|(index, top)| self.follow_top(index, top))
    }

    /// Follows a selected cgroup that was removed and made again, as by the restart of a service.
    fn follow_top(&mut self, index: usize, top: CgroupId) -> Result<()> {
        if !self.shared.select(index, top)? {
            return Ok(());
        }
        // Slots remember that the new cgroup was not selected.
        self.filling = true;
        let scopes = self.plan.groups.iter().map(|group| group.scope);
        if scopes
            .chain(self.plan.samplers.iter().map(|sampler| sampler.scope))
            .any(|scope| scope == Scope::Cgroup)
        {
            self.programs.flush(&self.cpus)?;
            self.cpus.clone().into_iter().try_for_each(|cpu| self.reopen(cpu))?;
        }
        Ok(())
    }

    fn reopen(&mut self, cpu: u32) -> Result<()> {
        self.counters.close(cpu);
        self.samples.close(cpu);
        self.counters.open(&self.plan, cpu)?;
        self.samples.open(&self.plan, cpu)
    }

    /// A CPU's events stop for good when it goes offline.
    pub(super) fn follow_cpus(&mut self) -> Result<()> {
        let Some((changed, since, _)) = self.changed_cpus.take() else { return Ok(()) };
        self.cpus = events::online_cpus()?;
        for cpu in changed {
            self.reopen(cpu)?;
            self.mappings.close(cpu);
            if !self.plan.samplers.is_empty() && self.cpus.contains(&cpu) {
                self.mappings.open(cpu)?;
                self.mappings.mark_gap(since);
            }
        }
        Ok(())
    }
}
