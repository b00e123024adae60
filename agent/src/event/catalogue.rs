//! The events that have the same name on every machine.

use crate::sys::perf::abi;

#[derive(Clone, Debug)]
pub struct Generic {
    pub name: String,
    pub alias: Option<&'static str>,
    pub kind: u32,
    pub config: u64,
}

/// In the order of `enum perf_hw_id`.
const HARDWARE: [(&str, Option<&str>); 10] = [
    ("cpu-cycles", Some("cycles")),
    ("instructions", None),
    ("cache-references", None),
    ("cache-misses", None),
    ("branch-instructions", Some("branches")),
    ("branch-misses", None),
    ("bus-cycles", None),
    ("stalled-cycles-frontend", Some("idle-cycles-frontend")),
    ("stalled-cycles-backend", Some("idle-cycles-backend")),
    ("ref-cycles", None),
];

/// In the order of `enum perf_sw_ids`.
const SOFTWARE: [(&str, Option<&str>); 12] = [
    ("cpu-clock", None),
    ("task-clock", None),
    ("page-faults", Some("faults")),
    ("context-switches", Some("cs")),
    ("cpu-migrations", Some("migrations")),
    ("minor-faults", None),
    ("major-faults", None),
    ("alignment-faults", None),
    ("emulation-faults", None),
    ("dummy", None),
    ("bpf-output", None),
    ("cgroup-switches", None),
];

/// In the order of `enum perf_hw_cache_id`, with whether each has loads, stores and prefetches.
const CACHES: [(&str, [bool; 3]); 7] = [
    ("L1-dcache", [true; 3]),
    ("L1-icache", [true, false, true]),
    ("LLC", [true; 3]),
    ("dTLB", [true; 3]),
    ("iTLB", [true, false, false]),
    ("branch", [true, false, false]),
    ("node", [true; 3]),
];

/// The names of each operation's accesses and misses.
const OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

pub fn all() -> Vec<Generic> {
    let mut events = Vec::new();
    for (kind, table) in
        [(abi::PERF_TYPE_HARDWARE, &HARDWARE[..]), (abi::PERF_TYPE_SOFTWARE, &SOFTWARE)]
    {
        let named = table.iter().zip(0..);
        events.extend(named.map(|(&(name, alias), config)| Generic {
            name: name.into(),
            alias,
            kind,
            config,
        }));
    }
    for ((cache, offered), id) in CACHES.iter().zip(0..) {
        for (operation, results) in
            OPERATIONS.iter().enumerate().filter(|(operation, _)| offered[*operation])
        {
            events.extend(results.iter().zip(0..).map(|(result, missed)| Generic {
                name: format!("{cache}-{result}"),
                alias: None,
                kind: abi::PERF_TYPE_HW_CACHE,
                config: id | (operation as u64) << 8 | missed << 16,
            }));
        }
    }
    events
}

impl Generic {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [self.name.as_str()].into_iter().chain(self.alias)
    }
}

/// The name of the quotient of two generic events, if it has a meaning.
pub fn ratio(numerator: &str, denominator: &str) -> Option<String> {
    match (numerator, denominator) {
        ("instructions", "cpu-cycles") => Some("ipc".into()),
        ("branch-misses", "branch-instructions") => Some("branch-miss-rate".into()),
        ("cache-misses", "cache-references") => Some("cache-miss-rate".into()),
        _ => OPERATIONS.iter().find_map(|[accesses, misses]| {
            let cache = numerator.strip_suffix(misses)?;
            (denominator.strip_suffix(accesses)? == cache)
                .then(|| numerator.replace("misses", "miss-rate"))
        }),
    }
}
