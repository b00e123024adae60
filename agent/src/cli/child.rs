//! The command that `trace` runs.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process};
use tokio::time::timeout;

use super::privilege;
use crate::cgroup::temporary::Temporary;
use crate::sys::spawn;

/// How long a command has to end by itself once it has been told to.
const GRACE: Duration = Duration::from_secs(5);

pub struct Child(tokio::process::Child);

fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

impl Child {
    /// With `quiet`, what it writes to standard output goes to standard error.
    pub fn spawn(
        words: &[OsString],
        cgroup: &Temporary,
        limits: Vec<(Resource, Rlimit)>,
        quiet: bool,
    ) -> Result<Self> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        if quiet {
            command.stdout(io::stderr());
        }
        let user = privilege::sudo_user();
        if let Some(account) =
            user.as_ref().and_then(|user| uzers::get_user_by_uid(user.uid.as_raw()))
        {
            let home = uzers::os::unix::UserExt::home_dir(&account);
            command.env("HOME", home).env("USER", account.name()).env("LOGNAME", account.name());
        }
        spawn::prepare(&mut command, cgroup.open_procs()?.into(), limits, user);
        let child = tokio::process::Command::from(command).spawn();
        Ok(Self(child.with_context(|| format!("cannot run {}", words[0].display()))?))
    }

    /// Returns the exit status as a shell gives it.
    pub async fn wait(&mut self) -> Result<u8> {
        Ok(code(self.0.wait().await?))
    }

    /// Passes on a signal, as perf does. A command that outlasts it is left running.
    pub async fn end(&mut self, signal: Signal) -> Result<Option<u8>> {
        // A terminal sends its Ctrl-C to the command too, and a second one means more to many.
        let head_start = Duration::from_millis(if signal == Signal::INT { 500 } else { 0 });
        if let Ok(status) = timeout(head_start, self.wait()).await {
            return status.map(Some);
        }
        let pid = self
            .0
            .id()
            .and_then(|pid| Pid::from_raw(pid as i32))
            .context("the command has no pid")?;
        kill_process(pid, Signal::TERM)?;
        let status = timeout(GRACE, self.wait()).await.ok().transpose()?;
        if status.is_none() {
            super::say(&format!(
                "the command, process {pid}, did not end on SIGTERM and is left running"
            ));
        }
        Ok(status)
    }
}
