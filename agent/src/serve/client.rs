//! Asks a running daemon for what it has not saved yet.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::{CUT_TIMEOUT, STALL, history};
use crate::snapshot::{Snapshot, file};

/// `None` if no daemon is running.
pub fn connect(state_dir: &Path) -> Result<Option<UnixStream>> {
    let directory = match File::open(state_dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("there is no {}; give the --state-dir of `agent serve`", state_dir.display())
        }
        opened => opened,
    };
    match directory.and_then(|directory| UnixStream::connect(history::socket_path(&directory))) {
        Ok(stream) => Ok(Some(stream)),
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(None),
            ErrorKind::PermissionDenied => {
                bail!("only root may read the history in {}; use sudo", state_dir.display())
            }
            _ => Err(error).with_context(|| format!("cannot read {}", state_dir.display())),
        },
    }
}

/// The current interval up to this moment, or `None` if it has only just been saved.
pub fn unsaved(mut daemon: UnixStream) -> Result<Option<Snapshot>> {
    daemon.set_read_timeout(Some(CUT_TIMEOUT + STALL))?;
    // In HTTP/1.0 the body is all that follows the headers.
    daemon.write_all(b"GET /unsaved HTTP/1.0\r\n\r\n")?;
    let mut answer = BufReader::new(daemon);
    let headers =
        answer.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let headers: Vec<_> = headers.collect::<Result<_, _>>().context("it gave no answer")?;
    match headers.first().and_then(|status| status.split(' ').nth(1)) {
        Some("200") => file::read(answer).map(Some),
        Some("204") => Ok(None),
        Some(_) => bail!("{}", std::io::read_to_string(answer)?.trim()),
        None => bail!("it gave no answer"),
    }
}
