//! Resolves the samples and branches of a running trace.

mod branches;
mod kernel;
mod stacks;

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::thread::JoinHandle;

use agent_common::branches::{BranchKey, BranchSum};
use agent_common::samples::{SampleKey, SampleSum, is_kernel};

use self::stacks::Walked;
use super::binary::Binary;
use super::code::{End, Need, Sampled};
use super::files::{self, Files};
use super::host::Host;
use super::jit::Jit;
use super::kernel::Kernel;
use super::reader::Reader;
use super::records::RecordSource;
use super::spaces::Spaces;
use super::targets::{self, Target};
use super::unwind::Captured;
use super::{Detail, process};
use crate::cgroup::memory;
use crate::names;
use crate::snapshot::builder::Builder;
use crate::snapshot::{BranchKind, FileOffset, Sample};
use crate::sys::{self, clock};

/// How often the kernel is asked about every process that has had a sample.
const SWEEP_NS: u64 = 10_000_000_000;

enum Item<C> {
    Stack(C),
    Sample(SampleKey, SampleSum),
    Branch(BranchKey, BranchSum),
}

pub struct Resolver<R> {
    pub builder: Builder,
    pub detail: Detail,
    /// For each event, the kind of every branch if it records only one.
    implied_kinds: Vec<Option<BranchKind>>,
    host: Host<R>,
    files: Files,
    jit: Jit,
    kernel: Option<Sampled<Kernel>>,
    /// Reading the kernel's symbols takes long enough for a process to come and go, so a thread
    /// does it while the samples wait.
    loading_kernel: Option<JoinHandle<Kernel>>,
    in_kernel: Vec<(u64, Sample)>,
    walked: Walked,
    next_sweep: u64,
}

impl<R: RecordSource> Resolver<R> {
    pub fn new(
        builder: Builder,
        records: R,
        reader: Reader,
        detail: Detail,
        implied_kinds: Vec<Option<BranchKind>>,
    ) -> Self {
        let host = Host { records, spaces: Spaces::default() };
        let files = Files::new(reader);
        Self {
            builder,
            detail,
            implied_kinds,
            host,
            files,
            jit: Jit::default(),
            kernel: None,
            loading_kernel: None,
            in_kernel: Vec::new(),
            walked: Walked::default(),
            next_sweep: 0,
        }
    }

    /// Opens the files of a process that has had its first sample, since it may soon be gone.
    pub fn first_sight(&mut self, pid: u32) {
        self.host.catch_up();
        // By now the process may have left the code that it shared with its parent.
        if let Some(parent) = self
            .host
            .spaces
            .parent(pid)
            .filter(|parent| self.host.spaces.lineage(*parent).unlisted == Some(*parent))
        {
            self.host.list(parent);
        }
        let mut lineage = self.host.spaces.lineage(pid);
        if let Some(unlisted) = lineage.unlisted {
            self.host.list(unlisted);
            lineage = self.host.spaces.lineage(pid);
        }
        // This holds its root, in which its files can be found if it goes while they are opened.
        self.jit.meet(pid, &self.host.spaces, &mut self.files);
        for mapping in lineage.mappings.iter().filter(|mapping| files::has_file(&mapping.region)) {
            self.make_room();
            self.files.get(pid, mapping, &mut self.host);
        }
    }

    /// Adds an interval. No later one has anything from before `end`.
    ///
    /// Returns the branches to probe, if the samples tell their threads.
    pub fn add(
        &mut self,
        samples: Vec<(Arc<str>, SampleKey, SampleSum)>,
        stacks: Vec<(Arc<str>, impl Captured)>,
        branches: Vec<(Arc<str>, BranchKey, BranchSum)>,
        end: u64,
    ) -> Vec<Target> {
        self.host.catch_up();
        let is_short = self.is_short_of_memory();
        let samples = samples
            .into_iter()
            .map(|(path, key, sum)| (sum.last, key.origin.pid, path, Item::Sample(key, sum)));
        let branches = branches
            .into_iter()
            .map(|(path, key, sum)| (sum.last, key.origin.pid, path, Item::Branch(key, sum)));
        let stacks = stacks.into_iter().map(|(path, stack)| {
            (stack.summary().time, stack.summary().origin.pid, path, Item::Stack(stack))
        });
        let mut items: Vec<_> = samples.chain(stacks).chain(branches).collect();
        items.sort_unstable_by_key(|(last, ..)| *last);
        let (mut listed, mut by_thread) = (HashSet::new(), Vec::new());
        for (last, pid, path, item) in items {
            if self.host.spaces.changes_by(last) {
                self.walked.known.clear();
                self.host.spaces.advance(last);
            }
            if pid != 0 && !self.host.spaces.is_complete(pid) && listed.insert(pid) {
                self.host.list(pid);
            }
            let cgroup = self.builder.cgroup(&path);
            match item {
                Item::Sample(SampleKey { origin, .. }, SampleSum { hits, period, .. })
                    if is_short =>
                {
                    let place =
                        End::unnamed(&mut self.builder, "[unknown]", memory::WHY_SHORT, 0).place;
                    self.builder.add_sample(
                        place,
                        Sample { event: origin.event, cgroup, hits, period, ..Sample::default() },
                    );
                }
                _ if is_short => {}
                Item::Stack(stack) => self.add_stack(cgroup, &stack),
                Item::Branch(key, sum) => self.add_branch(cgroup, key, sum),
                Item::Sample(
                    SampleKey { origin, address },
                    SampleSum { hits, period, first, thread, .. },
                ) => {
                    let sample =
                        Sample { event: origin.event, cgroup, hits, period, ..Sample::default() };
                    if is_kernel(address) {
                        self.in_kernel.push((address, sample));
                        continue;
                    }
                    let place = self.end(pid, address, first, Need::Code).place;
                    self.builder.add_sample(place, sample);
                    by_thread.extend((thread != 0).then_some((
                        thread as u32,
                        address,
                        place,
                        hits,
                    )));
                }
            }
        }
        self.walked.known = Default::default();
        self.add_kernel_samples(false);
        self.host.spaces.advance(end);
        let is_sweep = end >= self.next_sweep;
        self.jit.release(&mut self.builder, &self.host.spaces, end, is_sweep);
        self.host.spaces.forget_exited(end, clock::now(), process::is_alive);
        self.release();
        if is_sweep {
            self.files.sweep();
            self.next_sweep = end + SWEEP_NS;
        }
        targets::find(&self.builder.snapshot, &by_thread)
    }

    /// What has been at `address` since the time `first`.
    fn end(&mut self, pid: u32, address: u64, first: u64, need: Need) -> End {
        if is_kernel(address) {
            self.load_kernel(true);
        }
        if let Some(kernel) = self.kernel.as_mut().filter(|_| is_kernel(address)) {
            return kernel.in_kernel(&mut self.builder, address, need);
        }
        let Some(mapping) = self.host.spaces.find(pid, address, first) else {
            let why = match pid {
                0 => "the process is outside the agent's pid namespace",
                _ => "the process's mappings changed or went before they could be read",
            };
            return End::unnamed(&mut self.builder, "[unknown]", why, 0);
        };
        if !files::has_file(&mapping.region) {
            let offset = address - mapping.region.addresses.start;
            return self.jit.end(
                &mut self.builder,
                &self.host.spaces,
                (pid, address, first),
                offset,
            );
        }
        self.make_room();
        let offset = mapping.file_offset(address);
        let Some(binary) = self.files.get(pid, &mapping, &mut self.host) else {
            let path =
                names::from_bytes(files::plain_path(&mapping.region.path).as_os_str().as_bytes());
            return End::unnamed(
                &mut self.builder,
                &path,
                "the mapped file was gone, changed or out of reach",
                offset,
            );
        };
        binary.at_offset(&mut self.builder, FileOffset(offset), need)
    }

    fn make_room(&mut self) {
        if self.files.is_full() {
            self.release();
        }
    }

    /// Lets go of the files of processes that have gone, so that their containers can be unmounted.
    fn release(&mut self) {
        let released = self.files.release();
        self.describe(released);
    }

    fn describe(&mut self, released: Vec<Sampled<Binary>>) {
        for binary in released {
            let chosen = self.detail.choose(&self.builder, binary.functions());
            binary.describe(&mut self.builder, &chosen);
        }
    }

    /// Sheds the files' tables if it is. If that is not enough, the snapshot must stop growing.
    fn is_short_of_memory(&mut self) -> bool {
        if memory::allows(0) {
            return false;
        }
        let released = self.files.release_all();
        self.describe(released);
        sys::memory::trim();
        !memory::allows(0)
    }

    /// Completes and returns what has been added so far, and goes on with `next`.
    pub fn cut(&mut self, next: Builder) -> Builder {
        self.add_kernel_samples(true);
        self.walked = Walked::default();
        let mut done = std::mem::replace(&mut self.builder, next);
        self.jit.finish(&mut done);
        let chosen = self.detail.choose(&done, 0..done.snapshot.functions.len() as u32);
        if let Some(kernel) = &mut self.kernel {
            kernel.describe(&mut done, &chosen);
            kernel.forget();
        }
        for binary in self.files.all() {
            binary.describe(&mut done, &chosen);
            binary.forget();
        }
        done.snapshot
            .notes
            .extend(self.files.reader.take_note().into_iter().chain(memory::take_note()));
        done
    }
}
