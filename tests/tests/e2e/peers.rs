//! The same answers as perf, from the same run.

use agent_tests::agent::{self, Report, Trace, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::real::{self, Redis};
use agent_tests::{Scratch, command, output};

crate::tests! {
    the_hottest_instruction_is_perfs: [Root, Tools],
    redis_has_perfs_top_functions: [Root, Tools],
    rustc_has_perfs_top_functions: [Root, Tools],
}

/// Runs perf and the agent on `cgroup` while `line` runs. Their files are `perf.data` and `s`.
fn record(cgroup: &Cgroup, scratch: &Scratch, line: &str) -> Report {
    let trace =
        Trace::start(&format!("--cgroup {cgroup} --sample cpu-clock -F 4001 -o {scratch}/s"));
    let perf = format!(
        "perf record -q -N -a -e cpu-clock -F 3307 -G {} -o {scratch}/perf.data",
        &cgroup.path[1..]
    );
    output(&mut command(&format!("{perf} -- {line}")));
    trace.stop()
}

fn in_cgroup(cgroup: &Cgroup, line: &str) -> String {
    let (program, arguments) = line.trim_start_matches('\'').split_once(['\'', ' ']).unwrap();
    format!("{} join={cgroup} 'exec={program}' {arguments}", agent_tests::workload::path())
}

fn the_hottest_instruction_is_perfs() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let source = "volatile unsigned long x = 1e18;\n\
        __attribute__((noinline)) void divide(long n) { while (n--) x = (x | 1ul << 62) / (x % 2 + 3) * 3 + n; }\n\
        int main(int count, char **words) { divide(150000000); }";
    std::fs::write(format!("{scratch}/divide.c"), source).unwrap();
    output(&mut command(&format!("gcc -O1 -no-pie {scratch}/divide.c -o {scratch}/divide")));
    record(&cgroup, &scratch, &in_cgroup(&cgroup, &format!("{scratch}/divide ")));

    // Lines such as "   61.20 :   401134:   mov    %rax,%rdx".
    let listing =
        output(&mut command(&format!("perf annotate --stdio -i {scratch}/perf.data -s divide")));
    let perfs: Vec<(f64, u64)> = listing
        .lines()
        .filter_map(|line| {
            let mut fields = line.split(':').map(str::trim);
            Some((fields.next()?.parse().ok()?, u64::from_str_radix(fields.next()?, 16).ok()?))
        })
        .collect();
    let annotated = agent::json(&format!("annotate {scratch}/s divide"));
    let ours = crate::annotate::instructions(&annotated);
    assert_eq!(ours.len(), perfs.len(), "{listing}");
    for (row, (percent, address)) in ours.iter().zip(&perfs) {
        assert_eq!(number(&row["offset"]), address - perfs[0].1);
        assert!(
            (row["percent"]["local_period"].as_f64().unwrap() - percent).abs() < 6.0,
            "{row} in {listing}"
        );
    }
    let hottest = (0..perfs.len()).max_by(|a, b| perfs[*a].0.total_cmp(&perfs[*b].0));
    assert_eq!((0..ours.len()).max_by_key(|index| number(&ours[*index]["period"])), hottest);
}

/// Checks that perf's ten hottest functions have the same shares here, as far as samples can tell.
fn assert_same_top_functions(report: &Report, scratch: &Scratch) {
    let perf = format!(
        "perf report --stdio -q -i {scratch}/perf.data --sort symbol -F sample,symbol --no-demangle"
    );
    let listing = output(&mut command(&perf));
    let rows =
        listing.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [hits, _, name, ..] => Some((hits.parse::<u64>().ok()?, name)),
            _ => None,
        });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|(hits, _)| std::cmp::Reverse(*hits));
    let (perfs_all, our_all) =
        (rows.iter().map(|(hits, _)| hits).sum::<u64>() as f64, report.hits(|_| true) as f64);
    let is_comparable =
        |name: &str| !name.starts_with("0x") && !name.starts_with("_R") && !name.ends_with("@plt");
    let top: Vec<_> = rows.iter().filter(|(_, name)| is_comparable(name)).take(10).collect();
    assert!(top.len() == 10 && perfs_all > 3000.0, "{top:?}");
    for (hits, mangled) in top {
        let name = output(&mut command(&format!(
            "c++filt --no-params {}",
            mangled.split('@').next().unwrap()
        )));
        let stem = |name: &str| name.split(['(', '<']).next().unwrap().trim().to_owned();
        let is_it = |row: &serde_json::Value| {
            row["symbol"].as_str().is_some_and(|own| stem(own) == stem(&name))
        };
        let expected = *hits as f64 * our_all / perfs_all;
        // A stem can stand for several overloads, so the nearest of them is taken.
        let rows = report.list("functions").iter().filter(|row| is_it(row));
        let error =
            rows.map(|row| (number(&row["hits"]) as f64 - expected).abs()).fold(f64::MAX, f64::min);
        assert!(
            error < 6.0 * expected.sqrt() + 0.2 * expected,
            "{name}: {expected:.0} expected, off by {error:.0}"
        );
    }
}

fn redis_has_perfs_top_functions() {
    let (server, client, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let redis = Redis::start(&server, "");
    let _load = redis.load(&client);
    assert_same_top_functions(&record(&server, &scratch, "sleep 3"), &scratch);
}

fn rustc_has_perfs_top_functions() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let report = record(&cgroup, &scratch, &in_cgroup(&cgroup, &real::rustc(&scratch)));
    assert_same_top_functions(&report, &scratch);
    assert!(
        report.user_share(|row| row["symbol"].as_str().is_some_and(|name| name.starts_with("_R")))
            == 0.0
    );
}
