//! Turns sampled addresses into objects, functions, code and source lines.
//!
//! A wrong name is worse than none, so whatever cannot be shown to be right stays unnamed.

mod binary;
mod code;
mod contents;
mod debug;
mod demangle;
mod files;
mod kernel;
mod lines;
mod linkage;
mod process;
pub mod records;
mod root;
mod segments;
mod spaces;
mod symbols;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread::JoinHandle;

use agent_common::samples::{SampleKey, SampleSum, is_kernel};

use self::code::{Code, Place, Sampled};
use self::files::{Binding, Files, Processes};
use self::records::{Change, FileId, RecordSource};
use self::segments::FileOffset;
use self::spaces::Spaces;
use crate::names;
use crate::snapshot::builder::Builder;
use crate::snapshot::{Object, Sample};
use crate::sys::{clock, memory};

/// Which functions get source lines and the names of what they call.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Detail {
    None,
    /// Those that a report shows: for each event, the hottest that has code.
    Hottest,
    All,
}

/// The processes of the host, kept up to date from the kernel's records.
struct Host<R> {
    records: R,
    spaces: Spaces<Binding>,
}

impl<R: RecordSource> Host<R> {
    fn catch_up(&mut self) {
        self.records.take().into_iter().for_each(|record| self.spaces.add(record));
    }

    /// Learns the mappings that a process made before the trace.
    fn list(&mut self, pid: u32) {
        let listed_at = clock::now();
        if let Some(regions) = process::regions(pid) {
            self.catch_up();
            self.spaces.add_listing(pid, regions, listed_at);
        }
    }
}

impl<R: RecordSource> Processes for Host<R> {
    fn parent(&self, pid: u32) -> Option<u32> {
        self.spaces.parent(pid)
    }

    fn identify(&mut self, file: &File) -> Option<FileId> {
        let before = clock::now();
        let address = memory::provoke_mapping_record(file).ok()?;
        let mut id = None;
        for record in self.records.take() {
            match &record.change {
                Change::Map(region)
                    if (record.pid, region.addresses.start) == (std::process::id(), address)
                        && record.time >= before =>
                {
                    id = Some(region.file);
                }
                _ => self.spaces.add(record),
            }
        }
        id
    }
}

pub use self::kernel::Kernel;

pub struct Resolver<R> {
    pub builder: Builder,
    detail: Detail,
    host: Host<R>,
    files: Files,
    kernel: Option<Sampled<Kernel>>,
    /// Reading the kernel's symbols takes long enough for a process to come and go, so a thread
    /// does it while the samples wait.
    loading_kernel: Option<JoinHandle<Kernel>>,
    in_kernel: Vec<(u64, Sample)>,
    /// The summed period by event and function.
    heat: HashMap<(u32, u32), u64>,
}

impl<R: RecordSource> Resolver<R> {
    pub fn new(builder: Builder, records: R, detail: Detail) -> Self {
        let host = Host { records, spaces: Spaces::default() };
        let (files, heat) = (Files::default(), HashMap::new());
        Self {
            builder,
            detail,
            host,
            files,
            kernel: None,
            loading_kernel: None,
            in_kernel: Vec::new(),
            heat,
        }
    }

    /// Opens the files of a process that has had its first sample, since it may soon be gone.
    pub fn first_sight(&mut self, pid: u32) {
        self.host.catch_up();
        let mut lineage = self.host.spaces.lineage(pid);
        if let Some(unlisted) = lineage.unlisted {
            self.host.list(unlisted);
            lineage = self.host.spaces.lineage(pid);
        }
        for mapping in lineage.mappings.iter().filter(|mapping| files::has_file(&mapping.region)) {
            self.make_room();
            self.files.get(pid, mapping, &mut self.host);
        }
    }

    /// Adds the samples of an interval. No later one has a sample from before `end`.
    pub fn add(&mut self, mut samples: Vec<(Arc<str>, SampleKey, SampleSum)>, end: u64) {
        self.host.catch_up();
        samples.sort_unstable_by_key(|(_, _, sum)| sum.last);
        let mut listed = HashSet::new();
        for (cgroup, key, sum) in samples {
            let (event, cgroup) = (key.event, self.builder.cgroup(&cgroup));
            let sample =
                Sample { event, cgroup, hits: sum.hits, period: sum.period, ..Sample::default() };
            if is_kernel(key.address) {
                self.in_kernel.push((key.address, sample));
                continue;
            }
            self.host.spaces.advance(sum.last);
            if !self.host.spaces.is_complete(key.pid) && listed.insert(key.pid) {
                self.host.list(key.pid);
            }
            let place = self.user_place(key.pid, key.address, sum.first);
            self.add_at(place, sample);
        }
        self.add_kernel_samples(false);
        self.host.spaces.advance(end);
        self.host.spaces.forget_exited(end, clock::now(), process::is_alive);
        self.release();
    }

    fn unnamed(&mut self, path: &str, why: &str, offset: u64) -> Place {
        let object = self.builder.object(Object {
            path: path.into(),
            why_unnamed: why.into(),
            ..Object::default()
        });
        Place { object, function: None, offset }
    }

    fn add_at(&mut self, Place { object, function, offset }: Place, sample: Sample) {
        self.builder.add_sample(Sample { object, function, offset, ..sample });
        if let Some(function) = function {
            *self.heat.entry((sample.event, function)).or_default() += sample.period;
        }
    }

    fn add_kernel_samples(&mut self, wait: bool) {
        if self.kernel.is_none() && !self.in_kernel.is_empty() {
            self.loading_kernel.get_or_insert_with(|| std::thread::spawn(Kernel::load));
            let loaded = self.loading_kernel.take_if(|loading| wait || loading.is_finished());
            self.kernel = loaded.map(|thread| {
                Sampled::new(thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
            });
        }
        while let Some(kernel) = &mut self.kernel
            && let Some((address, sample)) = self.in_kernel.pop()
        {
            let place = kernel.place(&mut self.builder, address).unwrap_or_else(|| Place {
                object: self.builder.object(kernel.code.object(address).0),
                function: None,
                offset: 0,
            });
            self.add_at(place, sample);
        }
    }

    fn user_place(&mut self, pid: u32, address: u64, first: u64) -> Place {
        let Some(mapping) = self.host.spaces.find(pid, address, first) else {
            let why = match pid {
                0 => "the process is outside the agent's pid namespace",
                _ => "the process's mappings changed or went before they could be read",
            };
            return self.unnamed("[unknown]", why, 0);
        };
        if !files::has_file(&mapping.region) {
            let offset = address - mapping.region.addresses.start;
            return self.unnamed(
                "[anonymous]",
                "the code has no file, as with a JIT compiler",
                offset,
            );
        }
        self.make_room();
        let offset = mapping.file_offset(address);
        let Some(binary) = self.files.get(pid, &mapping, &mut self.host) else {
            let path = names::from_bytes(files::plain_path(&mapping.region).as_os_str().as_bytes());
            return self.unnamed(
                &path,
                "the mapped file was gone, changed or out of reach",
                offset,
            );
        };
        let named = binary
            .code
            .address(FileOffset(offset))
            .and_then(|address| binary.place(&mut self.builder, address));
        named.unwrap_or_else(|| Place {
            object: self.builder.object(binary.code.object(0).0),
            function: None,
            offset,
        })
    }

    fn make_room(&mut self) {
        if self.files.is_full() {
            self.release();
        }
    }

    /// Lets go of the files of processes that have gone, so that their containers can be unmounted.
    fn release(&mut self) {
        for binary in self.files.release() {
            let chosen = self.choose(binary.functions());
            binary.describe(&mut self.builder, |function| chosen.contains(&function));
        }
    }

    fn choose(&self, candidates: impl Iterator<Item = u32>) -> HashSet<u32> {
        let functions = &self.builder.snapshot.functions;
        match self.detail {
            Detail::None => HashSet::new(),
            Detail::All => candidates.collect(),
            Detail::Hottest => {
                let with_code: Vec<_> = candidates
                    .filter(|index| !functions[*index as usize].code.is_empty())
                    .collect();
                let hottest = |event| {
                    let heats = with_code
                        .iter()
                        .filter_map(|&index| Some((self.heat.get(&(event, index))?, !index)));
                    heats.max().map(|(_, inverted)| !inverted)
                };
                (0..self.builder.snapshot.events.len() as u32).filter_map(hottest).collect()
            }
        }
    }

    pub fn finish(mut self) -> Builder {
        self.add_kernel_samples(true);
        let chosen = self.choose(0..self.builder.snapshot.functions.len() as u32);
        let is_chosen = |function| chosen.contains(&function);
        self.kernel.into_iter().for_each(|kernel| kernel.describe(&mut self.builder, is_chosen));
        self.files.drain().for_each(|binary| binary.describe(&mut self.builder, is_chosen));
        self.builder
    }
}
