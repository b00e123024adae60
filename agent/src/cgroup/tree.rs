//! The path of each cgroup id: scanned once, then kept up from the kernel's notices.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_common::{CgroupId, Owner};
use foldhash::{HashMap, HashSet};

use super::selection::Subtree;
use super::{is_within, join, parent};
use crate::names;

/// How long a removed cgroup keeps its name. Its last tasks are still exiting when it goes.
const AFTERLIFE: Duration = Duration::from_secs(5);

pub struct Tree {
    subtrees: Vec<Subtree>,
    tops: HashMap<String, usize>,
    /// The selected cgroups, and their ancestors, under which a top may be made again.
    paths: HashMap<CgroupId, Arc<str>>,
    removed: VecDeque<(Instant, CgroupId)>,
    appeared: Vec<Arc<str>>,
}

impl Tree {
    pub fn new(subtrees: &[Subtree]) -> Self {
        Self {
            subtrees: subtrees.to_vec(),
            tops: subtrees.iter().map(|subtree| subtree.path.clone()).zip(0..).collect(),
            paths: HashMap::default(),
            removed: VecDeque::new(),
            appeared: Vec::new(),
        }
    }

    /// Learns every cgroup that exists. Returns the index and id of each subtree's top.
    pub fn scan(&mut self) -> Vec<(usize, CgroupId)> {
        // Those that it does not find went while notices were being lost.
        let (mut tops, mut unseen) = (Vec::new(), HashSet::from_iter(self.paths.keys().copied()));
        self.removed.iter().for_each(|(_, id)| _ = unseen.remove(id));
        for (index, Subtree { directory, path }) in self.subtrees.clone().into_iter().enumerate() {
            let Ok(top) = fs::metadata(&directory) else { continue };
            tops.push((index, CgroupId(top.ino())));
            let ancestors = std::iter::successors(parent(&path), |path| parent(path));
            for (path, directory) in ancestors.zip(directory.ancestors().skip(1)) {
                if let Some(ancestor) =
                    fs::metadata(directory).ok().filter(|other| other.dev() == top.dev())
                {
                    unseen.remove(&CgroupId(ancestor.ino()));
                    self.paths.insert(CgroupId(ancestor.ino()), path.into());
                }
            }
            let mut unvisited = vec![(CgroupId(top.ino()), directory, path)];
            while let Some((id, directory, path)) = unvisited.pop() {
                // A directory has two links and one for each child, which spares most of the listing.
                if fs::metadata(&directory).is_ok_and(|directory| directory.nlink() != 2) {
                    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
                    for child in
                        entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    {
                        let name = names::from_bytes(child.file_name().as_bytes());
                        unvisited.push((CgroupId(child.ino()), child.path(), join(&path, &name)));
                    }
                }
                unseen.remove(&id);
                self.add_selected(id, path.into());
            }
        }
        unseen.into_iter().for_each(|id| self.removed(id));
        tops
    }

    fn add_selected(&mut self, id: CgroupId, path: Arc<str>) {
        if self.paths.insert(id, path.clone()).as_ref() != Some(&path) {
            self.appeared.push(path);
        }
    }

    fn is_selected(&self, path: &str) -> bool {
        std::iter::successors(Some(path), |path| parent(path))
            .any(|path| self.tops.contains_key(path))
    }

    /// A cgroup was made or renamed. If it is a subtree's top, returns the subtree's index.
    pub fn named(&mut self, id: CgroupId, parent: CgroupId, name: &[u8]) -> Option<usize> {
        let path: Arc<str> = join(self.paths.get(&parent)?, &names::from_bytes(name)).into();
        match self.paths.get(&id).cloned() {
            Some(old) if old == path => return None,
            Some(old) if self.is_selected(&old) => self.rename(&old, &path),
            _ if self.is_selected(&path) => self.add_selected(id, path.clone()),
            _ if self.subtrees.iter().any(|subtree| is_within(&subtree.path, &path)) => {
                self.paths.insert(id, path.clone());
            }
            _ => {}
        }
        self.tops.get(&*path).copied()
    }

    fn rename(&mut self, old: &str, new: &str) {
        for path in self.paths.values_mut().filter(|path| is_within(path, old)) {
            *path = format!("{new}{}", &path[old.len()..]).into();
            self.appeared.push(path.clone());
        }
        if let Some(&index) = self.tops.get(old) {
            self.tops.insert(new.into(), index);
        }
    }

    pub fn removed(&mut self, id: CgroupId) {
        if self.paths.contains_key(&id) {
            self.removed.push_back((Instant::now(), id));
        }
    }

    /// Forgets the cgroups that went long enough ago to have nothing left in any table.
    pub fn forget_removed(&mut self) {
        while let Some((_, id)) = self.removed.pop_front_if(|(when, _)| when.elapsed() > AFTERLIFE)
        {
            self.paths.remove(&id);
        }
        if self.paths.len() * 8 < self.paths.capacity() {
            self.paths.shrink_to_fit();
            self.removed.shrink_to_fit();
        }
    }

    /// The selected cgroups that were first seen since the last call.
    pub fn take_appeared(&mut self) -> Vec<Arc<str>> {
        std::mem::take(&mut self.appeared)
    }

    /// The selected cgroups that exist.
    pub fn live(&self) -> impl Iterator<Item = &Arc<str>> {
        let removed: HashSet<_> = self.removed.iter().map(|(_, id)| id).collect();
        let live = self
            .paths
            .iter()
            .filter(move |(id, path)| !removed.contains(id) && self.is_selected(path));
        live.map(|(_, path)| path)
    }

    /// A cgroup whose name was missed still counts towards its subtree.
    pub fn path(&self, owner: Owner) -> Arc<str> {
        let unknown = || join(&self.subtrees[owner.subtree as usize - 1].path, "[unknown]").into();
        self.paths.get(&owner.cgroup).cloned().unwrap_or_else(unknown)
    }
}
