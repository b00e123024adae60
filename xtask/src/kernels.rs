//! Guest kernels, unpacked from Debian's packages. Nothing is installed.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::build::Architecture;
use crate::debian::Archive;
use crate::tools;

pub const MODULES: [&str; 2] = ["overlay.ko", "veth.ko"];

/// The folder that has `vmlinuz` and the [`MODULES`].
pub fn fetch(sh: &Shell, version: &str, architecture: Architecture) -> Result<PathBuf> {
    let architecture = architecture.debian_name();
    let (release, package) = match version {
        "5.10" => ("bullseye", format!("linux-image-cloud-{architecture}")),
        "6.1" => ("bookworm", format!("linux-image-cloud-{architecture}")),
        "6.12" => ("bookworm-security", format!("linux-image-6.12-cloud-{architecture}")),
        _ => bail!("no Debian release is known to have Linux {version}"),
    };
    tools::cached(sh, &format!("kernel-{version}-{architecture}"), |entry| {
        tools::apt(sh, &["xz-utils"])?;
        let work = sh.create_temp_dir()?;
        let archive = Archive::open(sh, release, architecture)?;
        archive.unpack(&archive.first_dependency(&package)?, work.path())?;
        let find = |name: &str| {
            let tree = work.path();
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
        for name in MODULES {
            let module = find(&format!("{name}*"))?;
            sh.write_file(entry.join(name), cmd!(sh, "xzcat --force {module}").output()?.stdout)?;
        }
        Ok(())
    })
}
