//! The text of `doctor`.

use std::io::{self, Write};

use anstyle::AnsiColor;

use super::DIM;
use crate::doctor::{Check, Status};
use crate::names::printable;

pub fn write(out: &mut dyn Write, checks: &[Check]) -> io::Result<()> {
    for Check { name, status, detail, lost, remedy } in checks {
        let (word, colour) = match status {
            Status::Present => ("present", AnsiColor::Green),
            Status::Absent => ("absent", AnsiColor::Green),
            Status::Unknown => ("unknown", AnsiColor::Yellow),
        };
        let style = if lost.is_some() { AnsiColor::Red } else { colour }.on_default();
        writeln!(out, "{name:16}{style}{word:9}{style:#}{}", printable(detail))?;
        for (title, text) in [("lost", lost), ("remedy", remedy)] {
            text.iter()
                .try_for_each(|text| writeln!(out, "{:25}{DIM}{title}: {text}{DIM:#}", ""))?;
        }
    }
    Ok(())
}
