//! The text of `list`, laid out as perf's.

use std::io::{self, Write};

use super::DIM;
use crate::event::listing::{Entry, Kind};
use crate::names::printable;

pub fn write(out: &mut dyn Write, events: &[Entry]) -> io::Result<()> {
    for Entry { name, aliases, kind, fields } in events {
        let names = aliases.iter().fold(name.clone(), |names, alias| format!("{names} OR {alias}"));
        let kind = match kind {
            Kind::Hardware => "Hardware",
            Kind::Software => "Software",
            Kind::Cache => "Hardware cache",
            Kind::Pmu => "Kernel PMU",
            Kind::Tracepoint => "Tracepoint",
        };
        writeln!(out, "  {:50} [{kind} event]", printable(&names))?;
        for field in fields.iter().flatten() {
            writeln!(
                out,
                "      {:24} {DIM}{}{DIM:#}",
                printable(&field.name),
                printable(&field.declared)
            )?;
        }
    }
    Ok(())
}
