//! The release archive, which is laid out as a prefix such as /usr/local.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::build::{self, Architecture};
use crate::licences;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

const DOCUMENTS: [&str; 6] = [
    "README.md",
    "CHANGELOG.md",
    "NOTICE.md",
    "LICENSE-MIT",
    "LICENSE-APACHE",
    "agent-ebpf/LICENSE-GPL2",
];

pub struct Release {
    pub architecture: Architecture,
    pub archive: PathBuf,
}

impl Release {
    pub fn make(sh: &Shell, architecture: Architecture) -> Result<Self> {
        let agent = build::agent(sh, architecture)?;
        let native = match architecture {
            Architecture::HOST => agent.clone(),
            _ => build::agent(sh, Architecture::HOST)?,
        };
        let name = format!("agent-{VERSION}-linux-{}", architecture.debian_name());
        let work = sh.create_temp_dir()?;
        let prefix = work.path().join(&name);
        sh.copy_file(agent, sh.create_dir(prefix.join("bin"))?)?;
        sh.copy_file("deploy/agent.service", sh.create_dir(prefix.join("lib/systemd/system"))?)?;
        cmd!(sh, "{native} manual {prefix}/share").quiet().run()?;
        let documents = sh.create_dir(prefix.join("share/doc/agent"))?;
        DOCUMENTS.iter().try_for_each(|document| sh.copy_file(document, &documents))?;
        cmd!(sh, "cp --recursive docs {documents}").quiet().run()?;
        sh.write_file(documents.join("THIRD-PARTY.txt"), licences::text(sh, architecture)?)?;

        let file = format!("{name}.tar.gz");
        let dist = sh.create_dir(build::target(sh).join("dist"))?;
        let _in_dist = sh.push_dir(&dist);
        let work = work.path();
        let plain =
            ["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX"];
        cmd!(sh, "tar --create --gzip {plain...} --file {file} -C {work} {name}").quiet().run()?;
        sh.write_file(format!("{file}.sha256"), cmd!(sh, "sha256sum {file}").output()?.stdout)?;
        Ok(Self { architecture, archive: dist.join(file) })
    }

    /// As docs/install.md does it.
    pub fn unpack(&self, sh: &Shell, prefix: &Path) -> Result<()> {
        let archive = &self.archive;
        sh.create_dir(prefix)?;
        Ok(cmd!(sh, "tar -xf {archive} -C {prefix} --strip-components=1 --no-overwrite-dir")
            .quiet()
            .run()?)
    }
}
