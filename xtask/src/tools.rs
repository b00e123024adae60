//! Installs what the other tasks need. Downloads and built tools stay in the user's cache folder.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Cmd, Shell, cmd};

const RUST: &str = "1.95.0";
const BPF_LINKER: &str = "0.13.0";
/// The LLVM of the Rust release above.
pub const LLVM_BIN: &str = "/usr/lib/llvm-22/bin";
const HOST_PACKAGES: &[&str] = &[
    "g++",
    "libc6-dbg",
    "linux-perf",
    "redis-server",
    "redis-tools",
    "bpftrace",
    "autofdo",
    "bolt-22",
    "llvm-22",
    "chromium",
    "chromium-driver",
    "fonts-dejavu-core",
    "tmux",
    "prometheus",
    "python3",
    "xz-utils",
    "dwz",
];

/// The cache entry `name`, which `make` fills the first time. An interrupted `make` is run again.
pub fn cached(sh: &Shell, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set")?;
    let entry = cache.join("agent-xtask").join(name);
    let done = entry.join(".complete");
    if !done.exists() {
        sh.remove_path(&entry)?;
        sh.create_dir(entry.parent().expect("the entry is in the cache"))?;
        make(&entry).with_context(|| format!("cannot set up {name}"))?;
        sh.write_file(&done, "")?;
    }
    Ok(entry)
}

/// A command that runs as root, through sudo if need be, with `variables` set.
pub fn as_root<'a>(sh: &'a Shell, variables: &[String], program: impl AsRef<OsStr>) -> Cmd<'a> {
    if rustix::process::geteuid().is_root() {
        cmd!(sh, "env {variables...} {program}")
    } else {
        cmd!(sh, "sudo env {variables...} {program}")
    }
}

/// Installs those of the Debian packages that are missing.
pub fn apt(sh: &Shell, packages: &[&str]) -> Result<()> {
    let installed = |package: &&str| {
        let status = cmd!(sh, "dpkg-query --show --showformat '${db:Status-Status}' {package}");
        status.quiet().ignore_stderr().read().is_ok_and(|status| status == "installed")
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    // The last two keep systemd and sysvinit from starting a package's service.
    let variables =
        ["DEBIAN_FRONTEND=noninteractive", "SYSTEMD_OFFLINE=1", "RUNLEVEL=1"].map(String::from);
    let apt_get = || as_root(sh, &variables, "apt-get").arg("-qq");
    apt_get()
        .arg("update")
        .run()
        .and_then(|()| {
            apt_get().args(["install", "--yes", "--no-install-recommends"]).args(&missing).run()
        })
        .with_context(|| format!("cannot install the Debian packages {}", missing.join(", ")))?;
    // Nor is it to start at the next boot.
    for service in missing.iter().filter(|name| Path::new("/etc/init.d").join(name).exists()) {
        as_root(sh, &variables, "update-rc.d").args([service, "disable"]).run()?;
    }
    Ok(())
}

/// Where a program is on `PATH`.
pub fn find(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|path| path.join(name)).find(|path| path.exists())
}

/// The cache entry `name`, with packages of conda-forge in it.
pub fn conda(sh: &Shell, name: &str, arguments: &[&str]) -> Result<PathBuf> {
    cached(sh, name, |prefix| {
        ensure!(
            find("micromamba").is_some(),
            "it comes from conda-forge: install micromamba (https://mamba.readthedocs.io), \
             put it on PATH, and run this again"
        );
        Ok(cmd!(sh, "micromamba create -y -q -p {prefix} -c conda-forge {arguments...}").run()?)
    })
}

/// Installs what the tests and the benchmarks run on the host. Returns the variables that they need.
pub fn for_host(sh: &Shell) -> Result<Vec<String>> {
    let mut packages = HOST_PACKAGES.to_vec();
    // Many have these from another source.
    for (program, package) in [("node", "nodejs"), ("javac", "default-jdk-headless")] {
        packages.extend(find(program).is_none().then_some(package));
    }
    apt(sh, &packages)?;
    let more = conda(sh, "test-tools", &["go-nocgo", "python=3.12"])?.join("bin");
    // At the end, it hides nothing of the system's.
    let _path = sh.push_env("PATH", format!("{}:{}", sh.var("PATH")?, more.display()));
    Ok(toolchain_variables(sh))
}

/// The path of `bpf-linker`.
pub fn bpf_linker(sh: &Shell) -> Result<PathBuf> {
    apt(sh, &["llvm-22-dev"])?;
    let root = cached(sh, &format!("bpf-linker-{BPF_LINKER}"), |root| {
        let features = ["--no-default-features", "--features", "llvm-22"];
        Ok(cmd!(
            sh,
            "cargo install bpf-linker --version {BPF_LINKER} --locked {features...} --root {root}"
        )
        .env("PATH", format!("{LLVM_BIN}:{}", sh.var("PATH")?))
        .run()?)
    })?;
    Ok(root.join("bin/bpf-linker"))
}

/// `cargo`, able to build the standard library for another target.
pub fn cargo_with_std_source(sh: &Shell) -> Result<Cmd<'_>> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let cargo = cmd!(sh, "cargo").env("RUSTC_BOOTSTRAP", "1");
    let sysroot = cmd!(sh, "rustc --print sysroot").read()?;
    if Path::new(&sysroot).join(LIBRARY).exists() {
        return Ok(cargo);
    }
    // A copy in the cache leaves the toolchain as it is, and works where rustup cannot download.
    if find("micromamba").is_some() {
        let package = format!("rust-src={RUST}");
        let prefix = conda(sh, &format!("rust-src-{RUST}"), &["--no-deps", &package])?;
        return Ok(cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", prefix.join(LIBRARY)));
    }
    if cmd!(sh, "rustup component add rust-src").run().is_err() {
        bail!(
            "the source of Rust {RUST}'s standard library is missing: install rustup or micromamba"
        );
    }
    Ok(cargo)
}

/// What a command that [`as_root`] runs needs to find this user's Rust toolchain.
pub fn toolchain_variables(sh: &Shell) -> Vec<String> {
    let names = [
        "PATH",
        "CARGO_HOME",
        "RUSTUP_HOME",
        "RUSTUP_TOOLCHAIN",
        "AGENT_TEST_FIGURES",
        "AGENT_TEST_RECORDINGS",
    ];
    names.into_iter().filter_map(|name| Some(format!("{name}={}", sh.var(name).ok()?))).collect()
}
