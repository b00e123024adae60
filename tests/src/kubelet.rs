//! The names that a kubelet leaves in its log folders.

use std::fs;

use crate::Scratch;

/// It shows as the directory for `--pod-logs`. As on a node with no pods yet, that starts empty.
#[derive(Default)]
pub struct Logs(Scratch);

pub fn uid(number: usize) -> String {
    format!("{number:08x}-7c1e-4d0a-9b52-3f6e8a1d4c70")
}

pub fn container_id(number: usize) -> String {
    format!("{number:08x}").repeat(8)
}

impl Logs {
    /// `pod` is `NAMESPACE/NAME`.
    pub fn add_pod(&self, pod: &str, uid: &str) {
        fs::create_dir_all(format!("{self}/pods/{}_{uid}", pod.replace('/', "_"))).unwrap();
    }

    pub fn add_container(&self, pod: &str, container: &str, id: &str) {
        let (namespace, name) = pod.split_once('/').unwrap();
        fs::create_dir_all(format!("{self}/containers")).unwrap();
        let link = format!("{self}/containers/{name}_{namespace}_{container}-{id}.log");
        std::os::unix::fs::symlink("/nowhere/0.log", link).unwrap();
    }

    pub fn clear(&self) {
        for folder in ["pods", "containers"] {
            fs::remove_dir_all(format!("{self}/{folder}")).unwrap();
        }
    }
}

impl std::fmt::Display for Logs {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}
