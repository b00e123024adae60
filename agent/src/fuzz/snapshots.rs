//! Snapshots. The checksum stops random bytes, so the fields of a sound message are edited instead.

use proptest::prelude::*;
use proptest::sample::Index;
use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

use super::outputs::{self, BELL};
use super::{number, run, text};
use crate::snapshot::*;

const NAME: &[&str] = &["/", "/a", "a", "é", "漢", BELL, "\n", " ", ";", "::", "<", ">", "(", "["];

/// It has something in every list. A field that it leaves out can still be set by an edit.
pub fn example() -> Snapshot {
    let place = |function, offset| Place { object: 0, function, offset };
    let (head, branch) = (place(Some(0), 0), place(Some(0), 3));
    let outcomes =
        Outcomes { taken: 9, predicted: 8, mispredicted: 1, cycles: 30, timed: 9, probed: 0 };
    let flow =
        |from, to, kind| Flow { span: Span { event: 1, cgroup: 1, from, to, kind }, outcomes };
    let counter = |name: &str| Counter { name: name.into(), ..Counter::default() };
    let cgroup = |path: &str| Cgroup {
        path: path.into(),
        counts: vec![Count::interval(5, 100, 50); 3],
        pod: Some(Pod { namespace: "n".into(), name: "p".into(), container: "c".into() }),
    };
    let object = |architecture: Architecture| Object {
        path: "/bin/app".into(),
        architecture: architecture.into(),
        segments: vec![Segment { offset: 0, address: 0x1000, size: 0x1000, executable: true }],
        ..Object::default()
    };
    let function = |object, code: &[u8]| Function {
        object,
        name: "app::work".into(),
        address: 0x1100,
        size: code.len() as u64,
        code: code.into(),
        lines: vec![Line { offset: 0, position: Some(0) }, Line { offset: 3, position: Some(1) }],
        references: [(10, "other".into())].into(),
        ..Function::default()
    };
    let sample = |event, object, function, offset| Sample {
        event,
        cgroup: event,
        object,
        function,
        offset,
        hits: 2,
        period: 2000,
    };
    let value = |datum| Value { datum: Some(datum), label: String::new() };
    let tally = |bucket| Tally {
        cgroup: 1,
        counter: 2,
        values: vec![value(Datum::Signed(-2)), value(Datum::Text("a".into()))],
        bucket: Some(bucket),
        count: 4,
    };
    let stack = |frame| Stack { event: 1, cgroup: 1, frame, hits: 1, period: 1000 };
    Snapshot {
        start_unix_ns: 1 << 60,
        duration_ns: 1000,
        host: "host".into(),
        kernel: "6.1".into(),
        counters: vec![
            Counter { is_clock: true, ..counter("cpu-clock") },
            counter("cycles"),
            Counter { by: vec!["x".into(), "y".into()], histogram: "z".into(), ..counter("a:b") },
        ],
        ratios: vec![Ratio { name: "IPC".into(), numerator: 1, denominator: 0 }],
        cgroups: vec![cgroup("/a"), cgroup("/a/b")],
        events: vec!["cpu-clock".into(), "cycles".into()],
        objects: vec![object(Architecture::X86_64), object(Architecture::Arm64)],
        // Each counts down in a loop, and the first then calls.
        functions: vec![
            function(0, b"\x48\xff\xcf\x75\xfb\xe8\0\0\0\0\xc3"),
            function(1, b"\x00\x04\x00\xf1\xe1\xff\xff\x54\xc0\x03\x5f\xd6"),
        ],
        samples: vec![sample(0, 1, Some(1), 4), sample(1, 0, Some(0), 3), sample(1, 0, None, 9)],
        sources: vec![Source { path: "app.c".into(), lines: [(1, "\ti--;".into())].into() }],
        positions: vec![
            Position { line: 1, ..Position::default() },
            Position { source: 0, line: 2, inlined: "inner".into(), caller: Some(0) },
        ],
        not_measured: vec![NotMeasured { event: "x".into(), reason: "y".into() }],
        lost: [("map_full".into(), 1), ("samples_map".into(), 1)].into(),
        notes: vec!["a note".into()],
        tallies: vec![tally(0), tally(5)],
        edges: vec![flow(branch, head, 1), flow(place(Some(0), 5), place(None, 9), 4)],
        runs: vec![flow(head, branch, 0), flow(head, place(Some(0), 5), 0)],
        sites: vec![
            Site { place: place(None, 9), position: None },
            Site { place: branch, position: Some(1) },
        ],
        frames: vec![Frame { site: 0, caller: None }, Frame { site: 1, caller: Some(0) }],
        stacks: vec![stack(0), stack(1)],
        windows: vec![Window { start_unix_ns: 1 << 60, duration_ns: 1000 }],
    }
}

#[derive(Clone, Debug)]
enum Change {
    Remove(Index),
    Repeat(Index),
    /// Of two values with one tag, the last holds.
    Number(u32, u64),
    Bytes(u32, Vec<u8>),
}

/// The way to a message inside the snapshot, and what is done there.
fn edit() -> impl Strategy<Value = (Vec<Index>, Change)> {
    let tag = || prop_oneof![8 => 1..5_u32, 4 => 5..9_u32, 1 => 9..32_u32];
    let bytes = prop_oneof![
        text(NAME, 6).prop_map(String::into_bytes),
        (text(NAME, 3), 0..200_usize).prop_map(|(text, times)| text.repeat(times).into_bytes()),
        prop::collection::vec(any::<u8>(), 0..40),
    ];
    let change = prop_oneof![
        1 => any::<Index>().prop_map(Change::Remove),
        2 => any::<Index>().prop_map(Change::Repeat),
        8 => (tag(), number()).prop_map(|(tag, number)| Change::Number(tag, number)),
        4 => (tag(), bytes).prop_map(|(tag, bytes)| Change::Bytes(tag, bytes)),
    ];
    (prop::collection::vec(any::<Index>(), 0..4), change)
}

/// The fields of a message, each with its key.
fn fields(mut message: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut fields = Vec::new();
    while let start @ [_, ..] = message {
        let (tag, kind) = encoding::decode_key(&mut message).ok()?;
        encoding::skip_field(kind, tag, &mut message, DecodeContext::default()).ok()?;
        fields.push(start[..start.len() - message.len()].to_vec());
    }
    Some(fields).filter(|fields| !fields.is_empty())
}

/// The way ends early at a field that is no message.
fn edited(message: &[u8], way: &[Index], change: &Change) -> Option<Vec<u8>> {
    let (mut fields, mut new) = (fields(message)?, Vec::new());
    let inside = way.split_first().and_then(|(first, rest)| {
        let index = first.index(fields.len());
        let field = &mut fields[index].as_slice();
        let (tag, WireType::LengthDelimited) = encoding::decode_key(field).ok()? else {
            return None;
        };
        encoding::decode_varint(field).ok()?;
        encoding::bytes::encode(tag, &edited(field, rest, change)?, &mut new);
        Some(index)
    });
    match (inside, change) {
        (Some(index), _) => fields[index] = std::mem::take(&mut new),
        (_, Change::Remove(index)) => drop(fields.remove(index.index(fields.len()))),
        (_, Change::Repeat(index)) => new = index.get(&fields).clone(),
        (_, Change::Number(tag, number)) => encoding::uint64::encode(*tag, number, &mut new),
        (_, Change::Bytes(tag, bytes)) => encoding::bytes::encode(*tag, bytes, &mut new),
    }
    Some([fields.concat(), new].concat())
}

fn is_accepted(snapshot: &Snapshot) -> bool {
    snapshot.validate().and_then(|()| snapshot.check_work()).is_ok()
}

#[test]
fn snapshots() {
    run(200, prop::collection::vec(edit(), 0..60), |edits| {
        let mut snapshot = example();
        // Edits that the reader refuses are left out, so that the others can pile up.
        for (way, change) in edits {
            let message = edited(&snapshot.encode_to_vec(), &way, &change).unwrap_or_default();
            let read = Snapshot::decode(message.as_slice()).ok();
            snapshot = read.filter(is_accepted).unwrap_or(snapshot);
        }
        let is_new = snapshot != example();
        outputs::check(snapshot);
        is_new
    });
}
