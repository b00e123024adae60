//! Finds the files that a perf.data refers to, and makes a snapshot of it.

mod chains;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};

use super::binary::Binary;
use super::code::{Code, End, Need, Sampled};
use super::contents::{Contents, Parts};
use super::kernel::Kernel;
use super::root::{self, Root};
use super::{Detail, debug, files, spans};
use crate::event::branches;
use crate::names;
use crate::snapshot::builder::Builder;
use crate::snapshot::perf_data::{Import, Point};
use crate::snapshot::{FileOffset, Object, Sample, Snapshot};

/// Files that are looked at in search of a build id.
const MOST_SEARCHED: usize = 100_000;

/// Where binaries are looked for.
struct Store {
    directory: PathBuf,
    root: Rc<Root>,
    is_symfs: bool,
    /// The files under `--symfs`, by build id.
    index: OnceCell<HashMap<Vec<u8>, PathBuf>>,
}

/// perf pads a build id with zeros to 20 bytes, and cuts a longer one.
fn padded(id: &[u8]) -> Vec<u8> {
    id.iter().copied().chain([0; 20]).take(20).collect()
}

fn build_id(contents: &Rc<Contents>) -> Option<Vec<u8>> {
    Some(padded(&debug::build_id(&Parts::new(contents).elf()?)))
}

impl Store {
    fn by_build_id(&self, id: &[u8]) -> Option<Rc<Contents>> {
        let (first, rest) = id.split_at_checked(1)?;
        let in_cache = std::env::home_dir()?.join(format!(
            ".debug/.build-id/{}/{}",
            hex::encode(first),
            hex::encode(rest)
        ));
        let searched = self
            .is_symfs
            .then(|| self.index.get_or_init(|| self.search()).get(&padded(id)).cloned())
            .flatten();
        let places =
            searched.into_iter().chain([in_cache.join("elf"), in_cache.join("vdso"), in_cache]);
        places
            .filter_map(|place| Contents::new(root::open_link(&place)?))
            .find(|found| build_id(found) == Some(padded(id)))
    }

    fn search(&self) -> HashMap<Vec<u8>, PathBuf> {
        let files = walkdir::WalkDir::new(&self.directory)
            .sort_by_file_name()
            .into_iter()
            .flatten()
            .take(MOST_SEARCHED);
        let has_code = |contents: &Rc<Contents>| {
            Parts::new(contents).elf().is_some_and(|elf| debug::has_code(&elf))
        };
        let with_id = |file: walkdir::DirEntry| {
            let contents = Contents::new(root::open_link(file.path())?).filter(has_code)?;
            Some((build_id(&contents)?, file.into_path()))
        };
        files.filter_map(with_id).collect()
    }

    /// An error says why there is no file.
    fn find(&self, path: &Path, id: Option<&[u8]>) -> Result<Rc<Contents>, &'static str> {
        let is_vdso = path == files::VDSO;
        let beside = path.file_name().map(Path::new).filter(|_| self.is_symfs);
        let by_path = [path]
            .into_iter()
            .chain(beside)
            .filter(|_| path.is_absolute())
            .filter_map(|path| self.root.open(path));
        let candidates: Vec<_> = by_path
            .chain(files::copy_own_vdso().filter(|_| is_vdso && id.is_some()))
            .filter_map(Contents::new)
            .collect();
        let Some(id) = id else { return candidates.into_iter().next().ok_or(NOT_FOUND) };
        let why = if candidates.is_empty() || is_vdso { NOT_FOUND } else { REFUSED };
        candidates
            .into_iter()
            .find(|found| build_id(found) == Some(padded(id)))
            .or_else(|| self.by_build_id(id))
            .ok_or(why)
    }
}

const NOT_FOUND: &str = "its file was not found; --symfs DIR says where to look";
const REFUSED: &str = "the file at its path has another build id, and was not used";

struct Resolver<'a> {
    import: &'a Import,
    store: Store,
    builder: Builder,
    /// By the index of the file: what was found, or the object that stands for it.
    files: HashMap<u32, Result<Sampled<Binary>, u32>>,
    /// The running kernel, until it is known whether it is the recorded one.
    running: Option<JoinHandle<Kernel>>,
    kernel: Option<Sampled<Kernel>>,
}

pub fn resolve(
    import: &Import,
    symfs: Option<&Path>,
    kernel: impl Into<Option<JoinHandle<Kernel>>>,
    detail: &Detail,
) -> Result<Snapshot> {
    let directory = symfs.unwrap_or(Path::new("/"));
    let root = Root::new(directory).filter(|_| directory.is_dir());
    let root =
        root.with_context(|| format!("--symfs {} is not a directory", directory.display()))?.into();
    let store = Store {
        directory: directory.into(),
        root,
        is_symfs: symfs.is_some(),
        index: OnceCell::new(),
    };
    let builder = Builder::new(import.heading.clone());
    let mut resolver = Resolver {
        import,
        store,
        builder,
        files: HashMap::new(),
        running: kernel.into(),
        kernel: None,
    };

    // In order, so that one recording always gives the same snapshot.
    let mut samples = Vec::from_iter(&import.profile.samples);
    samples.sort_unstable_by_key(|(key, _)| **key);
    for (&(event, cgroup, point), weight) in samples {
        let (cgroup, place) = (resolver.cgroup(cgroup), resolver.end(point, Need::Code).place);
        resolver.builder.add_sample(
            place,
            Sample { event, cgroup, hits: weight.hits, period: weight.period, ..Sample::default() },
        );
    }
    let mut all = Vec::from_iter(&import.profile.spans);
    all.sort_unstable_by_key(|(key, _)| **key);
    for (&((event, cgroup), from, to, shape), outcomes) in all {
        let (cgroup, ends) = (
            resolver.cgroup(cgroup),
            [resolver.end(from, spans::need(shape)), resolver.end(to, Need::Code)],
        );
        let implied = branches::only_kind(import.branch_types[event as usize]);
        spans::add(&mut resolver.builder, (event, cgroup), ends, shape, implied, *outcomes);
    }
    resolver.add_stacks();
    if import.profile.samples.is_empty() {
        resolver.builder.cgroup("/");
    }

    let Resolver { mut builder, files, kernel, .. } = resolver;
    let chosen = detail.choose(&builder, 0..builder.snapshot.functions.len() as u32);
    let mut files = Vec::from_iter(files);
    files.sort_unstable_by_key(|(index, _)| *index);
    files
        .into_iter()
        .filter_map(|(_, found)| found.ok())
        .for_each(|binary| binary.describe(&mut builder, &chosen));
    kernel.into_iter().for_each(|kernel| kernel.describe(&mut builder, &chosen));
    let snapshot = builder.finish();
    snapshot.validate().context("it is damaged")?;
    snapshot.check_work().context("it is past a limit")?;
    Ok(snapshot)
}

impl Resolver<'_> {
    fn cgroup(&mut self, id: Option<u64>) -> u32 {
        self.builder.cgroup(
            id.map_or("/", |id| self.import.cgroups.get(&id).map_or("/[unknown]", String::as_str)),
        )
    }

    fn end(&mut self, point: Point, need: Need) -> End {
        match point {
            Point::Unmapped(address) => End::unnamed(
                &mut self.builder,
                "[unknown]",
                "the recording has no mapping there",
                address,
            ),
            Point::Kernel(address) => self.in_kernel(address, need),
            Point::File(file, offset) => {
                if !self.files.contains_key(&file) {
                    let found = self.open(file);
                    self.files.insert(file, found);
                }
                match self.files.get_mut(&file) {
                    Some(Ok(binary)) => {
                        binary.at_offset(&mut self.builder, FileOffset(offset), need)
                    }
                    missing => End::in_object(
                        missing.and_then(|it| it.as_ref().err().copied()).unwrap_or(0),
                        offset,
                    ),
                }
            }
        }
    }

    fn open(&mut self, file: u32) -> Result<Sampled<Binary>, u32> {
        let (recorded, own_id) = &self.import.profile.files[file as usize];
        let id = own_id.as_ref().or(self.import.build_ids.get(recorded.as_os_str().as_bytes()));
        let id = id.map(Vec::as_slice).filter(|id| id.iter().any(|byte| *byte != 0));
        let path = files::plain_path(recorded);
        let name = names::from_bytes(path.as_os_str().as_bytes());
        let found = self.store.find(path, id);
        match found {
            Ok(_) if id.is_none() => self.builder.snapshot.notes.push(format!("{name} is unverified: it was matched by path, as the recording has no build id for it")),
            Err(REFUSED) => self.builder.snapshot.notes.push(format!("{name}: {REFUSED}")),
            _ => {}
        }
        found
            .map(|contents| {
                Sampled::new(Binary::new(contents, path.into(), self.store.root.clone()))
            })
            .map_err(|why| {
                self.builder.object(Object {
                    path: name,
                    build_id: id.unwrap_or_default().into(),
                    why_unnamed: why.into(),
                    ..Object::default()
                })
            })
    }

    /// The running kernel's symbols serve if it is the same build, at the same addresses.
    fn if_recorded(&self, running: JoinHandle<Kernel>) -> Option<Kernel> {
        let Import { heading, profile, build_ids, .. } = self.import;
        let notes = std::fs::read("/sys/kernel/notes").unwrap_or_default();
        let is_same = match build_ids.get(&b"[kernel.kallsyms]"[..]).filter(|id| !id.is_empty()) {
            Some(id) => notes.windows(id.len()).any(|window| window == id),
            None => rustix::system::uname().release().to_string_lossy() == heading.kernel,
        };
        let start = profile.kernel_start.filter(|_| is_same)?;
        running
            .join()
            .ok()
            .filter(|kernel| kernel.object(start).1 == start || kernel.start(start) == Some(start))
    }

    fn in_kernel(&mut self, address: u64, need: Need) -> End {
        if let Some(running) = self.running.take() {
            self.kernel = self.if_recorded(running).map(Sampled::new);
        }
        let profile = &self.import.profile;
        match &mut self.kernel {
            Some(kernel) => kernel.in_kernel(&mut self.builder, address, need),
            None => {
                let why = "its symbols are known only to root, on the same host, until it reboots";
                let object = Object {
                    path: "[kernel]".into(),
                    why_unnamed: why.into(),
                    is_kernel: true,
                    ..Object::default()
                };
                End::in_object(
                    self.builder.object(object),
                    address.wrapping_sub(profile.kernel_start.unwrap_or(0) & !0xfff),
                )
            }
        }
    }
}
