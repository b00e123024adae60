//! Every command that reads a snapshot, on a usual one and on larger ones.

use std::fs;

use agent_tests::agent::{self, Report};
use agent_tests::crafted::{Crafted, Snapshot, pack, unpack};
use agent_tests::{Scratch, command, output};

use crate::table::{Compare, Contestant, race};
use crate::usage::Usage;

const COUNTERS: [&str; 4] = ["cpu-clock", "context-switches", "cpu-migrations", "page-faults"];
const STACKS_EACH: u64 = 5;
const DEPTH: u64 = 32;
/// In each stack's innermost function, which no other stack ends in.
const LOCATIONS_EACH: u64 = 10;

struct Input {
    file: String,
    cgroups: u64,
}

impl Input {
    fn new(scratch: &Scratch, cgroups: u64) -> Self {
        let mut crafted = Crafted::new("node", 0..60, &COUNTERS);
        let name = |index: u64| format!("service::module_{}::Type::method_{index}", index % 97);
        for cgroup in 0..cgroups {
            let path = format!("/kubepods.slice/kubepods-pod{cgroup:032x}.slice");
            crafted.cgroup(&path, &[cgroup; 4]).pod(["default", &format!("pod-{cgroup}"), "app"]);
            for stack in cgroup * STACKS_EACH..(cgroup + 1) * STACKS_EACH {
                // Stacks share their outer half more and more, and their inner half not at all.
                let callers = (1..DEPTH).map(|depth| {
                    ((stack >> (DEPTH / 2).saturating_sub(depth)) * 31 + depth)
                        % (cgroups * STACKS_EACH)
                });
                let names = Vec::from_iter(callers.chain([stack]).map(name));
                crafted.stack(&names, LOCATIONS_EACH).snapshot.samples.pop();
                (0..LOCATIONS_EACH).for_each(|at| _ = crafted.sample(&name(stack), 3 * at, 1));
            }
        }
        // add %rsi,%rax
        let code = [0x48, 0x01, 0xf0].repeat(2 * LOCATIONS_EACH as usize);
        crafted.snapshot.functions.iter_mut().for_each(|function| function.code.clone_from(&code));
        let file = format!("{scratch}/{cgroups}");
        crafted.save(&file);
        // The same on another host, to merge with.
        crafted.snapshot.host = "other".into();
        crafted.save(&format!("{file}.other"));
        Self { file, cgroups }
    }

    fn stacks(&self) -> u64 {
        self.cgroups * STACKS_EACH
    }

    fn hits(&self) -> u64 {
        self.stacks() * LOCATIONS_EACH
    }

    fn has_hits(&self, text: &str) -> bool {
        text.replace(',', "").contains(&format!("{} samples", self.hits()))
    }

    fn has_stacks(&self, text: &str, mark: &str) -> bool {
        text.matches(mark).count() as u64 == self.stacks()
    }
}

/// A command line, in which `FILE` stands for the input, and a check of what it prints.
type Case = (&'static str, fn(&Input, &str) -> bool);

const CASES: &[Case] = &[
    ("report FILE", Input::has_hits),
    ("report FILE --top all", |input, text| input.has_hits(text) && !text.contains("more: see")),
    ("report FILE --format json", |input, text| Report::parse(text).hits(|_| true) == input.hits()),
    ("report FILE --pod default/pod-7", |_, text| text.contains(", 50 samples")),
    ("annotate FILE", |_, text| text.contains("10.00")),
    ("annotate FILE method_7", |_, text| text.contains("10.00")),
    ("annotate FILE --format json", |input, text| input.has_stacks(text, "\"instructions\"")),
    ("export FILE --format pprof -o FILE.out", |input, _| {
        let line =
            format!("go tool pprof -top -nodecount=1 -sample_index=samples {}.out", input.file);
        output(&mut command(&line)).contains(&format!("of {} total", input.hits()))
    }),
    ("export FILE --format folded --weight hits", |input, text| input.has_stacks(text, " 10\n")),
    ("export FILE --format flamegraph --weight hits", Input::has_hits),
    ("export FILE --format csv", |input, text| {
        text.lines().count() as u64 == 4 * input.cgroups + 1
    }),
    ("export FILE --format html", |_, text| text.trim_end().ends_with("</html>")),
    ("diff FILE FILE.other", |_, text| text.contains("+0.000")),
    ("diff FILE FILE.other --format json", |input, text| input.has_stacks(text, "\"noise\":true")),
    ("diff FILE FILE.other --format flamegraph --weight hits", Input::has_hits),
    ("merge FILE FILE.other -o FILE.out", |input, _| {
        agent::json(&format!("report {}.out", input.file)).hits(|_| true) == 2 * input.hits()
    }),
];

const COLUMNS: [&str; 2] = ["ms of CPU", "MiB"];

/// A child's peak starts at this process's size, which the inputs and the answers have raised.
fn usage(command: &mut std::process::Command) -> Usage {
    #[cfg(target_env = "gnu")]
    // SAFETY: it gives back only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
    Usage::of(command)
}

/// Snapshots of a minute each, in which the same 100 cgroups run the same code.
fn history(scratch: &Scratch) {
    let input = Input::new(scratch, 100);
    let message = unpack(&input.file);
    fs::create_dir(format!("{scratch}/day")).unwrap();
    for minute in 0..1440 {
        // The later of two values of a field is the one that holds.
        let start_unix_ns = Crafted::new("", 60 * minute..60 * minute, &[]).snapshot.start_unix_ns;
        let start = Snapshot { start_unix_ns, ..Default::default() };
        let start = prost::Message::encode_to_vec(&start);
        pack(&format!("{scratch}/day/{minute}"), [&message[..], &start]);
    }
    let merge = |minutes: u64| {
        let mut merge = agent::agent(&format!("merge -o {scratch}/merged"));
        merge.args((0..minutes).map(|minute| format!("{scratch}/day/{minute}")));
        let usage = usage(&mut merge);
        let report = agent::json(&format!("report {scratch}/merged"));
        assert_eq!(report.hits(|_| true), minutes * input.hits());
        assert_eq!(report.0["duration_ns"], minutes * 60_000_000_000);
        [usage.cpu_ms, usage.memory_mib]
    };
    let contestants: [Contestant<2>; 2] = [("an hour", &|| merge(60)), ("a day", &|| merge(1440))];
    race("merge, of a snapshot a minute", COLUMNS, 3, Compare::Ratio, &contestants);
}

pub fn run() {
    let scratch = Scratch::default();
    let [usual, wide] = [1000, 10_000].map(|cgroups| Input::new(&scratch, cgroups));
    println!(
        "\nEach cgroup has {STACKS_EACH} stacks of {DEPTH} frames, and 50 distinct locations."
    );
    for (line, is_right) in CASES {
        let measure = |input: &Input| {
            let usage = usage(&mut agent::agent(&line.replace("FILE", &input.file)));
            assert!(
                is_right(input, &usage.output),
                "{line} is wrong for {} cgroups",
                input.cgroups
            );
            [usage.cpu_ms, usage.memory_mib]
        };
        let contestants: [Contestant<2>; 2] =
            [("1,000 cgroups", &|| measure(&usual)), ("10,000 cgroups", &|| measure(&wide))];
        race(line, COLUMNS, 3, Compare::Ratio, &contestants);
    }
    history(&scratch);
}
