//! The licences of all that is linked into a release.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::build::Architecture;

const PREAMBLE: &str = "\
The libraries in this binary, and after them the texts of their licences. NOTICE.md says what the
licences of inferno and glibc ask for.

Rust's standard library: MIT OR Apache-2.0
libgcc: GPL-3.0-or-later WITH GCC-exception-3.1
";

pub fn text(sh: &Shell, architecture: Architecture) -> Result<String> {
    let triple = architecture.triple();
    let tree = "tree --locked --package=agent --edges=normal,no-proc-macro --prefix=none";
    let linked = cmd!(sh, "cargo").args(tree.split(' ')).args(["--target", triple]).read()?;
    let metadata =
        cmd!(sh, "cargo metadata --locked --format-version=1 --filter-platform {triple}");
    let metadata: Value = serde_json::from_str(&metadata.read()?)?;

    let glibc = match architecture {
        Architecture::Amd64 => "libc6",
        Architecture::Arm64 => "libc6-arm64-cross",
    };
    let version = cmd!(sh, "dpkg-query --show --showformat '${Version} ' {glibc}").read()?;
    let version = version.split(' ').next().unwrap_or_default();
    let mut text = format!("{PREAMBLE}glibc {version}: LGPL-2.1-or-later\n");
    // Each text, with the libraries that have it.
    let mut users: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for file in ["/usr/share/doc/libc6/copyright", "/usr/share/common-licenses/LGPL-2.1"] {
        users.insert(sh.read_file(file)?, vec!["glibc".into()]);
    }
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let field =
            |key: &str| package[key].as_str().with_context(|| format!("no {key} in {package}"));
        let name = format!("{} v{}", field("name")?, field("version")?);
        let is_linked = linked.lines().any(|line| line.trim_end_matches(" (*)") == name);
        if !is_linked {
            continue;
        }
        text += &format!("{name}: {}\n", field("license")?);
        // Deeper down are those of the C libraries that a crate brings.
        let directory = Path::new(field("manifest_path")?).with_file_name("");
        let named = "( -iname licen[sc]e* -o -iname copying* -o -iname notice* )".split(' ');
        let files = cmd!(sh, "find {directory} -maxdepth 2 -type f {named...}").read()?;
        for file in files.lines() {
            let licence = String::from_utf8_lossy(&sh.read_binary_file(file)?).trim().to_owned();
            users.entry(licence).or_default().push(name.clone());
        }
    }
    for (licence, names) in users {
        text += &format!("\n{:=<80}\n{}\n\n{licence}\n", "", names.join("\n"));
    }
    Ok(text)
}
