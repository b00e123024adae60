//! One page that holds a whole snapshot.

use std::io::Write;

use anyhow::Result;

use crate::snapshot::Snapshot;

pub fn write(_out: &mut dyn Write, _snapshot: &Snapshot) -> Result<()> {
    anyhow::bail!("not built yet")
}
