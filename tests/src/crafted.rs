//! Writes snapshots whose true answers are known, from the documented format.

use std::collections::HashMap;
use std::io::Write;

use prost::Message;

/// Declares messages by the tag, the prost type, the name and the Rust type of each field.
macro_rules! messages {
    ($($name:ident { $($tag:literal ($($kind:tt)*) $field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Message)]
        pub struct $name {
            $(#[prost($($kind)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

messages! {
    Snapshot {
        "1" (int64) start_unix_ns: i64,
        "2" (uint64) duration_ns: u64,
        "3" (string) host: String,
        "5" (message, repeated) counters: Vec<Named>,
        "7" (message, repeated) cgroups: Vec<Cgroup>,
        "8" (string, repeated) events: Vec<String>,
        "9" (message, repeated) objects: Vec<Object>,
        "10" (message, repeated) functions: Vec<Function>,
        "11" (message, repeated) samples: Vec<Sample>,
        "12" (message, repeated) sources: Vec<Named>,
        "13" (message, repeated) positions: Vec<Position>,
        "16" (string, repeated) notes: Vec<String>,
        "20" (message, repeated) sites: Vec<Site>,
        "21" (message, repeated) frames: Vec<Frame>,
        "22" (message, repeated) stacks: Vec<Stack>,
    }
    Named {
        "1" (string) name: String,
    }
    Object {
        "1" (string) path: String,
        "3" (int32) architecture: i32,
    }
    Cgroup {
        "1" (string) path: String,
        "2" (message, repeated) counts: Vec<Count>,
        "3" (message, optional) pod: Option<Pod>,
    }
    Pod {
        "1" (string) namespace: String,
        "2" (string) name: String,
        "3" (string) container: String,
    }
    Count {
        "1" (uint64) value: u64,
        "2" (uint64) enabled_ns: u64,
        "3" (uint64) running_ns: u64,
    }
    Function {
        "1" (uint32) object: u32,
        "2" (string) name: String,
        "3" (uint64) address: u64,
        "4" (uint64) size: u64,
        "5" (bytes) code: Vec<u8>,
        "7" (message, repeated) lines: Vec<Line>,
    }
    Line {
        "1" (uint64) offset: u64,
        "2" (uint32, optional) position: Option<u32>,
    }
    Position {
        "1" (uint32) source: u32,
        "2" (uint32) line: u32,
        "3" (string) inlined: String,
        "4" (uint32, optional) caller: Option<u32>,
    }
    Sample {
        "1" (uint32) event: u32,
        "2" (uint32) cgroup: u32,
        "3" (uint32) object: u32,
        "4" (uint32, optional) function: Option<u32>,
        "5" (uint64) offset: u64,
        "6" (uint64) hits: u64,
        "7" (uint64) period: u64,
    }
    Place {
        "1" (uint32) object: u32,
        "2" (uint32, optional) function: Option<u32>,
        "3" (uint64) offset: u64,
    }
    Site {
        "1" (message, required) place: Place,
        "2" (uint32, optional) position: Option<u32>,
    }
    Frame {
        "1" (uint32) site: u32,
        "2" (uint32, optional) caller: Option<u32>,
    }
    Stack {
        "1" (uint32) event: u32,
        "2" (uint32) cgroup: u32,
        "3" (uint32) frame: u32,
        "4" (uint64) hits: u64,
        "5" (uint64) period: u64,
    }
}

const X86_64: i32 = 1;
pub const SECOND: u64 = 1_000_000_000;
/// Of every sample.
pub const PERIOD: u64 = 1_000_000;

/// Saves a message, given in parts, as a snapshot.
pub fn pack<'a>(path: &str, parts: impl IntoIterator<Item = &'a [u8]>) {
    let mut file = std::fs::File::create(path).unwrap();
    file.write_all(b"AGENTSNP\x01\0\0\0").unwrap();
    let mut frame = zstd::Encoder::new(file, 1).unwrap();
    frame.include_checksum(true).unwrap();
    parts.into_iter().for_each(|part| frame.write_all(part).unwrap());
    frame.finish().unwrap();
}

/// The message in a snapshot's file.
pub fn unpack(path: &str) -> Vec<u8> {
    zstd::decode_all(&std::fs::read(path).unwrap()[12..]).unwrap()
}

/// A snapshot of the program `/bin/app`, sampled by `cpu-clock`. Function `n` has site `n`, and
/// line `n + 1` of `app.c`.
pub struct Crafted {
    pub snapshot: Snapshot,
    functions: HashMap<String, u32>,
    frames: HashMap<(u32, Option<u32>), u32>,
}

impl Crafted {
    pub fn new(host: &str, seconds: std::ops::Range<u64>, counters: &[&str]) -> Self {
        let named = |name: &str| Named { name: name.into() };
        let snapshot = Snapshot {
            start_unix_ns: ((1_700_000_000 + seconds.start) * SECOND) as i64,
            duration_ns: (seconds.end - seconds.start) * SECOND,
            host: host.into(),
            counters: counters.iter().copied().map(named).collect(),
            events: vec!["cpu-clock".into()],
            objects: vec![Object { path: "/bin/app".into(), architecture: X86_64 }],
            sources: vec![named("app.c")],
            ..Snapshot::default()
        };
        Self { snapshot, functions: HashMap::new(), frames: HashMap::new() }
    }

    /// Adds a cgroup that ran all the time. The stacks that follow are in it.
    pub fn cgroup(&mut self, path: &str, counts: &[u64]) -> &mut Self {
        let time = self.snapshot.duration_ns;
        let counts =
            counts.iter().map(|&value| Count { value, enabled_ns: time, running_ns: time });
        let cgroup = Cgroup { path: path.into(), counts: counts.collect(), pod: None };
        self.snapshot.cgroups.push(cgroup);
        self
    }

    /// Puts the last cgroup in a pod.
    pub fn pod(&mut self, names: [&str; 3]) -> &mut Self {
        let [namespace, name, container] = names.map(String::from);
        self.snapshot.cgroups.last_mut().unwrap().pod = Some(Pod { namespace, name, container });
        self
    }

    pub fn function(&mut self, name: &str) -> u32 {
        let Snapshot { functions, positions, sites, .. } = &mut self.snapshot;
        *self.functions.entry(name.into()).or_insert_with(|| {
            let index = functions.len() as u32;
            positions.push(Position { line: index + 1, ..Position::default() });
            let place = Place { function: Some(index), ..Place::default() };
            sites.push(Site { place, position: Some(index) });
            functions.push(Function {
                name: name.into(),
                address: 0x1000 + 0x100 * u64::from(index),
                size: 0x100,
                lines: vec![Line { offset: 0, position: Some(index) }],
                ..Function::default()
            });
            index
        })
    }

    /// Samples with no stack.
    pub fn sample(&mut self, name: &str, offset: u64, hits: u64) -> &mut Self {
        let (function, cgroup) =
            (Some(self.function(name)), self.snapshot.cgroups.len() as u32 - 1);
        let period = hits * PERIOD;
        let sample = Sample { cgroup, function, offset, hits, period, ..Sample::default() };
        self.snapshot.samples.push(sample);
        self
    }

    /// The names are outermost first.
    pub fn stack(&mut self, names: &[impl AsRef<str>], hits: u64) -> &mut Self {
        let mut caller = None;
        for name in names {
            let site = self.function(name.as_ref());
            caller = Some(*self.frames.entry((site, caller)).or_insert_with(|| {
                self.snapshot.frames.push(Frame { site, caller });
                self.snapshot.frames.len() as u32 - 1
            }));
        }
        let (cgroup, frame) = (self.snapshot.cgroups.len() as u32 - 1, caller.unwrap());
        self.snapshot.stacks.push(Stack { event: 0, cgroup, frame, hits, period: hits * PERIOD });
        self.sample(names[names.len() - 1].as_ref(), 0, hits)
    }

    pub fn save(&self, path: &str) {
        pack(path, [self.snapshot.encode_to_vec().as_slice()]);
    }
}
