//! From the paths that a user gave to the subtrees that are traced.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use agent_common::limits;
use anyhow::{Error, Result, anyhow, bail, ensure};

use super::hierarchy::{self, Hierarchy};
use super::pods::{self, Pods};
use crate::names;

/// A selected cgroup with its descendants.
#[derive(Clone, Debug)]
pub struct Subtree {
    pub directory: PathBuf,
    pub path: String,
}

#[derive(Clone, Debug)]
pub struct Selection {
    pub hierarchy: Hierarchy,
    /// None of them is inside another.
    pub subtrees: Vec<Subtree>,
    /// The directory of the first cgroup that the user named.
    pub first_named: Option<PathBuf>,
    /// Where the names of pods are found.
    pub pod_logs: PathBuf,
}

impl fmt::Display for Selection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.subtrees[..] {
            [only] => names::printable(&only.path).fmt(formatter),
            several => write!(formatter, "{} cgroups", several.len()),
        }
    }
}

impl Selection {
    /// The cgroups at `paths`, and those of the `pods` that are given as `NAMESPACE/NAME`.
    pub fn with_pods(paths: &[PathBuf], pods: &[String], pod_logs: &Path) -> Result<Self> {
        let mut paths = paths.to_vec();
        if !pods.is_empty() {
            let (host, known) = (Self::new(&[])?.hierarchy, Pods::read(pod_logs));
            paths.extend(known.directories(&host, pods)?);
        }
        Ok(Self { pod_logs: pod_logs.into(), ..Self::new(&paths)? })
    }

    /// With no paths, the whole of the default hierarchy.
    pub fn new(paths: &[PathBuf]) -> Result<Self> {
        let mounts = hierarchy::mounted()?;
        let mut usable: Vec<_> = mounts.iter().filter(|mount| mount.can_be_traced()).collect();
        usable.sort_by_key(|mount| mount.is_v1());
        let Some(&default) = usable.first() else {
            bail!(
                "neither cgroup v2 nor the perf_event controller of cgroup v1 is mounted; \
                 in a container, mount the host's /sys/fs/cgroup"
            );
        };
        let found = paths.iter().map(|path| locate_list(path, &mounts, &usable));
        let found = found.collect::<Result<Vec<_>>>()?.concat();
        let Some((hierarchy, first)) = found.first() else {
            return Self::of(default, None, vec![subtree(default, &default.mount_point)]);
        };
        if let Some((_, other)) = found.iter().find(|(other, _)| other.number != hierarchy.number) {
            bail!(
                "{} and {} are in different hierarchies; trace one at a time",
                first.display(),
                other.display()
            );
        }
        let subtrees = found.iter().map(|(mount, directory)| subtree(mount, directory)).collect();
        Self::of(hierarchy, Some(first.clone()), subtrees)
    }

    /// The same hierarchy, with one cgroup selected.
    pub fn only(&self, directory: &Path) -> Result<Self> {
        let subtrees = vec![subtree(&self.hierarchy, directory)];
        let only = Self::of(&self.hierarchy, Some(directory.into()), subtrees)?;
        Ok(Self { pod_logs: self.pod_logs.clone(), ..only })
    }

    fn of(
        hierarchy: &Hierarchy,
        first_named: Option<PathBuf>,
        mut subtrees: Vec<Subtree>,
    ) -> Result<Self> {
        subtrees.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
        subtrees.dedup_by(|later, kept| super::is_within(&later.path, &kept.path));
        for Subtree { path, .. } in &subtrees {
            let most = limits::SELECTION_DEPTH - 1;
            ensure!(
                path.matches('/').count() <= most,
                "{path} is more than {most} levels deep; name an ancestor"
            );
        }
        Ok(Self {
            hierarchy: hierarchy.clone(),
            subtrees,
            first_named,
            pod_logs: pods::DEFAULT_LOGS.into(),
        })
    }
}

fn subtree(hierarchy: &Hierarchy, directory: &Path) -> Subtree {
    Subtree { directory: directory.into(), path: hierarchy.path_of(directory) }
}

/// The mount that holds `directory`, if that is a cgroup.
fn mount_of<'a>(directory: &Path, mounts: &'a [Hierarchy]) -> Option<(&'a Hierarchy, PathBuf)> {
    let directory = directory
        .canonicalize()
        .ok()
        .filter(|directory| directory.join("cgroup.procs").exists())?;
    let holders = mounts.iter().filter(|mount| directory.starts_with(&mount.mount_point));
    Some((holders.max_by_key(|mount| mount.mount_point.as_os_str().len())?, directory))
}

/// A variable cannot be repeated, so commas part paths. They are also found in names, which come first.
fn locate_list<'a>(
    given: &Path,
    mounts: &'a [Hierarchy],
    usable: &[&Hierarchy],
) -> Result<Vec<(&'a Hierarchy, PathBuf)>> {
    locate(given, mounts, usable).map(|found| vec![found]).or_else(|error| {
        let parts = given.as_os_str().as_bytes().split(|byte| *byte == b',');
        let parts = parts.map(|part| locate(OsStr::from_bytes(part).as_ref(), mounts, usable));
        let parts: Vec<_> = parts.collect();
        if parts[0].is_ok() { parts.into_iter().collect() } else { Err(error) }
    })
}

fn locate<'a>(
    given: &Path,
    mounts: &'a [Hierarchy],
    usable: &[&Hierarchy],
) -> Result<(&'a Hierarchy, PathBuf)> {
    // A pasted line of /proc/PID/cgroup will do, and so will a path with blanks around it.
    let tidy = given.as_os_str().as_bytes().trim_ascii();
    let tidy = Path::new(OsStr::from_bytes(tidy.strip_prefix(b"0::").unwrap_or(tidy)));
    ensure!(
        !tidy.as_os_str().is_empty(),
        "the cgroup's path is empty; `--cgroup /` selects the whole host"
    );
    let mut places = [given, tidy].into_iter().flat_map(|path| {
        [path.to_owned()]
            .into_iter()
            .chain(usable.iter().map(move |mount| mount.directory_of(path)))
    });
    let Some((mount, directory)) = places.find_map(|place| mount_of(&place, mounts)) else {
        return Err(not_found(tidy, usable[0]));
    };
    if !mount.can_be_traced() {
        let path = mount.path_of(&directory);
        let twins = usable.iter().rev().map(|other| other.directory_of(Path::new(&path)));
        let right =
            twins.clone().find(|twin| twin.exists()).or(twins.clone().next()).unwrap_or_default();
        bail!(
            "{} is in the cgroup v1 hierarchy '{}', which has no perf_event controller; use {}",
            directory.display(),
            mount.controllers.join(","),
            right.display()
        );
    }
    Ok((mount, directory))
}

fn not_found(given: &Path, default: &Hierarchy) -> Error {
    let root = default.mount_point.display();
    if given.exists() {
        let what = if given.is_dir() { "a directory" } else { "a file" };
        return anyhow!(
            "{} is {what} but not a cgroup; cgroups are the directories under {root}",
            given.display()
        );
    }
    let inside =
        given.strip_prefix(&default.mount_point).or_else(|_| given.strip_prefix("/sys/fs/cgroup"));
    let meant = default.directory_of(inside.unwrap_or(given));
    let missing =
        meant.ancestors().take_while(|ancestor| !ancestor.exists()).last().unwrap_or(&meant);
    let entries =
        missing.parent().and_then(|parent| parent.read_dir().ok()).into_iter().flatten().flatten();
    let siblings = entries.filter(|entry| entry.path().is_dir());
    let siblings = siblings.map(|entry| names::from_bytes(entry.file_name().as_bytes()));
    let hint = if meant.is_dir() && meant.starts_with(&default.mount_point) {
        format!("; did you mean {}?", meant.display())
    } else {
        names::suggestion(&missing.file_name().unwrap_or_default().to_string_lossy(), siblings)
    };
    anyhow!(
        "there is no cgroup {}; cgroups are the directories under {root}{hint}",
        given.display()
    )
}
