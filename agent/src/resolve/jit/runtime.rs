//! One run of a program, and the perf map that is its own.

use std::collections::HashMap;
use std::rc::Rc;

use super::map::{Entry, Map, NO_ROOM};
use crate::resolve::process::{self, Identity};
use crate::resolve::reader::Status;
use crate::resolve::root::Root;
use crate::snapshot::builder::Builder;
use crate::snapshot::{Function, Object, Place};
use crate::sys::clock;

/// A file's times come from a clock that lags by up to one tick of the kernel.
const TICK_NS: i64 = 10_000_000;
/// An open map counts as this many entries, which limits the descriptors too.
const OPEN_MAP: usize = 500;

pub const NO_MAP: &str = "the code has no file, as with a JIT compiler, and no perf map names it";

pub struct Runtime {
    pid: u32,
    identity: Identity,
    root: Rc<Root>,
    /// Its exec or fork, and its next exec or its exit.
    pub began: u64,
    pub ended: Option<u64>,
    /// Most processes never run generated code.
    pub generated: Option<Box<Generated>>,
}

#[derive(Default)]
pub struct Generated {
    map: Option<Map>,
    why_refused: Option<&'static str>,
    /// Whether the map has been looked at in this interval.
    pub is_current: bool,
    /// The start and the index in the snapshot, by line.
    pub functions: HashMap<Entry, Option<(u64, u32)>>,
    /// Addresses that had no name yet, each with its ticket.
    pub waiting: HashMap<u64, usize>,
}

impl Generated {
    /// Whether a later map would know better what is running now.
    pub fn is_dump(&self) -> bool {
        self.map.as_ref().is_some_and(|map| map.is_dump)
    }

    pub fn why_unnamed(&self) -> &'static str {
        self.why_refused.or_else(|| self.map.as_ref()?.why_dropped).unwrap_or(NO_MAP)
    }

    /// The function that has been at `address` since `first`, which is counted from 1970.
    pub fn place(&mut self, builder: &mut Builder, address: u64, first: i64) -> Option<Place> {
        let map = self.map.as_ref()?;
        let entry = map.find(address).filter(|entry| entry.since <= first)?;
        let (start, function) = (*self.functions.entry(entry).or_insert_with(|| {
            let (addresses, name) = map.describe(entry)?;
            let object = builder.object(Object { path: "[jit]".into(), ..Object::default() });
            // Its address would tell the process's layout. Without it, namesakes are one function.
            let why_no_code = "it was generated at run time".into();
            let index =
                builder.function(Function { object, name, why_no_code, ..Function::default() });
            let size = &mut builder.snapshot.functions[index as usize].size;
            *size = (addresses.end - addresses.start).max(*size);
            Some((addresses.start, index))
        }))?;
        let object = builder.snapshot.functions[function as usize].object;
        Some(Place { object, function: Some(function), offset: address.checked_sub(start)? })
    }
}

impl Runtime {
    pub fn new(pid: u32, identity: Identity, root: Rc<Root>, began: u64) -> Self {
        Self { pid, identity, root, began, ended: None, generated: None }
    }

    /// Its share of the limit on entries.
    pub fn weight(&self) -> usize {
        let map = self.generated.as_ref().and_then(|generated| generated.map.as_ref());
        map.map_or(0, |map| OPEN_MAP + map.len())
    }

    /// `/tmp` is open to all, so another user could have put the file there.
    fn may_trust(&mut self, status: &Status) -> bool {
        let is_owner = |identity: &Identity| [0, identity.user].contains(&status.owner);
        if !is_owner(&self.identity) && self.ended.is_none() {
            self.identity = process::identity(self.pid).unwrap_or(self.identity);
        }
        is_owner(&self.identity)
    }

    /// Reads what is new in the map, up to a weight of `room`.
    pub fn update(&mut self, room: usize) -> Option<()> {
        let generated = self.generated.get_or_insert_default();
        generated.is_current = true;
        // One that is deleted is still read, until another takes its place.
        let open = generated.map.as_ref().and_then(Map::look);
        let path = format!("/tmp/perf-{}.map", self.identity.inner_pid);
        let file = open.is_none_or(|open| open.links == 0).then(|| self.root.open(path.as_ref()));
        let file = file.flatten().filter(|_| generated.map.is_none() || open.is_some());
        let status = file.as_ref().map_or(open, |file| file.status())?;
        let is_trusted = self.may_trust(&status);
        let generated = self.generated.as_mut()?;
        let at = |time| i128::from(clock::to_unix(time));
        if !is_trusted || room < OPEN_MAP {
            let why = if is_trusted { NO_ROOM } else { "its perf map belongs to another user" };
            (generated.map, generated.why_refused) = (None, Some(why));
            return None;
        }
        // The next process that has this pid writes to the same path.
        if self.ended.is_some_and(|ended| status.modified > at(ended)) {
            return None;
        }
        generated.map = file.map(Map::new).or(generated.map.take());
        let map = generated.map.as_mut()?;
        let is_stale = status.modified.min(status.changed) + i128::from(TICK_NS) < at(self.began);
        generated.why_refused = is_stale.then_some("its perf map is from an earlier process");
        // Python adds to a file that is there.
        if is_stale {
            map.skip(status)
        } else {
            map.update(status, room - OPEN_MAP)
        }
        Some(())
    }
}
