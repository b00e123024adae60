//! What a snapshot has lost, in words.

use crate::snapshot::Snapshot;

/// The number of each kind of loss that there was, and the words that follow it.
pub fn described(snapshot: &Snapshot) -> impl Iterator<Item = (u64, &str)> {
    // `map_full` is the sum of other kinds.
    let lost = snapshot.lost.iter().filter(|(kind, number)| **number > 0 && *kind != "map_full");
    lost.map(|(kind, number)| (*number, describe(kind)))
}

fn describe(kind: &str) -> &str {
    match kind {
        "slices_map" => "time slices with their counts, as the slices map was full",
        "samples_map" => "samples, as the samples map was full",
        "stacks_map" => "call stacks, but not their samples, as the stacks map was full",
        "notices_map" => "notices of cgroups and processes, as the notices map was full",
        "backlog" => "samples, as reading symbols had fallen too far behind",
        "counts_map" => "tracepoint events, as the counts map was full",
        "breakdowns_map" => {
            "events from breakdowns, but not from totals, as the breakdowns map was full"
        }
        "breakdown_rows" => {
            "events from breakdowns, but not from totals, as a snapshot holds no more rows"
        }
        "missed_events" => {
            "tracepoint events of any cgroup, which came while another BPF program was running"
        }
        "unreadable_strings" => "strings that were not in memory; a comparison with one is false",
        "branches_map" => "branches and runs, as the branches map was full",
        "perf_records" => "records, as perf's buffer was full",
        "perf_samples" => "samples that perf or the hardware dropped",
        "unseen_switches" => {
            "context switches that the kernel did not report; the slices around them are inexact"
        }
        "mapping_gaps" => {
            "gaps in the kernel's mapping records; samples from those times are unnamed"
        }
        "skipped_samples" => {
            "samples that the kernel skipped, by estimate; in CPU scope, of any cgroup or of idle time"
        }
        other => other,
    }
}
