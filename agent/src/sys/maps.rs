//! BPF maps whose shape is known only at run time, which aya can neither make, map nor drain.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use aya_obj::generated::{BPF_F_MMAPABLE, BPF_F_RDONLY_PROG, bpf_cmd, bpf_map_type};
use bytemuck::Pod;

use super::bpf::{self, zeroed_attr};
use super::memory::SharedWords;

/// Entries copied by one call. It must be more than any hash bucket holds.
const BATCH: usize = 1024;

pub struct Map {
    pub name: &'static str,
    fd: OwnedFd,
    key_size: usize,
    value_size: usize,
}

impl Map {
    fn create(
        name: &'static str,
        kind: bpf_map_type,
        sizes: [usize; 3],
        flags: u32,
    ) -> Result<Self> {
        let [key_size, value_size, entries] = sizes;
        let mut attr = zeroed_attr();
        // SAFETY: the union is zeroed, which is valid for each member.
        let create = unsafe { &mut attr.__bindgen_anon_1 };
        create.map_type = kind as u32;
        create.key_size = key_size.try_into()?;
        create.value_size = value_size.try_into()?;
        create.max_entries = entries.max(1).try_into()?;
        create.map_flags = flags;
        create.map_name = bpf::short_name(name);
        // SAFETY: the attributes hold no pointer.
        let fd = unsafe { bpf::open(bpf_cmd::BPF_MAP_CREATE, &mut attr) };
        Ok(Self {
            name,
            fd: fd.with_context(|| format!("cannot make the BPF map {name}"))?,
            key_size,
            value_size,
        })
    }

    pub fn hash(
        name: &'static str,
        key_size: usize,
        value_size: usize,
        entries: usize,
    ) -> Result<Self> {
        Self::create(name, bpf_map_type::BPF_MAP_TYPE_HASH, [key_size, value_size, entries], 0)
    }

    pub fn array(name: &'static str, value_size: usize, entries: usize) -> Result<Self> {
        Self::create(name, bpf_map_type::BPF_MAP_TYPE_ARRAY, [4, value_size, entries], 0)
    }

    pub fn perf_events(name: &'static str, entries: usize) -> Result<Self> {
        Self::create(name, bpf_map_type::BPF_MAP_TYPE_PERF_EVENT_ARRAY, [4, 4, entries], 0)
    }

    /// Constants, which the verifier can read.
    pub(super) fn frozen(bytes: &[u8]) -> Result<Self> {
        let map = Self::create(
            "constants",
            bpf_map_type::BPF_MAP_TYPE_ARRAY,
            [4, bytes.len(), 1],
            BPF_F_RDONLY_PROG,
        )?;
        map.change(bpf_cmd::BPF_MAP_UPDATE_ELEM, &[0; 4], Some(bytes))?;
        let mut attr = zeroed_attr();
        attr.__bindgen_anon_2.map_fd = map.fd.as_raw_fd() as u32;
        // SAFETY: the attributes hold no pointer.
        unsafe { bpf::call(bpf_cmd::BPF_MAP_FREEZE, &mut attr) }?;
        Ok(map)
    }

    fn change(&self, command: bpf_cmd, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        assert!(
            key.len() == self.key_size && value.is_none_or(|value| value.len() == self.value_size)
        );
        let mut attr = zeroed_attr();
        attr.__bindgen_anon_2.map_fd = self.fd.as_raw_fd() as u32;
        attr.__bindgen_anon_2.key = key.as_ptr() as u64;
        attr.__bindgen_anon_2.__bindgen_anon_1.value =
            value.map_or(0, |value| value.as_ptr() as u64);
        // SAFETY: the kernel only reads the key and the value, which have the map's sizes.
        unsafe { bpf::call(command, &mut attr) }.map(drop)
    }

    pub fn insert(&self, key: impl Pod, value: impl Pod) -> Result<()> {
        let value = Some(bytemuck::bytes_of(&value));
        self.change(bpf_cmd::BPF_MAP_UPDATE_ELEM, bytemuck::bytes_of(&key), value)
            .with_context(|| format!("cannot write to the BPF map {}", self.name))
    }

    pub fn insert_event(&self, index: u32, event: BorrowedFd) -> Result<()> {
        self.insert(index, event.as_raw_fd())
    }

    /// Does nothing if the key is absent.
    pub fn remove(&self, key: impl Pod) {
        let _ = self.change(bpf_cmd::BPF_MAP_DELETE_ELEM, bytemuck::bytes_of(&key), None);
    }

    /// Empties a hash map.
    pub fn take_all<K: Pod, V: Pod>(&self) -> Result<Vec<(K, V)>> {
        let mut entries = Vec::new();
        self.drain(|key, value| {
            entries.push((bytemuck::pod_read_unaligned(key), bytemuck::pod_read_unaligned(value)))
        })?;
        Ok(entries)
    }

    /// Empties a hash map, and passes each key and value to `visit`.
    pub fn drain(&self, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        let mut keys = vec![0_u8; BATCH * self.key_size];
        let mut values = vec![0_u8; BATCH * self.value_size];
        let mut bucket = 0_u64;
        loop {
            let mut attr = zeroed_attr();
            attr.batch.map_fd = self.fd.as_raw_fd() as u32;
            attr.batch.in_batch = &raw mut bucket as u64;
            attr.batch.out_batch = &raw mut bucket as u64;
            attr.batch.keys = keys.as_mut_ptr() as u64;
            attr.batch.values = values.as_mut_ptr() as u64;
            attr.batch.count = BATCH as u32;
            // SAFETY: the buffers have room for `BATCH` entries, and the cursor for a bucket number.
            let done = match unsafe {
                bpf::call(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_BATCH, &mut attr)
            } {
                Ok(_) => false,
                // This marks the last batch, which still has entries.
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                Err(error) => {
                    return Err(error).context(format!("cannot read the BPF map {}", self.name));
                }
            };
            // SAFETY: `batch` is the member in use.
            let count = unsafe { attr.batch.count } as usize;
            let entries =
                keys.chunks_exact(self.key_size).zip(values.chunks_exact(self.value_size));
            entries.take(count).for_each(|(key, value)| visit(key, value));
            if done {
                return Ok(());
            }
        }
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// An array that user space reads and writes in place.
pub struct SharedArray {
    pub map: Map,
    memory: SharedWords,
}

impl SharedArray {
    pub fn new(name: &'static str, value_size: usize, entries: usize) -> Result<Self> {
        assert!(value_size.is_multiple_of(8));
        let kind = bpf_map_type::BPF_MAP_TYPE_ARRAY;
        let map = Map::create(name, kind, [4, value_size, entries], BPF_F_MMAPABLE)?;
        let memory = SharedWords::new(&map.fd, value_size * entries.max(1))
            .with_context(|| format!("cannot map the BPF array {name}"))?;
        Ok(Self { map, memory })
    }

    pub fn entry(&self, index: u32) -> &[AtomicU64] {
        let words = self.map.value_size / 8;
        &self.memory.words()[index as usize * words..][..words]
    }

    /// The `u64` at a byte offset in an entry.
    pub fn field(&self, index: u32, offset: usize) -> &AtomicU64 {
        &self.entry(index)[offset / 8]
    }

    /// A copy of an entry's start.
    pub fn get<T: Pod>(&self, index: u32) -> T {
        let mut value = T::zeroed();
        let words: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut value));
        for (to, from) in words.iter_mut().zip(self.entry(index)) {
            *to = from.load(Ordering::Relaxed);
        }
        value
    }
}
