//! The machines on which the end-to-end tests run, and what each must offer them.

use std::sync::Mutex;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::build::Architecture::{self, Amd64, Arm64};
use crate::guest::{Build, Guest};
use crate::node::Node;
use crate::release::Release;
use crate::{build, install, tools};

const HOST_OFFERS: &str = "Root,Native,Tools,TwoCpus,Breakpoints,MemoryLimits,Release,Installed";
const NODE: &str = "kubernetes";
/// The one test that needs the work of `cargo install`.
const INSTALL_TEST: &str = "install::what_cargo_installs_from_git_traces";

struct Rig {
    name: &'static str,
    guest: Guest,
    /// Besides `Root`, `Guest` and `Release`. tests/src/rig.rs says what the names mean.
    offers: &'static str,
    /// The tests that run by default, by a part of their name.
    tests: &'static [&'static str],
}

const ALL: &[&str] = &[""];
/// Enough to show that a kernel's programs find their cgroups in one more layout.
const LAYOUT: &[&str] =
    &["n_and_3n", "samples_go_to", "children_that", "hierarchy_without", "doctor::it_finds"];
const FRESH: &[&str] = &["fresh_v2", "lockdown"];

const fn rig(
    name: &'static str,
    machine: (&'static str, Architecture, &'static str, u32),
    offers: &'static str,
    tests: &'static [&'static str],
) -> Rig {
    Rig {
        name,
        guest: Guest {
            kernel: machine.0,
            architecture: machine.1,
            cgroups: machine.2,
            cpus: machine.3,
        },
        offers,
        tests,
    }
}

/// The longest come first.
const GUESTS: &[Rig] = &[
    rig("6.1-arm64", ("6.1", Arm64, "v2", 1), "V2,Pmu,ExactPmu,Kcore", ALL),
    rig("5.10-v1", ("5.10", Amd64, "v1", 2), "V1,OtherV1,TwoCpus,NoPmu,Kcore,Breakpoints", ALL),
    rig(
        "6.1-hybrid",
        ("6.1", Amd64, "hybrid", 2),
        "V2,OtherV1,TwoCpus,NoPmu,Kcore,Breakpoints",
        ALL,
    ),
    rig("6.12-v2", ("6.12", Amd64, "v2", 2), "V2,TwoCpus,NoPmu,Kcore,Breakpoints", ALL),
    rig(
        "6.12-arm64",
        ("6.12", Arm64, "v2", 1),
        "V2,Pmu,ExactPmu",
        &["pmu::", "doctor::it_finds", "glob_over", "kernel_folds", "probes_read"],
    ),
    rig("5.10-v2", ("5.10", Amd64, "v2", 2), "V2", LAYOUT),
    rig("6.1-v1", ("6.1", Amd64, "v1", 2), "V1,OtherV1", LAYOUT),
    rig("6.12-v1", ("6.12", Amd64, "v1", 2), "V1,OtherV1", LAYOUT),
    rig("6.12-fresh", ("6.12", Amd64, "fresh-v2", 2), "FreshV2", FRESH),
    rig("6.1-arm64-fresh", ("6.1", Arm64, "fresh-v2", 1), "FreshV2,Pmu", FRESH),
    rig("6.12-66-cpus", ("6.12", Amd64, "v2", 66), "ManyCpus", &["more_than_64"]),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    ["host", NODE].into_iter().chain(GUESTS.iter().map(|rig| rig.name))
}

fn build(sh: &Shell, architecture: Architecture) -> Result<Build> {
    let programs = build::programs(sh, architecture)?;
    Ok(Build { programs, release: Release::make(sh, architecture)? })
}

/// A guest's name, and what runs it and tells whether it passed.
type Job<'a> = (&'static str, Box<dyn FnOnce(&Shell) -> Result<bool> + Send + 'a>);

/// Runs the rigs in `only`, or all of them. Returns those on which a test failed.
pub fn run(sh: &Shell, only: &[String], filter: Option<&str>) -> Result<Vec<&'static str>> {
    let is_chosen = |name: &str| only.is_empty() || only.iter().any(|chosen| chosen == name);
    let outside = sh.create_temp_dir()?;
    // It comes first, so that in a clean clone it is what builds the libraries.
    let installed = (is_chosen("host") && INSTALL_TEST.contains(filter.unwrap_or("")))
        .then(|| install::from_git(sh, &outside.path().join("cargo")))
        .transpose()?;
    let host = &build(sh, Architecture::HOST)?;
    if only.is_empty() && filter.is_none() {
        build::unit_tests(sh)?;
    }
    // Every build has the same tests, so the host's can list them.
    let e2e = &host.programs.e2e;
    let listing = cmd!(sh, "{e2e} --list").read()?;
    let all: Vec<_> = listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    anyhow::ensure!(
        all.iter().any(|name| name.contains(filter.unwrap_or(""))),
        "no test has that in its name"
    );

    let mut failed = Vec::new();
    if is_chosen("host") {
        let mut variables = tools::for_host(sh)?;
        println!("rig host");
        variables.push(format!("AGENT_TEST_OFFERS={HOST_OFFERS}"));
        let release = outside.path().join("release");
        host.release.unpack(sh, &release)?;
        variables.push(format!("AGENT_TEST_RELEASE={}", release.display()));
        variables.extend(installed.map(|root| format!("AGENT_TEST_INSTALLED={}", root.display())));
        failed.extend(
            tools::as_root(sh, &variables, e2e).args(filter).quiet().run().err().map(|_| "host"),
        );
    }
    let mut guests: Vec<(_, Vec<_>)> = Vec::new();
    for rig in GUESTS.iter().filter(|rig| is_chosen(rig.name)) {
        // A rig that is named runs whatever the filter asks for.
        let is_its = |test: &str| {
            rig.tests.iter().any(|part| test.contains(part))
                || (filter.is_some() && !only.is_empty())
        };
        let skipped: Vec<_> = all
            .iter()
            .filter(|test| !(test.contains(filter.unwrap_or("")) && is_its(test)))
            .collect();
        if skipped.len() < all.len() {
            rig.guest.prepare(sh)?;
            guests.push((
                rig,
                ["--exact"]
                    .into_iter()
                    .chain(skipped.into_iter().flat_map(|test| ["--skip", test]))
                    .collect(),
            ));
        }
    }
    let has_arm64 = guests.iter().any(|(rig, _)| rig.guest.architecture == Arm64);
    let arm64 = has_arm64.then(|| build(sh, Arm64)).transpose()?;
    let mut jobs: Vec<Job> = Vec::new();
    if is_chosen(NODE) && filter.is_none() {
        let node = Node::prepare(sh, host)?;
        jobs.push((NODE, Box::new(move |sh| node.run(sh, NODE, host))));
    }
    for (Rig { name, guest, offers, .. }, arguments) in guests {
        let build = arm64.as_ref().filter(|_| guest.architecture == Arm64).unwrap_or(host);
        let offers = format!("Root,Guest,Release,{offers}");
        jobs.push((name, Box::new(move |sh| guest.run(sh, name, build, &offers, &arguments))));
    }
    failed.extend(run_guests(jobs)?);
    Ok(failed)
}

/// Runs one guest on each of the host's CPUs.
fn run_guests(jobs: Vec<Job>) -> Result<Vec<&'static str>> {
    let jobs = Mutex::new(jobs.into_iter());
    let work = || {
        let (sh, mut failed) = (crate::shell()?, Vec::new());
        for (name, run) in std::iter::from_fn(|| jobs.lock().ok()?.next()) {
            failed.extend((!run(&sh)?).then_some(name));
        }
        anyhow::Ok(failed)
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..std::thread::available_parallelism()?.get()).map(|_| scope.spawn(work)).collect();
        let results =
            workers.into_iter().map(|worker| worker.join().expect("a worker has panicked"));
        Ok(results.collect::<Result<Vec<_>>>()?.concat())
    })
}
