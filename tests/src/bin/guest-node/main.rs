//! Tests `deploy/` in a guest whose first process is systemd: the unit, and then the DaemonSet on a
//! Kubernetes node. xtask/src/node.rs makes the guest, and annotates the snapshot that this leaves.

mod cluster;
mod daemonset;
mod steps;
mod unit;

use std::fs::{self, File};

use agent_tests::rig::Feature;
use anyhow::{Result, ensure};
use rustix::system::{RebootCommand, finit_module, reboot};

fn run_tests() -> Result<()> {
    for module in ["/overlay.ko", "/veth.ko"] {
        finit_module(File::open(module)?, c"", 0)?;
    }
    unit::test()?;
    cluster::start()?;
    daemonset::test().inspect_err(|_| cluster::describe())
}

fn print_logs() -> Result<()> {
    for entry in fs::read_dir("/var/log")? {
        let path = entry?.path();
        let Ok(log) = fs::read_to_string(&path) else { continue };
        println!("--- the end of {}", path.display());
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(25)..].iter().for_each(|line| println!("{line:.400}"));
    }
    Ok(())
}

fn main() -> Result<()> {
    ensure!(Feature::Guest.is_present(), "this takes over the machine, and runs only in a guest");
    // It is the program of each pod's sandbox too.
    while std::env::args().nth(1).is_some_and(|mode| mode == "pause") {
        std::thread::park();
    }
    match run_tests() {
        Ok(()) => println!("guest: passed"),
        Err(error) => {
            print_logs()?;
            println!("guest: {error:#}");
        }
    }
    rustix::fs::sync();
    rustix::termios::tcdrain(std::io::stdout())?;
    Ok(reboot(RebootCommand::Restart)?)
}
