//! Container images, as archives that Docker, Podman, skopeo and containerd all load.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::Shell;

use crate::build::Architecture;
use crate::release::{Release, VERSION};
use crate::tools;

/// buildah needs neither a daemon nor a registry. It keeps its own files in a store for this one build.
pub fn build(
    sh: &Shell,
    recipe: &str,
    context: &Path,
    architecture: Architecture,
    name: &str,
    archive: &Path,
) -> Result<()> {
    tools::apt(sh, &["buildah"])?;
    let work = sh.create_temp_dir()?;
    let store = work.path().join("store").display().to_string();
    let built = tools::as_root(sh, &[], "buildah")
        .args([format!("--root={store}/root"), format!("--runroot={store}/run")])
        .args("--storage-driver=vfs build --quiet --isolation=chroot --timestamp=0".split(' '))
        .args(["--arch", architecture.debian_name(), "--file", recipe, "--tag"])
        .arg(format!("docker-archive:{store}/image.tar:{name}"))
        .arg(context)
        .read()
        .and_then(|_| sh.copy_file(format!("{store}/image.tar"), archive));
    tools::as_root(sh, &[], "rm").args(["-rf", &store]).quiet().run()?;
    Ok(built?)
}

/// Returns the archive, which is beside the release's.
pub fn of_agent(sh: &Shell, release: &Release) -> Result<PathBuf> {
    let Release { architecture, archive } = release;
    let image =
        archive.with_file_name(format!("agent-{VERSION}-image-{}.tar", architecture.debian_name()));
    let context = sh.create_temp_dir()?;
    release.unpack(sh, context.path())?;
    let name = format!("localhost/agent:{VERSION}");
    build(sh, "deploy/Containerfile", context.path(), *architecture, &name, &image)?;
    Ok(image)
}
