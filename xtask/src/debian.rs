//! Unpacks Debian's packages for guests, through package lists of its own. Nothing is installed.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, TempDir, cmd};

use crate::tools;

pub struct Archive<'a> {
    sh: &'a Shell,
    lists: TempDir,
    options: Vec<String>,
}

impl<'a> Archive<'a> {
    pub fn open(sh: &'a Shell, release: &str, architecture: &str) -> Result<Self> {
        tools::apt(sh, &["debian-archive-keyring"])?;
        let lists = sh.create_temp_dir()?;
        let work = lists.path();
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
        sh.write_file(
            work.join("sources.list"),
            format!("deb {keyring} {archive} {release} main\n"),
        )?;
        sh.write_file(work.join("status"), "")?;
        sh.create_dir(work.join("lists/partial"))?;
        let work = work.display();
        let options = vec![
            format!("-oAPT::Architecture={architecture}"),
            format!("-oAPT::Architectures={architecture}"),
            format!("-oDir::Etc::SourceList={work}/sources.list"),
            format!("-oDir::State::Lists={work}/lists"),
            format!("-oDir::State::status={work}/status"),
            format!("-oDir::Cache={work}"),
            "-oDir::Etc::SourceParts=/dev/null".into(),
            "-oAPT::Sandbox::User=".into(),
        ];
        cmd!(sh, "apt-get -qq update").args(&options).quiet().run()?;
        Ok(Self { sh, lists, options })
    }

    pub fn first_dependency(&self, package: &str) -> Result<String> {
        let Self { sh, options, .. } = self;
        let all = cmd!(sh, "apt-cache {options...} depends {package}").env("LC_ALL", "C").read()?;
        let first = all.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(first.with_context(|| format!("there is no package {package}"))?.into())
    }

    pub fn unpack(&self, package: &str, tree: &Path) -> Result<()> {
        let Self { sh, options, lists } = self;
        let _in_lists = sh.push_dir(lists.path());
        eprintln!("downloading {package}");
        cmd!(sh, "apt-get -qq {options...} download {package}").quiet().run()?;
        let file = cmd!(sh, "find . -maxdepth 1 -name '*.deb'").read()?;
        cmd!(sh, "dpkg-deb --extract {file} {tree}").quiet().run()?;
        Ok(sh.remove_path(file)?)
    }
}
