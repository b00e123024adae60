//! The PMUs that sysfs describes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::Encoding;
use crate::names;

pub const DEVICES: &str = "/sys/bus/event_source/devices";

#[derive(Debug)]
pub struct Pmu {
    pub name: String,
    pub kind: u32,
    /// Set where the PMU belongs to one kind of core.
    pub cpus: Option<Vec<u32>>,
    /// Whether it counts for a whole socket, and so for no task in particular.
    pub uncore: bool,
    directory: PathBuf,
}

/// Reads the kernel's form of a list of numbers: `0-3,8`.
pub fn parse_ranges(text: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in text.trim().split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(numbers)
}

fn file_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// Every PMU in `devices`, by name.
pub fn discover(devices: &Path) -> Vec<Pmu> {
    let read = |name: String| {
        let directory = devices.join(&name);
        let kind = fs::read_to_string(directory.join("type")).ok()?.trim().parse().ok()?;
        let cpus =
            fs::read_to_string(directory.join("cpus")).ok().and_then(|cpus| parse_ranges(&cpus));
        let uncore = cpus.is_none() && directory.join("cpumask").exists();
        Some(Pmu { name, kind, cpus, uncore, directory })
    };
    file_names(devices).into_iter().filter_map(read).collect()
}

impl Pmu {
    /// Whether it is the PMU of the CPU's cores.
    pub fn is_core(&self) -> bool {
        self.name == "cpu" || self.cpus.is_some()
    }

    /// The events that it has names for.
    pub fn aliases(&self) -> Vec<String> {
        let mut names = file_names(&self.directory.join("events"));
        // NAME.scale, NAME.unit and the like describe NAME.
        names.retain(|name| !name.contains('.'));
        names
    }

    /// The terms that an alias stands for.
    pub fn alias(&self, name: &str) -> Option<String> {
        let name = self.aliases().into_iter().find(|alias| alias.eq_ignore_ascii_case(name))?;
        Some(fs::read_to_string(self.directory.join("events").join(name)).ok()?.trim().into())
    }

    pub fn encoding(&self) -> Encoding {
        Encoding { cpus: self.cpus.clone(), ..Encoding::new(self.kind, 0) }
    }

    /// Puts the value of a term into its bits. A term without a value means 1.
    pub fn set(&self, encoding: &mut Encoding, term: &str, value: Option<u64>) -> Result<()> {
        const WORDS: [&str; 4] = ["config", "config1", "config2", "config3"];
        let terms = file_names(&self.directory.join("format"));
        let format = match terms.iter().find(|known| known.eq_ignore_ascii_case(term)) {
            Some(term) => fs::read_to_string(self.directory.join("format").join(term))?,
            None if WORDS.contains(&term) => format!("{term}:0-63"),
            None => bail!(
                "the PMU {} has no term or event '{term}' (its terms: {}){}",
                self.name,
                terms.iter().map(String::as_str).chain(WORDS).collect::<Vec<_>>().join(", "),
                names::suggestion(term, self.aliases())
            ),
        };
        let (word, bits) = format
            .split_once(':')
            .and_then(|(word, bits)| {
                Some((WORDS.iter().position(|known| *known == word)?, parse_ranges(bits)?))
            })
            .filter(|(_, bits)| bits.iter().all(|bit| *bit < 64))
            .with_context(|| {
                format!("the format of the term '{term}' is not understood: {}", format.trim())
            })?;
        ensure!(value.is_some() || bits.len() == 1, "the term '{term}' needs a value");
        let value = value.unwrap_or(1);
        let fits = value.checked_shr(bits.len() as u32).unwrap_or(0) == 0;
        ensure!(fits, "{value:#x} does not fit in the {} bits of the term '{term}'", bits.len());
        for (from, to) in bits.into_iter().enumerate() {
            encoding.config[word] = encoding.config[word] & !(1 << to) | (value >> from & 1) << to;
        }
        Ok(())
    }
}
