//! `--pid` and `--exclude-pid`.

use std::collections::BTreeSet;

use agent_common::settings::{Settings, pid_rule};
use anyhow::{Context, Result, ensure};

use crate::sys::clock;
use crate::sys::maps::Map;

#[derive(Clone, Debug, Default)]
pub enum Pids {
    #[default]
    All,
    Only(BTreeSet<u32>),
    Except(BTreeSet<u32>),
}

/// The id of a thread stands for its process.
fn processes(ids: &[u32]) -> Result<BTreeSet<u32>> {
    let process = |id: &u32| {
        let status = std::fs::read(format!("/proc/{id}/status")).unwrap_or_default();
        let tgid = String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
        tgid.with_context(|| format!("there is no process {id} in the agent's pid namespace"))
    };
    ids.iter().map(process).collect()
}

impl Pids {
    pub fn new(included: &[u32], excluded: &[u32]) -> Result<Self> {
        let (included, excluded) = (processes(included)?, processes(excluded)?);
        if included.is_empty() {
            return Ok(if excluded.is_empty() { Self::All } else { Self::Except(excluded) });
        }
        ensure!(
            !included.is_subset(&excluded),
            "--exclude-pid leaves none of the processes of --pid"
        );
        Ok(Self::Only(&included - &excluded))
    }

    pub(super) fn map(&self, settings: &mut Settings) -> Result<Map> {
        let (rule, pids) = match self {
            Self::All => (pid_rule::UNUSED, &BTreeSet::new()),
            Self::Only(pids) => (pid_rule::ONLY, pids),
            Self::Except(pids) => (pid_rule::EXCEPT, pids),
        };
        settings.pid_rule = rule;
        let map = Map::hash("PIDS", size_of::<u32>(), size_of::<u64>(), pids.len())?;
        pids.iter().try_for_each(|pid| map.insert(*pid, clock::now()))?;
        Ok(map)
    }
}
