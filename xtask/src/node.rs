//! A guest with systemd and a Kubernetes node, in which tests/src/bin/guest-node tries `deploy/`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, TempDir, cmd};

use crate::build::Architecture::Amd64;
use crate::debian::Archive;
use crate::guest::{self, Build, Guest};
use crate::{image, kernels, tools};

const KUBERNETES: &str = "1.34.3";
/// One CPU is the quickest, as the emulator has one thread.
const GUEST: Guest = Guest { kernel: "6.1", architecture: Amd64, cgroups: "v2", cpus: 1 };
/// Each step in the guest has a limit of its own, and explains itself there.
const TIME_LIMIT: &str = "60m";
const FIXTURES: &str = "tests/fixtures/node";

const FROM_CONDA: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"];
/// These are not installed, since they would displace a Docker on the host.
const UNPACKED: [(&str, &[&str]); 3] = [
    ("containerd", &["bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr"]),
    ("runc", &["sbin/runc"]),
    ("containernetworking-plugins", &["lib/cni/loopback", "lib/cni/ptp", "lib/cni/host-local"]),
];
const PACKAGES: [&str; 5] = ["e2fsprogs", "iproute2", "libseccomp2", "openssl", "systemd"];
const FROM_HOST: [&str; 7] = [
    "/lib/systemd/systemd",
    "/bin/systemctl",
    "/usr/bin/systemd-analyze",
    "/usr/bin/timeout",
    "/bin/ip",
    "/bin/mount",
    "/bin/umount",
];

pub struct Node {
    work: TempDir,
}

/// The programs that the guest has in /usr/bin.
fn programs(sh: &Shell, build: &Build) -> Result<Vec<PathBuf>> {
    tools::apt(sh, &PACKAGES)?;
    let mut programs = Vec::from(FROM_HOST.map(PathBuf::from));
    programs.extend(["guest-node", "workload"].map(|name| build.programs.directory.join(name)));

    let [server, node, client] =
        ["server", "node", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
    let packages = ["--no-deps", "etcd", &server, &node, &client];
    let conda = tools::conda(sh, &format!("kubernetes-{KUBERNETES}"), &packages)?;
    programs.extend(FROM_CONDA.map(|name| conda.join("bin").join(name)));

    let tree = tools::cached(sh, "container-runtime", |tree| {
        let archive = Archive::open(sh, "bookworm", Amd64.debian_name())?;
        UNPACKED.iter().try_for_each(|(package, _)| archive.unpack(package, tree))
    })?;
    programs.extend(UNPACKED.iter().flat_map(|it| it.1).map(|file| tree.join("usr").join(file)));
    Ok(programs)
}

/// Copies a program to `root/usr/bin`, and its libraries to where they are on the host.
fn copy_program(sh: &Shell, program: &Path, root: &Path) -> Result<()> {
    sh.copy_file(program, root.join("usr/bin"))?;
    let libraries = cmd!(sh, "ldd {program}").ignore_status().ignore_stderr().read()?;
    for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
        let place = root.join(&library[1..]);
        sh.create_dir(place.with_file_name(""))?;
        sh.copy_file(library, place)?;
    }
    Ok(())
}

fn workload_image(sh: &Shell, build: &Build, archive: &Path) -> Result<()> {
    let context = sh.create_temp_dir()?;
    guest::copy_c_library(sh, Amd64, context.path())?;
    let bin = sh.create_dir(context.path().join("bin"))?;
    for name in ["guest-node", "workload"] {
        sh.copy_file(build.programs.directory.join(name), &bin)?;
    }
    let recipe = format!("{FIXTURES}/Containerfile");
    image::build(sh, &recipe, context.path(), Amd64, "localhost/workload:1", archive)
}

impl Node {
    /// Makes the guest's disk. None of Kubernetes runs on the host.
    pub fn prepare(sh: &Shell, build: &Build) -> Result<Self> {
        GUEST.prepare(sh)?;
        let work = sh.create_temp_dir()?;
        let (root, disk) = (&work.path().join("root"), work.path().join("disk"));
        for directory in "dev proc root run sys tmp usr/bin var/lib var/log".split(' ') {
            sh.create_dir(root.join(directory))?;
        }
        std::os::unix::fs::symlink("../run", root.join("var/run"))?;
        programs(sh, build)?.iter().try_for_each(|program| copy_program(sh, program, root))?;
        let kernel = kernels::fetch(sh, GUEST.kernel, Amd64)?;
        kernels::MODULES.iter().try_for_each(|module| sh.copy_file(kernel.join(module), root))?;
        cmd!(sh, "cp --recursive {FIXTURES}/etc deploy {root}").quiet().run()?;
        build.release.unpack(sh, &root.join("usr/local"))?;
        sh.copy_file(image::of_agent(sh, &build.release)?, root.join("agent.tar"))?;
        workload_image(sh, build, &root.join("workload.tar"))?;

        let _at_keys = sh.push_dir(root.join("etc/kubernetes"));
        cmd!(sh, "openssl ecparam -name prime256v1 -genkey -noout -out tls.key").quiet().run()?;
        let names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1,IP:192.0.2.1".split(' ');
        cmd!(sh, "openssl req -x509 -key tls.key -out tls.crt {names...}").quiet().run()?;
        cmd!(sh, "/sbin/mke2fs -q -t ext4 -O ^has_journal -d {root} {disk} 3G").read()?;
        sh.remove_path(root)?;
        Ok(Self { work })
    }

    /// Returns whether the guest passed, and the snapshot that it left can be annotated here.
    pub fn run(&self, sh: &Shell, name: &str, build: &Build) -> Result<bool> {
        let _in_work = sh.push_dir(self.work.path());
        // Debian's cloud kernels have NVMe built in, so this needs no initramfs.
        let disk = self.work.path().join("disk");
        let drive = format!("file={},format=raw,if=none,id=root,cache=unsafe", disk.display());
        let mut options = vec!["-drive", &drive, "-device", "nvme,drive=root,serial=root"];
        // While it works, the guest's clock counts instructions. On the wall's clock, a busy host
        // makes requests time out, and their repeats keep the cluster from ever starting.
        options.extend(["-icount", "shift=1"]);
        // As on many hardened nodes there is no IPv6, which the manifest's address must survive.
        let settings = "root=/dev/nvme0n1 rw rootwait ipv6.disable=1 nvme_core.io_timeout=255 \
            init=/usr/bin/systemd systemd.unit=test.service systemd.show_status=error";
        if !GUEST.boot(sh, name, TIME_LIMIT, settings, &options)? {
            return Ok(false);
        }
        cmd!(sh, "/sbin/debugfs -R 'dump /web.snapshot web.snapshot' disk")
            .ignore_stderr()
            .read()?;
        let agent = build.programs.directory.join("agent");
        let annotation = cmd!(sh, "{agent} annotate --format json web.snapshot").read()?;
        let passed = has_the_loop(&serde_json::from_str(&annotation)?)?;
        match passed {
            true => println!("{name}: the deleted pod's hot loop is annotated outside the guest"),
            false => println!("{name}: the snapshot lacks the hot loop: {annotation:.4000}"),
        }
        Ok(passed)
    }
}

/// The workload spends its time in `spin`, on a `dec` and a `jne`.
fn has_the_loop(annotation: &Value) -> Result<bool> {
    let hottest = &annotation["symbols"][0];
    let instructions = hottest["instructions"].as_array().context("nothing is annotated")?;
    let in_loop = instructions.iter().filter(|instruction| {
        let text = instruction["text"].as_str().unwrap_or_default();
        text.starts_with("dec") || text.starts_with("jne")
    });
    let share: f64 = in_loop.filter_map(|it| it["percent"]["global_hits"].as_f64()).sum();
    Ok(hottest["symbol"] == "spin" && hottest["hits"].as_u64() >= Some(20) && share > 50.0)
}
