//! Tests of the real binary on the real kernel. The same ones run on every rig.

mod annotate;
mod branches;
mod cgroups;
mod command;
mod compare;
mod counters;
mod doctor;
mod errors;
mod exports;
mod faults;
mod filters;
mod guides;
mod host;
mod hostile;
mod html;
mod imports;
mod install;
mod limits;
mod list;
mod memory;
mod names;
mod peers;
mod pids;
mod pmu;
mod pods;
mod recordings;
mod samples;
mod serve;
mod snapshots;
mod stacks;
mod symbols;
mod top;
mod tracepoints;

use std::sync::atomic::Ordering;

use agent_tests::agent::SAW_UNSEEN_SWITCHES;
use agent_tests::rig::Feature;
use libtest_mimic::{Arguments, Completion, Trial};

pub struct Test {
    name: &'static str,
    needs: &'static [Feature],
    run: fn(),
}

/// Lists a module's tests, each with the features that it needs.
macro_rules! tests {
    ($($name:ident: [$($need:ident),*],)*) => {
        pub const TESTS: &[crate::Test] = &[$(crate::Test {
            name: concat!(module_path!(), "::", stringify!($name)),
            needs: &[$(agent_tests::rig::Feature::$need),*],
            run: $name,
        }),*];
    };
}
pub(crate) use tests;

/// Checks that `measured` is within `percent` of `truth`.
#[track_caller]
pub fn assert_near(what: &str, measured: u64, truth: u64, percent: f64) {
    let error = 100.0 * (measured as f64 - truth as f64) / truth as f64;
    if std::env::var_os("AGENT_TEST_FIGURES").is_some() {
        println!("\n    {what}: {measured} for {truth} ({error:+.3}%)");
    }
    assert!(error.abs() <= percent, "{what}: {measured} is {error:+.2}% from {truth}");
}

pub fn pause(milliseconds: u64) {
    std::thread::sleep(std::time::Duration::from_millis(milliseconds));
}

/// A failed test is tried once more in two cases that disturb its true answer: in a guest, whose CPUs
/// stand still whenever the emulator does, and after a report that says that the kernel left context
/// switches out of its tracepoint.
fn run(test: &Test) {
    SAW_UNSEEN_SWITCHES.store(false, Ordering::Relaxed);
    match std::panic::catch_unwind(test.run) {
        Ok(()) => {}
        Err(_) if Feature::Guest.is_present() || SAW_UNSEEN_SWITCHES.load(Ordering::Relaxed) => {
            println!("trying once more");
            (test.run)();
        }
        Err(panic) => std::panic::resume_unwind(panic),
    }
}

fn trial(test: &'static Test) -> Trial {
    Trial::ignorable_test(test.name.trim_start_matches("e2e::"), || {
        let missing: Vec<_> = test.needs.iter().filter(|need| !need.is_present()).collect();
        match missing.iter().find(|need| need.is_declared()) {
            Some(declared) => {
                Err(format!("the rig declares {declared:?}, but it is missing").into())
            }
            None if missing.is_empty() => {
                run(test);
                Ok(Completion::Completed)
            }
            None => Ok(Completion::ignored_with(format!("needs {missing:?}"))),
        }
    })
}

fn main() {
    let mut arguments = Arguments::from_args();
    // The tests measure CPU time, and some change the machine.
    arguments.test_threads = Some(1);
    // `cargo test` builds another package's program only if that package has integration tests.
    if let Some(cargo) =
        std::env::var_os("CARGO").filter(|_| !arguments.list && !Feature::Root.is_declared())
    {
        let profile = if cfg!(debug_assertions) { "--profile=dev" } else { "--profile=release" };
        agent_tests::output(std::process::Command::new(cargo).args([
            "build",
            "--workspace",
            "--bins",
            profile,
        ]));
    }
    let modules = [
        counters::TESTS,
        cgroups::TESTS,
        samples::TESTS,
        names::TESTS,
        annotate::TESTS,
        snapshots::TESTS,
        list::TESTS,
        tracepoints::TESTS,
        filters::TESTS,
        pids::TESTS,
        branches::TESTS,
        imports::TESTS,
        recordings::TESTS,
        command::TESTS,
        errors::TESTS,
        doctor::TESTS,
        pmu::TESTS,
        peers::TESTS,
        stacks::TESTS,
        symbols::TESTS,
        exports::TESTS,
        hostile::TESTS,
        compare::TESTS,
        html::TESTS,
        pods::TESTS,
        serve::TESTS,
        top::TESTS,
        faults::TESTS,
        limits::TESTS,
        memory::TESTS,
        guides::TESTS,
        install::TESTS,
        host::TESTS,
    ];
    libtest_mimic::run(&arguments, modules.into_iter().flatten().map(trial).collect()).exit();
}
