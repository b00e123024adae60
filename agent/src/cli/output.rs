//! Where results go.

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, Error, Result, ensure};
use clap::{Args, ValueEnum};
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::{NamedTempFile, TempPath};

use super::privilege;
use crate::analysis::profile;
use crate::render;
use crate::resolve::Detail;
use crate::snapshot::Snapshot;

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Args)]
pub struct FormatOption {
    /// Text for people, or JSON, which is complete
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: Format,
}

#[derive(Clone, Copy)]
pub enum Stream {
    Output,
    Error,
}

impl FormatOption {
    /// Writes one of the two forms. A reader that has left is not an error.
    pub fn print(
        &self,
        stream: Stream,
        text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
        json: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Reader> {
        let (colour, mut raw): (_, Box<dyn Write>) = match stream {
            Stream::Output => (AutoStream::choice(&io::stdout()), Box::new(io::stdout())),
            Stream::Error => (AutoStream::choice(&io::stderr()), Box::new(io::stderr())),
        };
        let written = match self.format {
            Format::Json => json(&mut raw),
            Format::Text => {
                let buffered: Box<dyn Write> = Box::new(BufWriter::with_capacity(1 << 16, raw));
                let colour =
                    if colour == ColorChoice::Never { colour } else { ColorChoice::AlwaysAnsi };
                let mut out = AutoStream::new(buffered, colour);
                text(&mut out).and_then(|()| out.flush())
            }
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Reader::Gone),
            written => written.map(|()| Reader::Present).context("cannot write the results"),
        }
    }
}

#[derive(Eq, PartialEq)]
pub enum Reader {
    Present,
    Gone,
}

#[derive(Args)]
pub struct Presentation {
    #[command(flatten)]
    pub format: FormatOption,
    /// How many rows or functions text shows
    #[arg(long, value_name = "N|all", default_value = "15", value_parser = parse_top)]
    pub top: usize,
}

pub fn parse_top(text: &str) -> Result<usize, std::num::ParseIntError> {
    if text.eq_ignore_ascii_case("all") {
        Ok(usize::MAX)
    } else {
        Ok(text.trim().parse::<std::num::NonZero<usize>>()?.get())
    }
}

impl Presentation {
    pub fn report_detail(&self) -> Detail {
        if self.format.format == Format::Json { Detail::None } else { Detail::Hottest }
    }

    pub fn report(&self, stream: Stream, snapshot: &Snapshot) -> Result<()> {
        profile::check_trees(snapshot).context("cannot report on the recording")?;
        let text = |out: &mut dyn Write| render::report::write(out, snapshot, self.top);
        self.format.print(stream, text, |out| render::json::report(out, snapshot)).map(drop)
    }
}

/// A place for a snapshot or an export, which has been found to be writable.
pub enum Destination {
    StandardOutput,
    /// A device or a pipe, which must not be replaced.
    Special(PathBuf, File),
    Regular(PathBuf),
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn name_beside<T>(
    path: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix(".agent-").make_in(directory_of(path), make)
}

/// A new file. Where the file system allows, it has no name, so that a kill leaves no part of it.
fn beside(path: &Path) -> io::Result<(File, Option<TempPath>)> {
    let mut options = File::options();
    options.write(true).mode(0o600);
    match options.clone().custom_flags(libc::O_TMPFILE).open(directory_of(path)) {
        Ok(file) if link_to(&file).exists() => Ok((file, None)),
        _ => name_beside(path, |name| options.create_new(true).open(name))
            .map(NamedTempFile::into_parts)
            .map(|(file, name)| (file, Some(name))),
    }
}

fn link_to(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Destination {
    pub fn new(path: &Path) -> Result<Self> {
        if path == "-" {
            return Ok(Self::StandardOutput);
        }
        let check = || {
            let path = match fs::metadata(path) {
                Ok(existing) if existing.is_file() => path.canonicalize()?,
                Ok(_) => {
                    return Ok(Self::Special(path.into(), File::options().write(true).open(path)?));
                }
                Err(_) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                    Err(io::ErrorKind::IsADirectory)?
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => path.into(),
                Err(error) => return Err(error),
            };
            beside(&path).map(|_| Self::Regular(path))
        };
        check().with_context(|| {
            format!(
                "cannot write to {}; give -o a file in a directory that can be written",
                path.display()
            )
        })
    }

    /// Refuses a terminal, which would act on what is not text.
    pub fn for_bytes(path: &Path) -> Result<Self> {
        ensure!(
            !(path == "-" && io::stdout().is_terminal()),
            "the result is binary: redirect standard output, or give -o a file"
        );
        Self::new(path)
    }

    /// A regular file is replaced whole or not at all. It belongs to the user who called `sudo`.
    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let fill = |raw: &mut dyn Write| {
            let mut out = BufWriter::with_capacity(1 << 16, raw);
            fill(&mut out)?;
            Ok(out.flush()?)
        };
        let (path, saved) = match self {
            Self::StandardOutput => (Path::new("standard output"), fill(&mut io::stdout())),
            Self::Special(path, special) => (path.as_path(), fill(&mut &*special)),
            Self::Regular(path) => (path.as_path(), replace(path, fill)),
        };
        match saved.as_ref().err().and_then(Error::downcast_ref).map(io::Error::kind) {
            Some(io::ErrorKind::BrokenPipe) => Ok(()),
            Some(_) => saved.with_context(|| format!("cannot save to {}", path.display())),
            None => saved,
        }
    }
}

fn replace(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let (temporary, name) = beside(path)?;
    fill(&mut &temporary)?;
    if let Some(user) = privilege::sudo_user() {
        // Some file systems have no owners to change, and the file is worth more.
        let _ = fchown(&temporary, Some(user.uid.as_raw()), Some(user.gid.as_raw()));
    }
    temporary.sync_all()?;
    let link =
        |name: &Path| Ok(linkat(CWD, link_to(&temporary), CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    let temporary = match name {
        Some(name) => name,
        None => name_beside(path, link)?.into_temp_path(),
    };
    temporary.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}
