//! Finds the very file that a process has mapped, and keeps it open while it is in use.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::binary::Binary;
use super::code::Sampled;
use super::contents::Contents;
use super::handle::Handle;
use super::process;
use super::reader::Reader;
use super::records::{FileId, Region};
use super::root::Root;
use super::spaces::Mapping;
use crate::sys::clock;

/// Files that are kept open. Each may bring a debug file and a root with it.
const MOST_OPEN: usize = 256;
/// A program that is run again and again is parsed once, if it is not idle for longer than this.
const LINGER: Duration = Duration::from_secs(1);
/// Roots in which to look for the files of a process that has gone.
const RECENT_ROOTS: usize = 16;
pub const VDSO: &str = "[vdso]";

/// A mapping's claim on an open file.
struct Lease(u64);

/// What is known of the file of one mapping.
#[derive(Default)]
pub struct Binding {
    lease: RefCell<Option<Rc<Lease>>>,
    /// The process through which it could not be found, and the reader's epoch then. A fork may still
    /// lead to it.
    failed_for: std::cell::Cell<(u32, u32)>,
}

/// What [`Files`] needs to know of the processes on the host.
pub trait Processes {
    fn parent(&self, pid: u32) -> Option<u32>;
    /// The id that the kernel gives `file` in its mapping records.
    fn identify(&mut self, file: &Handle) -> Option<FileId>;
}

struct Open {
    binary: Sampled<Binary>,
    lease: Rc<Lease>,
    used: Instant,
}

#[derive(Default)]
pub struct Files {
    pub reader: Rc<Reader>,
    open: HashMap<u64, Open>,
    by_id: HashMap<FileId, u64>,
    roots: VecDeque<Weak<Root>>,
    /// A mount namespace takes its mounts along when its last process ends, and with them debug files
    /// and sources. So it is held, by its root's id, until soon after a process in it was last alive.
    namespaces: HashMap<(u64, u64), (File, HashSet<u32>, Instant)>,
    opened: u64,
}

/// The path without the kernel's mark of a deleted file.
pub fn plain_path(path: &Path) -> &Path {
    let path = path.as_os_str().as_bytes();
    Path::new(OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)))
}

/// A 32-bit process has a vDSO of its own, which the agent cannot see.
pub fn has_file(region: &Region) -> bool {
    region.file.inode != 0 || (region.path == *VDSO && region.addresses.start >> 32 != 0)
}

pub fn copy_own_vdso() -> Option<Handle> {
    let vdso = process::regions(std::process::id())?
        .into_iter()
        .find(|region| region.path == *VDSO)?
        .addresses;
    let mut bytes = vec![0; (vdso.end - vdso.start) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, vdso.start).ok()?;
    Handle::in_memory(bytes.as_slice())
}

/// Whether a file may have been written to since it was mapped, which leaves its inode the same.
fn is_newer(contents: &Contents, mapping: &Mapping<Binding>, pid: u32) -> bool {
    let (Some(mapped), Some(now)) =
        (mapping.time, mapping.time.and_then(|_| contents.file.status()))
    else {
        return false;
    };
    // A time in the future is from another machine's clock, and tells nothing.
    let since = i128::from(clock::to_unix(mapped))..=i128::from(clock::to_unix(clock::now()));
    let only_moved = !since.contains(&now.modified) && (now.links == 0 || process::is_alive(pid));
    mapping.region.file.inode != 0 && since.contains(&now.changed) && !only_moved
}

impl Files {
    pub fn new(reader: Reader) -> Self {
        Self { reader: reader.into(), ..Self::default() }
    }

    pub fn get(
        &mut self,
        pid: u32,
        mapping: &Mapping<Binding>,
        host: &mut impl Processes,
    ) -> Option<&mut Sampled<Binary>> {
        let Binding { lease, failed_for } = &mapping.attached;
        let bound =
            lease.borrow().as_ref().map(|lease| lease.0).filter(|key| self.open.contains_key(key));
        let key = bound.or_else(|| {
            let attempt = (pid, self.reader.epoch());
            let key =
                (failed_for.get() != attempt).then(|| self.bind(pid, mapping, host)).flatten();
            failed_for.set(if key.is_some() { (0, 0) } else { attempt });
            key
        })?;
        let open = self.open.get_mut(&key)?;
        open.used = Instant::now();
        lease.replace(Some(open.lease.clone()));
        Some(&mut open.binary)
    }

    fn bind(
        &mut self,
        pid: u32,
        mapping: &Mapping<Binding>,
        host: &mut impl Processes,
    ) -> Option<u64> {
        let region = &mapping.region;
        // The vDSO's generation is there in a record, and missing in a listing.
        let id = if region.file.inode == 0 { FileId::default() } else { region.file };
        let known =
            self.by_id.get(&id).filter(|key| self.open[key].binary.code.contents.is_unchanged());
        let key = match known {
            Some(key) => *key,
            None => {
                let (file, root) = self.find(pid, region, host)?;
                let binary = Sampled::new(Binary::new(
                    Contents::new(file)?,
                    plain_path(&region.path).into(),
                    root,
                ));
                self.opened += 1;
                let open =
                    Open { binary, lease: Rc::new(Lease(self.opened)), used: Instant::now() };
                self.open.insert(self.opened, open);
                self.by_id.insert(id, self.opened);
                self.opened
            }
        };
        (!is_newer(&self.open[&key].binary.code.contents, mapping, pid)).then_some(key)
    }

    /// One handle for each root, however many processes have it.
    fn root(&mut self, directory: &Path) -> Option<Rc<Root>> {
        let root = Root::with_reader(directory, self.reader.clone())?;
        let known = self.roots.iter().filter_map(Weak::upgrade).find(|known| known.id == root.id);
        Some(known.unwrap_or_else(|| {
            let root = Rc::new(root);
            self.roots.push_front(Rc::downgrade(&root));
            root
        }))
    }

    /// The root of a process that has this directory in `/proc`.
    pub fn root_of(&mut self, pid: u32, directory: &Path) -> Option<Rc<Root>> {
        let root = self.root(&directory.join("root"))?;
        if let Some((_, pids, _)) = self.namespaces.get_mut(&root.id) {
            pids.insert(pid);
        } else if self.namespaces.len() < MOST_OPEN
            && let Ok(namespace) = File::open(directory.join("ns/mnt"))
        {
            self.namespaces.insert(root.id, (namespace, [pid].into(), Instant::now()));
        }
        Some(root)
    }

    fn find(
        &mut self,
        pid: u32,
        region: &Region,
        host: &mut impl Processes,
    ) -> Option<(Handle, Rc<Root>)> {
        let own_root = self.root(Path::new("/"))?;
        if region.file.inode == 0 {
            return Some((copy_own_vdso()?, own_root));
        }
        let lineage: Vec<_> =
            std::iter::successors(Some(pid), |pid| host.parent(*pid)).take(4).collect();
        let mut is_it = |file: &Handle| is_the_file(file, region.file, host);
        let (mut roots, refusals) = (Vec::new(), self.reader.refusals());
        for (pid, directory) in
            lineage.into_iter().filter_map(|pid| Some((pid, process::directory(pid)?)))
        {
            let Some(root) = self.root_of(pid, &directory) else { continue };
            // These links work after the file has been deleted or replaced.
            let range =
                format!("map_files/{:x}-{:x}", region.addresses.start, region.addresses.end);
            let mut linked = [&range, "exe"]
                .into_iter()
                .filter_map(|link| root.open_link(&directory.join(link)));
            if let Some(file) = linked.find(&mut is_it) {
                return Some((file, root));
            }
            // Its path would lead to the same file system, and cost the root its other paths.
            (self.reader.refusals() == refusals).then_some(())?;
            roots.push(root);
        }
        // Any root will do, since the file's identity is checked.
        roots.extend(
            self.roots.iter().filter_map(Weak::upgrade).take(RECENT_ROOTS).chain([own_root]),
        );
        roots
            .into_iter()
            .find_map(|root| Some((root.open(plain_path(&region.path)).filter(&mut is_it)?, root)))
    }

    /// Closes the files that no process needs, and then the least used if too many remain.
    pub fn release(&mut self) -> Vec<Sampled<Binary>> {
        let idle = |open: &Open| Rc::strong_count(&open.lease) == 1 && open.used.elapsed() > LINGER;
        // What was made of a file while it could not be read is wrong, so it is opened anew.
        self.reader.renew();
        let has_recovered = |open: &Open| {
            open.binary.code.contents.file.refused().is_some_and(|then| then != self.reader.epoch())
        };
        let done = self.open.extract_if(|_, open| idle(open) || has_recovered(open));
        let mut released: Vec<_> = done.map(|(_, open)| open.binary).collect();
        if self.is_full() {
            let mut by_age: Vec<_> =
                self.open.iter().map(|(key, open)| (open.used, *key)).collect();
            by_age.sort_unstable();
            let oldest =
                by_age.iter().take(MOST_OPEN / 4).filter_map(|(_, key)| self.open.remove(key));
            released.extend(oldest.map(|open| open.binary));
        }
        self.namespaces.retain(|_, (_, pids, alive)| {
            let is_in_use = !pids.is_empty();
            // One that is alive is enough. A sweep finds the rest.
            if !pids.iter().any(|pid| process::is_alive(*pid)) {
                pids.clear();
            }
            *alive = if is_in_use { Instant::now() } else { *alive };
            alive.elapsed() < 2 * LINGER
        });
        self.by_id.retain(|_, key| self.open.contains_key(key));
        self.roots.retain(|root| root.strong_count() > 0);
        released
    }

    /// Forgets the processes that have gone.
    pub fn sweep(&mut self) {
        for (_, pids, _) in self.namespaces.values_mut().filter(|(_, pids, _)| pids.len() > 1) {
            pids.retain(|pid| process::is_alive(*pid));
        }
    }

    /// Closes every file.
    pub fn release_all(&mut self) -> Vec<Sampled<Binary>> {
        self.by_id.clear();
        self.open.drain().map(|(_, open)| open.binary).collect()
    }

    pub fn is_full(&self) -> bool {
        self.open.len() >= MOST_OPEN
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Sampled<Binary>> {
        self.open.values_mut().map(|open| &mut open.binary)
    }
}

fn is_the_file(file: &Handle, wanted: FileId, host: &mut impl Processes) -> bool {
    if wanted.generation.is_some() {
        return host.identify(file) == Some(wanted);
    }
    // The id is from `/proc/PID/maps`, which on overlayfs agrees with `stat` in some kernels and
    // with mapping records in others. The mapping keeps its inode number from being reused.
    let by_stat = file.status().is_some_and(|found| {
        (found.device, found.inode)
            == (rustix::fs::makedev(wanted.device.0, wanted.device.1), wanted.inode)
    });
    by_stat
        || host.identify(file).is_some_and(|found| FileId { generation: None, ..found } == wanted)
}
