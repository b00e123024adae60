//! Guest kernels, unpacked from Debian's packages. Nothing is installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::build::Architecture;
use crate::tools;

/// The folder that has `vmlinuz` and `overlay.ko`.
pub fn fetch(sh: &Shell, version: &str, architecture: Architecture) -> Result<PathBuf> {
    let architecture = architecture.debian_name();
    let (release, package) = match version {
        "5.10" => ("bullseye", format!("linux-image-cloud-{architecture}")),
        "6.1" => ("bookworm", format!("linux-image-cloud-{architecture}")),
        "6.12" => ("bookworm-security", format!("linux-image-6.12-cloud-{architecture}")),
        _ => bail!("no Debian release is known to have Linux {version}"),
    };
    tools::cached(sh, &format!("linux-{version}-{architecture}"), |entry| {
        tools::apt(sh, &["debian-archive-keyring", "xz-utils"])?;
        let work = sh.create_temp_dir()?;
        download(sh, work.path(), release, architecture, &package)?;
        let find = |name: &str| {
            let tree = work.path().join("tree");
            anyhow::Ok(
                cmd!(sh, "find {tree} -name {name}")
                    .read()?
                    .lines()
                    .next()
                    .context(name.to_owned())?
                    .to_owned(),
            )
        };
        sh.create_dir(entry)?;
        sh.copy_file(find("vmlinuz-*")?, entry.join("vmlinuz"))?;
        let module = find("overlay.ko*")?;
        Ok(sh.write_file(
            entry.join("overlay.ko"),
            cmd!(sh, "xzcat --force {module}").output()?.stdout,
        )?)
    })
}

/// Unpacks the kernel that `package` stands for into `work/tree`, through package lists of its own.
fn download(
    sh: &Shell,
    work: &Path,
    release: &str,
    architecture: &str,
    package: &str,
) -> Result<()> {
    // The host's own mirror has the other releases too.
    let own = if release.ends_with("-security") { "bookworm-security " } else { "bookworm " };
    let sources =
        cmd!(sh, "apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)'")
            .read()?;
    let archive = sources
        .lines()
        .find_map(|line| line.strip_prefix(own))
        .with_context(|| format!("apt has no source for {own}"))?;
    let keyring = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]";
    sh.write_file(work.join("sources.list"), format!("deb {keyring} {archive} {release} main\n"))?;
    sh.write_file(work.join("status"), "")?;
    sh.create_dir(work.join("lists/partial"))?;
    let _in_work = sh.push_dir(work);
    let work = work.display();
    let options = &[
        format!("-oAPT::Architecture={architecture}"),
        format!("-oAPT::Architectures={architecture}"),
        format!("-oDir::Etc::SourceList={work}/sources.list"),
        format!("-oDir::State::Lists={work}/lists"),
        format!("-oDir::State::status={work}/status"),
        format!("-oDir::Cache={work}"),
        "-oDir::Etc::SourceParts=/dev/null".into(),
        "-oAPT::Sandbox::User=".into(),
    ];
    cmd!(sh, "apt-get -qq {options...} update").quiet().run()?;
    let dependencies =
        cmd!(sh, "apt-cache {options...} depends {package}").env("LC_ALL", "C").read()?;
    let kernel = dependencies
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: "))
        .context("no such package")?;
    eprintln!("downloading {kernel}");
    cmd!(sh, "apt-get -qq {options...} download {kernel}").quiet().run()?;
    let file = cmd!(sh, "find . -maxdepth 1 -name '*.deb'").read()?;
    Ok(cmd!(sh, "dpkg-deb --extract {file} tree").quiet().run()?)
}
