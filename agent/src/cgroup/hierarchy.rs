//! Finds the mounted cgroup hierarchies.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroups};

use crate::names;

/// One mount of a hierarchy.
#[derive(Clone, Debug)]
pub struct Hierarchy {
    pub mount_point: PathBuf,
    /// Its number in `/proc/self/cgroup`. 0 is cgroup v2.
    pub number: u32,
    pub controllers: Vec<String>,
    /// The cgroup that is mounted, which in a container need not be the root.
    top: PathBuf,
    /// The agent's own cgroup.
    own: PathBuf,
}

/// Undoes the `\040` escapes of `mountinfo`.
pub fn unescape(text: &[u8]) -> PathBuf {
    let mut pieces = text.split(|byte| *byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        bytes.push(digits.iter().fold(0, |code: u8, digit| code << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

fn read_text(path: &str) -> Result<String> {
    let bytes =
        std::fs::read(path).with_context(|| format!("cannot read {path}; is /proc mounted?"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Every mount of a hierarchy, in the order in which they were made.
pub fn mounted() -> Result<Vec<Hierarchy>> {
    let memberships = ProcessCGroups::from_buf_read(read_text("/proc/self/cgroup")?.as_bytes())?.0;
    let hierarchy = |mount: MountInfo| {
        let membership =
            memberships.iter().find(|membership| match membership.controllers.first() {
                None => mount.fs_type == "cgroup2",
                Some(first) => {
                    let has = |(key, value): (&String, &Option<String>)| match value {
                        Some(value) => *first == format!("{key}={value}"),
                        None => first == key,
                    };
                    mount.fs_type == "cgroup" && mount.super_options.iter().any(has)
                }
            })?;
        // Seen from inside a cgroup namespace, a mount from outside it is at "/../..".
        let outside = mount.root.starts_with("/..");
        Some(Hierarchy {
            mount_point: unescape(mount.mount_point.as_os_str().as_bytes()),
            number: membership.hierarchy,
            controllers: membership.controllers.clone(),
            top: if outside { "/".into() } else { unescape(mount.root.as_bytes()) },
            own: if outside { "/".into() } else { membership.pathname.clone().into() },
        })
    };
    let mounts = read_text("/proc/self/mountinfo")?;
    Ok(mounts
        .lines()
        .filter_map(|line| MountInfo::from_line(line).ok())
        .filter_map(hierarchy)
        .collect())
}

impl Hierarchy {
    pub fn is_v1(&self) -> bool {
        self.number != 0
    }

    pub fn can_be_traced(&self) -> bool {
        !self.is_v1() || self.controllers.iter().any(|controller| controller == "perf_event")
    }

    /// The path in the hierarchy of a directory under the mount point.
    pub fn path_of(&self, directory: &Path) -> String {
        let inside = directory.strip_prefix(&self.mount_point).unwrap_or(directory);
        let path: PathBuf = self.top.components().chain(inside.components()).collect();
        names::from_bytes(path.as_os_str().as_bytes())
    }

    /// Where a path in the hierarchy is, or would be, under the mount point.
    pub fn directory_of(&self, path: &Path) -> PathBuf {
        let inside =
            path.strip_prefix(&self.top).or_else(|_| path.strip_prefix("/")).unwrap_or(path);
        self.mount_point.components().chain(inside.components()).collect()
    }

    /// The agent's own cgroup, or the top of the mount if that is out of sight.
    pub fn own_directory(&self) -> PathBuf {
        let own = self.directory_of(&self.own).canonicalize().ok();
        own.filter(|own| own.starts_with(&self.mount_point))
            .unwrap_or_else(|| self.mount_point.clone())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn mount_points_lose_their_escapes() {
        assert_eq!(super::unescape(br"/my\040cgroups\134x").to_str(), Some(r"/my cgroups\x"));
    }
}
