//! Installs what the other tasks need. Downloads and built tools stay in the user's cache folder.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use xshell::{Cmd, Shell, cmd};

const RUST: &str = "1.95.0";
const BPF_LINKER: &str = "0.13.0";
/// The LLVM of the Rust release above.
pub const LLVM_BIN: &str = "/usr/lib/llvm-22/bin";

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
    let apt_get = || as_root(sh, &["DEBIAN_FRONTEND=noninteractive".into()], "apt-get").arg("-qq");
    apt_get()
        .arg("update")
        .run()
        .and_then(|()| {
            apt_get().args(["install", "--yes", "--no-install-recommends"]).args(&missing).run()
        })
        .with_context(|| format!("cannot install the Debian packages {}", missing.join(", ")))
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
    if cmd!(sh, "micromamba --version").quiet().ignore_stdout().run().is_ok() {
        let prefix = cached(sh, &format!("rust-src-{RUST}"), |prefix| {
            let package = format!("rust-src={RUST}");
            Ok(cmd!(sh, "micromamba create -y -q -p {prefix} -c conda-forge --no-deps {package}")
                .run()?)
        })?;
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
