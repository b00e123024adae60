//! The machines on which the end-to-end tests run, and what each must offer them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::build::Architecture::{self, Amd64, Arm64};
use crate::guest::Guest;
use crate::{build, tools};

pub const HOST_PACKAGES: &[&str] =
    &["g++", "libc6-dbg", "linux-perf", "redis-server", "redis-tools", "bpftrace"];
const HOST_OFFERS: &str = "Root,Native,Tools,TwoCpus";

struct Rig {
    name: &'static str,
    guest: Guest,
    /// Besides `Root` and `Guest`. tests/src/rig.rs says what the names mean.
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

const GUESTS: &[Rig] = &[
    rig("5.10-v1", ("5.10", Amd64, "v1", 2), "V1,OtherV1,TwoCpus,NoPmu,Kcore", ALL),
    rig("6.1-hybrid", ("6.1", Amd64, "hybrid", 2), "V2,OtherV1,TwoCpus,NoPmu,Kcore", ALL),
    rig("6.12-v2", ("6.12", Amd64, "v2", 2), "V2,TwoCpus,NoPmu,Kcore", ALL),
    rig("6.1-arm64", ("6.1", Arm64, "v2", 1), "V2,Pmu,ExactPmu,Kcore", ALL),
    rig("6.12-arm64", ("6.12", Arm64, "v2", 1), "V2,Pmu,ExactPmu", &["pmu::", "doctor::"]),
    rig("5.10-v2", ("5.10", Amd64, "v2", 2), "V2", LAYOUT),
    rig("6.1-v1", ("6.1", Amd64, "v1", 2), "V1,OtherV1", LAYOUT),
    rig("6.12-v1", ("6.12", Amd64, "v1", 2), "V1,OtherV1", LAYOUT),
    rig("6.12-fresh", ("6.12", Amd64, "fresh-v2", 2), "FreshV2", FRESH),
    rig("6.1-arm64-fresh", ("6.1", Arm64, "fresh-v2", 1), "FreshV2,Pmu", FRESH),
    rig("6.12-66-cpus", ("6.12", Amd64, "v2", 66), "ManyCpus", &["more_than_64"]),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    ["host"].into_iter().chain(GUESTS.iter().map(|rig| rig.name))
}

/// Runs the rigs in `only`, or all of them. Returns those on which a test failed.
pub fn run(sh: &Shell, only: &[String], filter: Option<&str>) -> Result<Vec<&'static str>> {
    let is_chosen = |name: &str| only.is_empty() || only.iter().any(|chosen| chosen == name);
    let host = build::programs(sh, Architecture::HOST)?;
    // Every build has the same tests, so the host's can list them.
    let e2e = &host.e2e;
    let listing = cmd!(sh, "{e2e} --list").read()?;
    let all: Vec<_> = listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    anyhow::ensure!(
        all.iter().any(|name| name.contains(filter.unwrap_or(""))),
        "no test has that in its name"
    );

    let mut failed = Vec::new();
    if is_chosen("host") {
        tools::apt(sh, HOST_PACKAGES)?;
        println!("rig host");
        let mut variables = tools::toolchain_variables(sh);
        variables.push(format!("AGENT_TEST_OFFERS={HOST_OFFERS}"));
        failed.extend(
            tools::as_root(sh, &variables, e2e).args(filter).quiet().run().err().map(|_| "host"),
        );
    }
    let mut built = HashMap::from([(Architecture::HOST, host)]);
    for Rig { name, guest, offers, tests } in GUESTS.iter().filter(|rig| is_chosen(rig.name)) {
        // A rig that is named runs whatever the filter asks for.
        let by_default = |test: &str| {
            tests.iter().any(|part| test.contains(part)) || (filter.is_some() && !only.is_empty())
        };
        let (chosen, skipped): (Vec<_>, Vec<_>) =
            all.iter().partition(|test| test.contains(filter.unwrap_or("")) && by_default(test));
        if chosen.is_empty() {
            continue;
        }
        let programs = match built.entry(guest.architecture) {
            Entry::Occupied(programs) => programs.into_mut(),
            Entry::Vacant(place) => place.insert(build::programs(sh, guest.architecture)?),
        };
        let arguments: Vec<_> = ["--exact"]
            .into_iter()
            .chain(skipped.into_iter().flat_map(|test: &str| ["--skip", test]))
            .collect();
        println!("rig {name}");
        if !guest.run(sh, programs, &format!("Root,Guest,{offers}"), &arguments)? {
            failed.push(name);
        }
    }
    Ok(failed)
}
