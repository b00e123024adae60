//! The names of Kubernetes pods. A cgroup's path has ids, and the kubelet's logs tell their names.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use walkdir::WalkDir;

use super::hierarchy::Hierarchy;
use crate::names;
use crate::snapshot::{Pod, Snapshot};
use crate::sys::clock;

pub const DEFAULT_LOGS: &str = "/var/log";
/// The kubelet keeps the logs of a pod for longer than this, however short its life.
const POLL: Duration = Duration::from_millis(500);
/// A folder can change again within the grain of its time stamp, which is at most this.
const STAMP_GRAIN: Duration = Duration::from_secs(1);

/// The names by id, each with the time by [`clock::now`] at which it was last listed or used.
type Table<T> = HashMap<String, (T, u64)>;

#[derive(Default)]
struct Known {
    /// The namespace and the name.
    pods: Table<(String, String)>,
    containers: Table<String>,
    /// When the logs were last listed.
    listed: u64,
    /// The time stamps of the two folders then, unless one was too fresh to be trusted.
    stamps: Option<[Option<SystemTime>; 2]>,
}

pub struct Pods {
    folders: [PathBuf; 2],
    known: Mutex<Known>,
}

/// `NAMESPACE_POD_UID`. None of the three can have an underscore.
fn parse_pod_folder(name: &str) -> Option<(String, (String, String))> {
    let [namespace, pod, uid] = Vec::from_iter(name.split('_')).try_into().ok()?;
    Some((uid.into(), (namespace.into(), pod.into())))
}

/// `POD_NAMESPACE_CONTAINER-ID.log`
fn parse_container_link(name: &str) -> Option<(String, String)> {
    let (container, id) = name.strip_suffix(".log")?.splitn(3, '_').nth(2)?.rsplit_once('-')?;
    Some((id.into(), container.into()))
}

/// `podUID` with the cgroupfs driver, and `kubepods-[QOS-]podU_ID.slice` with systemd's.
fn pod_uid(name: &str) -> Option<String> {
    match name.strip_suffix(".slice") {
        Some(unit) => Some(unit.rsplit_once("-pod")?.1.replace('_', "-")),
        None => name.strip_prefix("pod").map(String::from),
    }
}

/// `[RUNTIME-]ID[.scope]`. CRI-O's monitor has the id too, but is no part of the container.
fn container_id(name: &str) -> Option<&str> {
    let id = name.trim_end_matches(".scope").rsplit('-').next();
    id.filter(|_| !name.starts_with("crio-conmon-"))
}

fn list<T>(folder: &Path, parse: fn(&str) -> Option<T>) -> Vec<T> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| parse(&names::from_bytes(entry.file_name().as_bytes()))).collect()
}

fn look_up<T: Clone>(table: &mut Table<T>, id: &str) -> Option<T> {
    let (name, used) = table.get_mut(id)?;
    *used = clock::now();
    Some(name.clone())
}

impl Pods {
    /// Has the names of the pods that exist now.
    pub fn read(logs: &Path) -> Self {
        let folders = ["pods", "containers"].map(|name| logs.join(name));
        let pods = Self { folders, known: Mutex::default() };
        pods.refresh();
        pods
    }

    /// Also learns later pods, while they live. A disk that hangs stops only its own thread.
    pub fn follow(logs: &Path) -> std::io::Result<Arc<Self>> {
        let pods = Arc::new(Self::read(logs));
        let weak = Arc::downgrade(&pods);
        std::thread::Builder::new().name("pods".into()).spawn(move || {
            while weak.upgrade().inspect(|pods| pods.refresh()).is_some() {
                std::thread::sleep(POLL);
            }
        })?;
        Ok(pods)
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn refresh(&self) {
        let stamps = self.folders.each_ref().map(|path| fs::metadata(path).ok()?.modified().ok());
        if self.known().stamps == Some(stamps) {
            return;
        }
        let is_fresh = |stamp: &SystemTime| stamp.elapsed().is_ok_and(|age| age < STAMP_GRAIN);
        let stamps = (!stamps.iter().flatten().any(is_fresh)).then_some(stamps);
        let pods = list(&self.folders[0], parse_pod_folder);
        let containers = list(&self.folders[1], parse_container_link);

        let mut known = self.known();
        let now = clock::now();
        (known.listed, known.stamps) = (now, stamps);
        known.pods.extend(pods.into_iter().map(|(uid, name)| (uid, (name, now))));
        known.containers.extend(containers.into_iter().map(|(id, name)| (id, (name, now))));
    }

    /// The outermost pod counts, since a container can give any names to the cgroups below it.
    pub fn of(&self, path: &str) -> Option<Pod> {
        // A containerd that does not use the kubelet's systemd driver makes `SLICE:RUNTIME:ID`.
        let mut steps = path[path.find("kubepods")?..].split('/').flat_map(|step| {
            let (first, last) = (step.split_once(':'), step.rsplit_once(':'));
            [first.map_or(step, |(slice, _)| slice)].into_iter().chain(last.map(|(_, id)| id))
        });
        let mut known = self.known();
        let (namespace, name) = steps.find_map(|step| look_up(&mut known.pods, &pod_uid(step)?))?;
        let container = steps.next().and_then(container_id);
        let container = container.and_then(|id| look_up(&mut known.containers, id));
        Some(Pod { namespace, name, container: container.unwrap_or_default() })
    }

    pub fn name(&self, snapshot: &mut Snapshot) {
        snapshot.cgroups.iter_mut().for_each(|cgroup| cgroup.pod = self.of(&cgroup.path));
    }

    /// The topmost cgroups of the pods that are given as `NAMESPACE/NAME`.
    pub fn directories(&self, hierarchy: &Hierarchy, wanted: &[String]) -> Result<Vec<PathBuf>> {
        let mut running = Vec::new();
        let walk = WalkDir::new(&hierarchy.mount_point).into_iter();
        let mut walk = walk.filter_entry(|entry| entry.file_type().is_dir());
        while let Some(entry) = walk.next() {
            let Ok(entry) = entry else { continue };
            if let Some(pod) = self.of(&hierarchy.path_of(entry.path())) {
                running.push((format!("{}/{}", pod.namespace, pod.name), entry.into_path()));
                walk.skip_current_dir();
            }
        }
        ensure!(
            !running.is_empty(),
            "no pod that {} names is running; --pod-logs moves that folder",
            self.folders[0].display()
        );
        let mut directories = Vec::new();
        for given in wanted {
            let parts = Vec::from_iter(given.split('/').map(str::trim).filter(|it| !it.is_empty()));
            let (given, before) = (parts.join("/"), directories.len());
            let found = running.iter().filter(|(name, _)| name.eq_ignore_ascii_case(&given));
            directories.extend(found.map(|(_, directory)| directory.clone()));
            ensure!(
                directories.len() > before,
                "there is no pod {given}{} on this node{}",
                if parts.len() == 2 { "" } else { " (expected NAMESPACE/NAME)" },
                names::suggestion(&given, running.iter().map(|(name, _)| name))
            );
        }
        Ok(directories)
    }

    /// Drops the names whose logs have gone, unless they were listed or used since `time`.
    pub fn forget(&self, time: u64) {
        let mut known = self.known();
        let time = time.min(known.listed);
        known.pods.retain(|_, (_, used)| *used >= time);
        known.containers.retain(|_, (_, used)| *used >= time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_lasts_as_long_as_its_logs_or_its_cgroup() {
        let logs = tempfile::tempdir().unwrap();
        let folder = |name: &str| logs.path().join(format!("pods/shop_{name}_{name}"));
        let names = ["listed", "running", "gone"];
        names.iter().for_each(|name| fs::create_dir_all(folder(name)).unwrap());
        let pods = Pods::read(logs.path());
        let is_known = |name| pods.of(&format!("/kubepods/pod{name}")).is_some();

        names[1..].iter().for_each(|name| fs::remove_dir(folder(name)).unwrap());
        pods.refresh();
        let cut = clock::now();
        assert!(is_known("running"));
        pods.forget(cut);
        assert_eq!(names.map(is_known), [true, true, false]);
    }
}
