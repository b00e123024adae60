//! Workloads that were not written for this project.

use std::process::Stdio;
use std::time::Duration;

use crate::cgroup::Cgroup;
use crate::workload::Process;
use crate::{Scratch, command, output};

/// redis-server on loopback.
pub struct Redis {
    pub port: u16,
    pub server: Process,
}

impl Redis {
    /// `prefix` goes before each command, as `taskset` would.
    pub fn start(cgroup: &Cgroup, prefix: &str) -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut server =
            command(&format!("{prefix} redis-server --bind 127.0.0.1 --port {port} --save ''"));
        let server = Process::spawn(cgroup.adopt(server.stdout(Stdio::null())));
        let mut tries =
            std::iter::repeat_with(|| std::thread::sleep(Duration::from_millis(10))).take(1000);
        assert!(
            tries.any(|()| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()),
            "redis did not start"
        );
        Self { port, server }
    }

    pub fn benchmark(&self, prefix: &str, options: &str) -> std::process::Command {
        command(&format!("{prefix} redis-benchmark -h 127.0.0.1 -p {} --csv {options}", self.port))
    }

    /// Keeps the server busy until the result is dropped, or for some minutes.
    pub fn load(&self, client: &Cgroup) -> Process {
        let mut load = self.benchmark("", "-t set -n 200000000 -r 100000 -P 16");
        let load = Process::spawn(client.adopt(load.stdout(Stdio::null())));
        std::thread::sleep(Duration::from_millis(500));
        load
    }
}

/// The command with which rustc spends several seconds on regex-syntax, a dependency of the tests.
pub fn rustc(scratch: &Scratch) -> String {
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    let metadata = output(&mut command(&format!(
        "cargo metadata --format-version 1 --manifest-path '{manifest}'"
    )));
    let metadata: serde_json::Value = serde_json::from_str(&metadata).unwrap();
    let package = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|package| package["name"] == "regex-syntax");
    let source = package.unwrap()["targets"][0]["src_path"].as_str().unwrap();
    let sysroot = output(&mut command("rustc --print sysroot"));
    format!(
        "'{}/bin/rustc' '{source}' --crate-type lib --edition 2021 --cfg 'feature=\"std\"' --cap-lints allow \
         -C opt-level=3 -C codegen-units=1 -g --out-dir {scratch}",
        sysroot.trim()
    )
}
