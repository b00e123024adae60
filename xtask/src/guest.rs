//! Runs the end-to-end tests in QEMU, under software emulation.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::build::{Architecture, Programs};
use crate::release::Release;
use crate::{kernels, tools};

const TIME_LIMIT: &str = "30m";

pub struct Guest {
    pub kernel: &'static str,
    pub architecture: Architecture,
    /// `v2`, `fresh-v2`, `hybrid` or `v1`.
    pub cgroups: &'static str,
    pub cpus: u32,
}

/// What is tested on one architecture.
pub struct Build {
    pub programs: Programs,
    pub release: Release,
}

/// Makes `root/lib`, with what the programs of the `tests` package need.
pub fn copy_c_library(sh: &Shell, architecture: Architecture, root: &Path) -> Result<()> {
    let (libraries, loader) = match architecture {
        Architecture::Amd64 => ("/usr/lib/x86_64-linux-gnu", "ld-linux-x86-64.so.2"),
        Architecture::Arm64 => ("/usr/aarch64-linux-gnu/lib", "ld-linux-aarch64.so.1"),
    };
    sh.create_dir(root.join("lib"))?;
    for library in [loader, "libc.so.6", "libm.so.6", "libgcc_s.so.1"] {
        sh.copy_file(Path::new(libraries).join(library), root.join("lib"))?;
    }
    Ok(std::os::unix::fs::symlink("lib", root.join("lib64"))?)
}

impl Guest {
    /// Installs QEMU and fetches the kernel.
    pub fn prepare(&self, sh: &Shell) -> Result<()> {
        tools::apt(
            sh,
            &[
                if self.architecture == Architecture::Arm64 {
                    "qemu-system-arm"
                } else {
                    "qemu-system-x86"
                },
                "cpio",
            ],
        )?;
        kernels::fetch(sh, self.kernel, self.architecture).map(drop)
    }

    /// Returns whether the end-to-end tests passed.
    pub fn run(
        &self,
        sh: &Shell,
        name: &str,
        build: &Build,
        offers: &str,
        arguments: &[&str],
    ) -> Result<bool> {
        let kernel = kernels::fetch(sh, self.kernel, self.architecture)?;
        let work = sh.create_temp_dir()?;
        let initrd = work.path().join("initrd");
        sh.write_file(
            &initrd,
            self.files(sh, &work.path().join("root"), build, &kernel, arguments)?,
        )?;

        // The kernel passes the settings that it does not know to init, as its environment.
        let figures = sh.var("AGENT_TEST_FIGURES").map_or("", |_| "AGENT_TEST_FIGURES=1");
        let settings = format!(
            "CGROUPS={} AGENT_TEST_OFFERS={offers} AGENT_TEST_RECORDINGS=/recordings \
             AGENT_TEST_RELEASE=/release NO_COLOR=1 {figures}",
            self.cgroups
        );
        self.boot(sh, name, TIME_LIMIT, &settings, &["-initrd", &initrd.to_string_lossy()])
    }

    /// Returns whether the guest said that it passed. Each line of its console is printed after `name`.
    pub fn boot(
        &self,
        sh: &Shell,
        name: &str,
        time_limit: &str,
        settings: &str,
        options: &[&str],
    ) -> Result<bool> {
        let (machine, console) = match self.architecture {
            Architecture::Amd64 => ("qemu-system-x86_64 -machine q35 -cpu Nehalem", "ttyS0"),
            // Counting instructions gives it an exact PMU, and a clock of 4 ns and 4 cycles for each.
            Architecture::Arm64 => (
                "qemu-system-aarch64 -machine virt -cpu cortex-a57 -icount shift=2,sleep=off",
                "ttyAMA0",
            ),
        };
        let line = format!(
            "console={console} loglevel=1 panic=-1 cryptomgr.notests mitigations=off agent_test_guest {settings}"
        );
        let mut qemu = Command::new("timeout")
            .args(["--foreground", time_limit])
            .args(machine.split(' '))
            .args("-m 2G -nodefaults -nic none -display none -no-reboot -serial stdio".split(' '))
            // With a thread for each CPU, QEMU 7.2 can run stale code after the kernel patches itself.
            .args(["-accel", "tcg,thread=single"])
            .args(["-smp", &self.cpus.to_string(), "-append", &line, "-kernel"])
            .arg(kernels::fetch(sh, self.kernel, self.architecture)?.join("vmlinuz"))
            .args(options)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut passed = false;
        for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
            let line = String::from_utf8_lossy(line?.trim_ascii_end()).into_owned();
            println!("{name}: {line}");
            passed |= line == "guest: passed";
        }
        Ok(qemu.wait()?.success() && passed)
    }

    /// The guest's whole file system, as a cpio archive.
    fn files(
        &self,
        sh: &Shell,
        root: &Path,
        Build { programs, release }: &Build,
        kernel: &Path,
        arguments: &[&str],
    ) -> Result<Vec<u8>> {
        sh.create_dir(root.join("bin"))?;
        copy_c_library(sh, self.architecture, root)?;
        let recordings = sh.var("AGENT_TEST_RECORDINGS").unwrap_or("../shared/recordings".into());
        for recording in sh.read_dir(recordings).unwrap_or_default() {
            sh.create_dir(root.join("recordings"))?;
            sh.copy_file(recording, root.join("recordings"))?;
        }
        let _in_root = sh.push_dir(root);
        release.unpack(sh, &root.join("release"))?;
        sh.hard_link("release/bin/agent", "bin/agent")?;
        for (program, place) in [("workload", "bin"), ("guest-init", "init")] {
            sh.copy_file(programs.directory.join(program), place)?;
        }
        sh.copy_file(&programs.e2e, "bin/e2e")?;
        sh.copy_file(kernel.join("overlay.ko"), ".")?;
        sh.write_file("arguments", arguments.join("\n"))?;
        let names = cmd!(sh, "find .").read()?;
        Ok(cmd!(sh, "cpio --create --format=newc --owner=0:0 --quiet")
            .stdin(names)
            .output()?
            .stdout)
    }
}
