//! The pages that were read last. Names and unwind rules come as many small reads that lie close together.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use foldhash::HashMap;

use super::request::Answer;

pub const PAGE: usize = 4096;
const MOST_PAGES: usize = 256;

#[derive(Default)]
pub struct Pages {
    /// By the file's number and the offset.
    kept: RefCell<HashMap<(u64, u64), Arc<Answer>>>,
    files: Cell<u64>,
}

impl Pages {
    /// A number that no other file has had.
    pub fn number_file(&self) -> u64 {
        self.files.replace(self.files.get() + 1)
    }

    pub fn get(
        &self,
        key: (u64, u64),
        read: impl FnOnce() -> Option<Answer>,
    ) -> Option<Arc<Answer>> {
        let mut kept = self.kept.borrow_mut();
        if !kept.contains_key(&key) {
            if kept.len() >= MOST_PAGES {
                kept.clear();
            }
            kept.insert(key, read()?.into());
        }
        kept.get(&key).cloned()
    }

    pub fn clear(&self) {
        self.kept.take();
    }
}
