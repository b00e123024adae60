//! Turns copies of stacks into the frames of a snapshot.

use std::rc::Rc;

use agent_common::samples::is_kernel;
use agent_common::stacks::Summary;
use foldhash::HashMap;

use super::super::code::Need;
use super::super::files;
use super::super::records::RecordSource;
use super::super::unwind::{Captured, Cursor, Rule, Step};
use super::Resolver;
use crate::snapshot::{FileOffset, Frame, Stack};

/// The frames of a user stack that are kept.
const DEEPEST: usize = 16_000;

/// A stack whose frames in the kernel wait for its symbols.
pub struct InKernel {
    stack: Stack,
    user: Option<u32>,
    /// Innermost first.
    pub addresses: Vec<u64>,
}

/// What lasts from one stack to the next.
#[derive(Default)]
pub struct Walked {
    /// By process and address, until any mapping changes or the interval ends.
    pub known: HashMap<(u32, u64), (u32, Rc<Rule>)>,
    pub in_kernel: Vec<InKernel>,
    /// The sites of the last stack, outermost first, with their frames. The next shares most of them.
    pub last: Vec<(u32, u32)>,
}

impl<R: RecordSource> Resolver<R> {
    pub(super) fn add_stack(&mut self, cgroup: u32, captured: &impl Captured) {
        let head = captured.head();
        let Summary { origin, address, period, time, kernel_depth, process_start, .. } =
            head.summary;
        let kernel = head.kernel.get(..kernel_depth as usize).unwrap_or_default();
        let (mut sites, mut is_complete) = (Vec::new(), true);
        if process_start != 0 {
            let mut cursor = Cursor::new(captured, &head);
            is_complete = self.walk(origin.pid, time, &mut cursor, &mut sites);
            // A precise sample is of an instruction before the one that was interrupted.
            if !is_kernel(address) {
                sites[0] = self.site(origin.pid, address, time);
            }
        }
        if is_kernel(address) && [0, head.kernel.len()].contains(&kernel.len()) {
            // What was cut is between the two stacks, so the user's cannot be joined to the rest.
            (sites, is_complete) = (Vec::new(), false);
        }
        sites.extend(
            (!is_complete || (sites.is_empty() && kernel.is_empty()))
                .then(|| self.builder.truncated()),
        );
        let user = self.frames(&sites);
        let stack = Stack { event: origin.event, cgroup, frame: 0, hits: 1, period };
        match user {
            Some(frame) if !is_kernel(address) => self.builder.add_stack(Stack { frame, ..stack }),
            _ => {
                // The first is the sampled instruction, and the others are return addresses.
                let callers = kernel.iter().skip(1).map(|address| address.wrapping_sub(1));
                let addresses = [address].into_iter().chain(callers).collect();
                self.walked.in_kernel.push(InKernel { stack, user, addresses });
            }
        }
    }

    /// Adds at least one site, innermost first. Returns whether they reach the root.
    fn walk(
        &mut self,
        pid: u32,
        time: u64,
        cursor: &mut Cursor<impl Captured>,
        sites: &mut Vec<u32>,
    ) -> bool {
        while sites.len() < DEEPEST {
            let key = (pid, cursor.address());
            if !self.walked.known.contains_key(&key) {
                // A guess has led to something that is not code.
                let Some(found) = self.look_up(pid, time, cursor) else {
                    sites.extend(sites.is_empty().then(|| self.site(pid, key.1, time)));
                    return false;
                };
                self.walked.known.insert(key, found);
            }
            let (site, rule) = &self.walked.known[&key];
            sites.push(*site);
            match cursor.step(rule) {
                Step::Caller => {}
                end => return end == Step::Root,
            }
        }
        false
    }

    fn look_up(
        &mut self,
        pid: u32,
        time: u64,
        cursor: &Cursor<impl Captured>,
    ) -> Option<(u32, Rc<Rule>)> {
        let address = cursor.address();
        let mapping = self.host.spaces.find(pid, address, time)?;
        if !files::has_file(&mapping.region) {
            let site = self.site(pid, address, time);
            let function = self.builder.snapshot.sites[site as usize].place.function;
            let name =
                function.map(|function| &self.builder.snapshot.functions[function as usize].name);
            return Some((site, Rule::of_generated(name.map(String::as_str)).into()));
        }
        self.make_room();
        let binary = self.files.get(pid, &mapping, &mut self.host);
        let offset = FileOffset(mapping.file_offset(address));
        let rule = binary.map_or_else(|| Rule::stuck().into(), |binary| binary.code.rule(offset));
        // A handler returns to the first byte of the code that ends the signal.
        let address = if rule.is_signal { cursor.instruction() } else { address };
        Some((self.site(pid, address, time), rule))
    }

    fn site(&mut self, pid: u32, address: u64, time: u64) -> u32 {
        let place = self.end(pid, address, time, Need::Site).place;
        self.builder.site(place)
    }

    /// The frame of the first of `sites`, which are innermost first.
    fn frames(&mut self, sites: &[u32]) -> Option<u32> {
        let last = &mut self.walked.last;
        let shared =
            sites.iter().rev().zip(&*last).take_while(|(site, (same, _))| *site == same).count();
        last.truncate(shared);
        for &site in sites.iter().rev().skip(shared) {
            let caller = last.last().map(|(_, frame)| *frame);
            last.push((site, self.builder.frame(Frame { site, caller })));
        }
        last.last().map(|(_, frame)| *frame)
    }

    pub(super) fn add_kernel_stacks(&mut self) {
        let Some(kernel) = &mut self.kernel else { return };
        let mut sites = HashMap::default();
        for InKernel { stack, user, addresses } in self.walked.in_kernel.drain(..) {
            let frame = addresses.into_iter().rev().fold(user, |caller, address| {
                let site = *sites.entry(address).or_insert_with(|| {
                    let place = kernel.in_kernel(&mut self.builder, address, Need::Site).place;
                    self.builder.site(place)
                });
                Some(self.builder.frame(Frame { site, caller }))
            });
            frame.into_iter().for_each(|frame| self.builder.add_stack(Stack { frame, ..stack }));
        }
    }
}
