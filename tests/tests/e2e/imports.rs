//! perf.data files that this host's perf makes.

use std::fs;

use agent_tests::agent::{self, Report, assert_fails};
use agent_tests::cgroup::Cgroup;
use agent_tests::{Scratch, command, output, workload};

crate::tests! {
    every_form_of_recording_has_perfs_samples: [Root, Tools],
    lost_records_are_counted: [Root, Tools],
    a_binary_is_found_by_build_id_or_refused: [Root, Tools],
    damage_gives_an_error_or_a_warning: [Root, Tools],
}

fn record(options: &str, line: &str, file: &str) {
    let mut perf = command(&format!("perf record -q -N {options} -- {line}"));
    assert!(perf.stdout(fs::File::create(file).unwrap()).status().unwrap().success(), "{options}");
}

fn every_form_of_recording_has_perfs_samples() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let (file, piped) = (format!("{scratch}/perf.data"), format!("{scratch}/piped"));
    let line = format!("{} join={cgroup} touch=2000 fork split=200 kernel=30", workload::path());
    for options in [
        "-e cpu-clock",
        "-e cpu-clock -z -g",
        "-e cpu-clock -z -o -",
        "-e cpu-clock,page-faults/period=7/ -o -",
        "-e {cpu-clock,page-faults} --buildid-mmap --all-cgroups",
        "-e cpu-clock --all-cgroups --call-graph dwarf,512 -W -d --phys-data -I -R --sample-cpu --running-time",
    ] {
        let is_piped = options.ends_with("-o -");
        record(
            &format!("{options} {}", if is_piped { String::new() } else { format!("-o {file}") }),
            &line,
            &piped,
        );
        let file = if is_piped { &piped } else { &file };
        let report = agent::json(&format!("report {file}"));
        let from_stdin =
            output(agent::agent("report - --format json").stdin(fs::File::open(file).unwrap()));
        assert_eq!(Report::parse(&from_stdin), report, "{options}");

        let theirs = output(
            command("perf script -G -F ip,sym -i -")
                .stdin(fs::File::open(file).unwrap())
                .args(["-i", file]),
        );
        for symbol in ["hot_seventy", "hot_thirty", "touch_quickly"] {
            let hits = theirs.lines().filter(|line| line.ends_with(symbol)).count() as u64;
            assert!(
                report.hits_in(symbol) == hits && (hits > 50 || symbol == "touch_quickly"),
                "{options}: {symbol}"
            );
        }
        assert_eq!(report.hits(|_| true), theirs.lines().count() as u64, "{options}");
        assert!(
            report.hits(|row| row["object"] == "[kernel]" && row["symbol"].is_string()) > 10,
            "{options}"
        );
        let expected = if options.contains("--all-cgroups") { &cgroup.path } else { "/" };
        assert_eq!(
            report.hits(|row| row["symbol"] == "hot_thirty" && row["cgroup"] == expected),
            report.hits_in("hot_thirty")
        );
        assert!(
            agent::text(&format!("annotate {file} hot_thirty")).contains("count_down, inlined")
        );
    }
}

fn lost_records_are_counted() {
    let scratch = Scratch::default();
    record(
        &format!("-e page-faults -c 1 -m 1 --call-graph dwarf,1024 -o {scratch}/p"),
        &format!("{} touch=50000", workload::path()),
        "/dev/null",
    );
    let report = agent::json(&format!("report {scratch}/p"));
    let lost = agent::number(&report.0["lost"]["perf_records"]);
    assert!(lost > 0 && lost + report.hits(|_| true) <= 51_000, "{}", report.0["lost"]);
}

fn a_binary_is_found_by_build_id_or_refused() {
    let (scratch, store) = (Scratch::default(), Scratch::default());
    fs::copy(workload::path(), format!("{scratch}/app")).unwrap();
    record(
        &format!("-e cpu-clock -o {scratch}/p"),
        &format!("{scratch}/app spin=200"),
        "/dev/null",
    );
    fs::create_dir(format!("{store}/some")).unwrap();
    fs::rename(format!("{scratch}/app"), format!("{store}/some/name")).unwrap();
    fs::copy(agent_tests::program("agent"), format!("{scratch}/app")).unwrap();

    let refused = agent::json(&format!("report {scratch}/p"));
    let of_app: Vec<_> = refused
        .list("functions")
        .iter()
        .filter(|row| row["object"] == format!("{scratch}/app"))
        .collect();
    assert!(
        matches!(of_app[..], [row] if row["symbol"].is_null() && row["reason"].as_str().unwrap().contains("another build id"))
    );
    agent::json(&format!("report {scratch}/p --symfs {store}/")).assert_hot("spin");
    assert_fails(
        &mut agent::agent(&format!("report {scratch}/p --symfs {store}/absent")),
        1,
        &["not a directory"],
    );
}

fn damage_gives_an_error_or_a_warning() {
    let scratch = Scratch::default();
    let line = format!("{} spin=30", workload::path());
    record(&format!("-e cpu-clock:u -g --all-cgroups -o {scratch}/plain"), &line, "/dev/null");
    record(&format!("-e cpu-clock:u -z -o {scratch}/packed"), &line, "/dev/null");
    let stepped = crate::branches::stepped(&scratch, agent_tests::stepper::ANY);
    let read = |bytes: &[u8]| {
        fs::write(format!("{scratch}/damaged"), bytes).unwrap();
        let done = agent::agent(&format!("report {scratch}/damaged")).output().unwrap();
        let said = String::from_utf8_lossy(&done.stderr).into_owned();
        assert!(
            done.status.success()
                || (done.status.code() == Some(1) && said.starts_with("error: cannot read")),
            "{said}"
        );
        (done.status.success(), String::from_utf8_lossy(&done.stdout).into_owned())
    };
    for file in [format!("{scratch}/plain"), format!("{scratch}/packed"), stepped] {
        let whole = fs::read(&file).unwrap();
        let cuts: Vec<_> = (1..20).map(|part| read(&whole[..whole.len() * part / 20])).collect();
        assert!(
            cuts.iter().all(
                |(succeeded, text)| !succeeded || text.contains("only a part of the recording")
            ),
            "{file}"
        );
        assert!(cuts.iter().any(|(succeeded, _)| *succeeded), "{file}");
        for at in (8..260).step_by(7).chain((260..whole.len()).step_by(whole.len() / 25)) {
            read(&[&whole[..at], &[0xff], &whole[at + 1..]].concat());
        }
    }
}
