//! Builds the committed BPF objects, and checks that they match their sources.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
const OBJECTS: &str = "agent/bpf";
const DIGEST: &str = "agent/bpf/digest";

fn cargo<'a>(sh: &'a Shell, subcommand: &str, architecture: &str) -> Result<Cmd<'a>> {
    let linker = tools::bpf_linker(sh)?;
    let mut flags = vec![
        format!("--cfg=bpf_target_arch=\"{architecture}\""),
        format!("-Clinker={}", linker.display()),
        "-Clink-arg=--btf".into(),
        "-Ctarget-cpu=v3".into(),
        "-Zlocation-detail=none".into(),
    ];
    // BTF holds source paths. The last prefix that matches wins.
    let home = std::env::home_dir().unwrap_or_default();
    let cargo_home = sh.var_os("CARGO_HOME").map_or(home.join(".cargo"), PathBuf::from);
    let registries =
        sh.read_dir(cargo_home.join("registry/src"))?.into_iter().map(|path| (path, "crates"));
    for (path, short) in [(home, "~"), (sh.current_dir(), ".")].into_iter().chain(registries) {
        flags.push(format!("--remap-path-prefix={}={short}", path.display()));
    }
    Ok(tools::cargo_with_std_source(sh)?
        .args([subcommand, "--quiet", "--package=agent-ebpf", "--features=bpf", "--profile=bpf"])
        .args(["--target=bpfel-unknown-none", "-Zbuild-std=core", "--target-dir=target/ebpf"])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

pub fn build(sh: &Shell) -> Result<()> {
    sh.create_dir(OBJECTS)?;
    let objcopy = Path::new(tools::LLVM_BIN).join("llvm-objcopy");
    for architecture in ARCHITECTURES {
        cargo(sh, "build", architecture)?.run()?;
        let built = "target/ebpf/bpfel-unknown-none/bpf/agent-ebpf";
        cmd!(sh, "{objcopy} --strip-debug {built} {OBJECTS}/{architecture}.o").run()?;
        cmd!(sh, "chmod 644 {OBJECTS}/{architecture}.o").quiet().run()?;
    }
    Ok(sh.write_file(DIGEST, digest(sh)?)?)
}

pub fn lint(sh: &Shell) -> Result<()> {
    for architecture in ARCHITECTURES {
        cargo(sh, "clippy", architecture)?.args(["--", "-Dwarnings"]).run()?;
    }
    Ok(())
}

pub fn check_fresh(sh: &Shell) -> Result<()> {
    ensure!(
        sh.read_file(DIGEST)? == digest(sh)?,
        "the BPF objects in {OBJECTS} do not match their sources: run `cargo xtask build-ebpf`"
    );
    Ok(())
}

/// Covers the objects and all that they are made from. Builds on two machines need not be
/// identical, so the objects themselves cannot be compared.
fn digest(sh: &Shell) -> Result<String> {
    let mut files = vec![PathBuf::from("rust-toolchain.toml"), "xtask/src/bpf.rs".into()];
    files.extend(ARCHITECTURES.map(|architecture| format!("{OBJECTS}/{architecture}.o").into()));
    let sources =
        cmd!(sh, "find agent-common agent-ebpf -name '*.rs' -o -name Cargo.toml").read()?;
    files.extend(sources.lines().map(PathBuf::from));
    files.sort();
    let mut hash = Sha256::new();
    for file in files {
        hash.update(file.as_os_str().as_encoded_bytes());
        hash.update(Sha256::digest(sh.read_binary_file(&file)?));
    }
    let tree = "tree --package=agent-ebpf --target=bpfel-unknown-none --edges=normal,no-proc-macro";
    let libraries = cmd!(sh, "cargo").args(tree.split(' ')).arg("--prefix=none").read()?;
    for library in libraries.lines() {
        // A local package is followed by its path.
        hash.update(library.split(" (").next().unwrap_or(library));
    }
    Ok(format!("{:x}\n", hash.finalize()))
}
