//! Measures the agent beside its peers. Each tool's answer is checked, so a wrong run cannot win.

mod answer;
mod bperf;
mod overhead;
mod peers;
mod serve;
mod stacks;
mod table;
mod usage;
mod wide;

use agent_tests::rig::Feature;

fn main() {
    assert!(
        Feature::Root.is_present() && Feature::Tools.is_present(),
        "run it with `cargo xtask bench`"
    );
    // perf and bpftrace need tracefs, and would mount it on the host.
    peers::mount_tracefs_privately();
    let filter = std::env::args().nth(1).unwrap_or_default();
    let benchmarks: &[(&str, fn())] = &[
        ("switch", overhead::switch),
        ("throughput", overhead::throughput),
        ("tracepoint", overhead::tracepoint),
        ("hardware", overhead::hardware),
        ("probes", overhead::probes),
        ("stacks", stacks::run),
        ("import", answer::import),
        ("redis", answer::redis),
        ("rustc", answer::rustc),
        ("annotate-all", answer::annotate_all),
        ("start", answer::start),
        ("glob", answer::glob),
        ("list", answer::list),
        ("serve", serve::run),
        ("wide", wide::run),
    ];
    println!("Each figure is a median, with the lowest and the highest in brackets.");
    benchmarks.iter().filter(|(name, _)| name.contains(&filter)).for_each(|(_, run)| run());
}
