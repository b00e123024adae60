//! The processes of the host, kept up to date from the kernel's records.

use super::files::{Binding, Processes};
use super::handle::Handle;
use super::process;
use super::records::{Change, FileId, RecordSource};
use super::spaces::Spaces;
use crate::sys::clock;

pub struct Host<R> {
    pub records: R,
    pub spaces: Spaces<Binding>,
}

impl<R: RecordSource> Host<R> {
    pub fn catch_up(&mut self) {
        self.records.take().into_iter().for_each(|record| self.spaces.add(record));
    }

    /// Learns the mappings that a process made before the trace.
    pub fn list(&mut self, pid: u32) {
        let listed_at = clock::now();
        if let Some(regions) = process::regions(pid) {
            self.catch_up();
            self.spaces.add_listing(pid, regions, listed_at);
        }
    }
}

impl<R: RecordSource> Processes for Host<R> {
    fn parent(&self, pid: u32) -> Option<u32> {
        self.spaces.parent(pid)
    }

    fn identify(&mut self, file: &Handle) -> Option<FileId> {
        let before = clock::now();
        let own = file.provoke_mapping_record()?;
        let mut id = None;
        for record in self.records.take() {
            match &record.change {
                Change::Map(region)
                    if (record.pid, region.addresses.start) == own && record.time >= before =>
                {
                    id = Some(region.file)
                }
                _ => self.spaces.add(record),
            }
        }
        id
    }
}
