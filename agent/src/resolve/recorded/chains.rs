//! Makes stacks of a perf.data's call chains.
//!
//! The kernel follows frame pointers until one makes no sense, and does not say why it stopped. So
//! a chain counts as whole only if its outermost named function is one in which threads start.

use foldhash::HashMap;

use super::Resolver;
use crate::resolve::code::Need;
use crate::snapshot::perf_data::Point;
use crate::snapshot::{Frame, Snapshot, Stack};

/// The C library seldom keeps frame pointers, so its own start-up code stands for `_start`.
const ROOTS: &[&str] = &[
    "main",
    "_start",
    "_dl_start_user",
    "__libc_start_main",
    "__libc_start_call_main",
    "libc_start_main_stage2",
    "start_thread",
    "thread_start",
    "clone",
    "clone3",
    "__clone",
    "__clone3",
    // Go.
    "runtime.goexit",
    "runtime.mstart",
    "runtime.rt0_go",
    // The kernel's threads, and its idle tasks.
    "ret_from_fork",
    "ret_from_fork_asm",
    "common_startup_64",
    "secondary_startup_64",
    "secondary_startup_64_no_verify",
    "__primary_switched",
    "__secondary_switched",
];

fn is_whole(snapshot: &Snapshot, sites: &[u32]) -> bool {
    let outermost =
        sites.iter().rev().find_map(|site| snapshot.sites[*site as usize].place.function);
    outermost.is_some_and(|function| {
        let name = &snapshot.functions[function as usize].name;
        ROOTS.contains(&name.strip_suffix(".abi0").unwrap_or(name))
    })
}

impl Resolver<'_> {
    pub(super) fn add_stacks(&mut self) {
        let profile = &self.import.profile;
        let mut chains = Vec::from_iter(&profile.chains);
        // The snapshot is the same each time.
        chains.sort_unstable();
        let (mut known, mut frames) = (HashMap::default(), vec![None; chains.len()]);
        for (chain, number) in chains {
            frames[*number as usize] = self.innermost_frame(chain, &mut known);
        }
        for (&(chain, (event, cgroup)), weight) in &profile.stacks {
            let (cgroup, frame) = (self.cgroup(cgroup), frames[chain as usize]);
            let stack =
                |frame| Stack { event, cgroup, frame, hits: weight.hits, period: weight.period };
            frame.into_iter().for_each(|frame| self.builder.add_stack(stack(frame)));
        }
    }

    fn innermost_frame(&mut self, chain: &[Point], known: &mut HashMap<Point, u32>) -> Option<u32> {
        let site = |&point: &Point| {
            *known.entry(point).or_insert_with(|| {
                let place = self.end(point, Need::Site).place;
                self.builder.site(place)
            })
        };
        let mut sites: Vec<_> = chain.iter().map(site).collect();
        if !is_whole(&self.builder.snapshot, &sites) {
            sites.push(self.builder.truncated());
        }
        let add = |caller, site| Some(self.builder.frame(Frame { site, caller }));
        sites.into_iter().rev().fold(None, add)
    }
}
