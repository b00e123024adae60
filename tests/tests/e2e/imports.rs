//! perf.data files that this host's perf makes.

use std::collections::BTreeMap;
use std::fs;

use agent_tests::agent::{self, Report, assert_fails};
use agent_tests::cgroup::Cgroup;
use agent_tests::{Scratch, command, output, workload};

crate::tests! {
    every_form_of_recording_has_perfs_samples: [Root, Tools],
    call_chains_are_those_of_perf_script: [Root, Tools],
    callers_that_are_left_out_are_noted: [Root, Tools],
    each_member_of_a_sampled_group_has_perfs_periods: [Root, Tools],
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

/// `last` ends with its call, so it returns to the first byte of whatever follows it. `blind` does
/// what code without frame pointers may do.
const CALLER: &str = r#"
    #include <fcntl.h>
    #include <pthread.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    void leaf(void) { for (volatile int i = 0; i < 30000000; i++); }
    void in_kernel(void) { static char bytes[1 << 24]; read(open("/dev/urandom", O_RDONLY), bytes, sizeof bytes); }
    void deep(int depth) { if (depth) deep(depth - 1); else leaf(); }
    void blind(void) { asm("push %rbp; xor %ebp, %ebp; call leaf; pop %rbp"); }
    void *second(void *unused) { leaf(); return unused; }
    __attribute__((noreturn)) void end(void) { leaf(); for (;;) syscall(SYS_exit_group, 0); }
    void last(void) { end(); }
    int main(void) {
        pthread_t thread;
        pthread_create(&thread, 0, second, 0);
        deep(2), deep(200), blind(), in_kernel();
        pthread_join(thread, 0);
        last();
    }
"#;

/// The hits of each stack of a file that has one cgroup, with its names from the root.
pub fn folded(arguments: &str) -> BTreeMap<String, u64> {
    let text = agent::text(&format!("export --format folded --weight hits {arguments}"));
    let stacks = text.lines().map(|line| line.split_once(';').unwrap().1.rsplit_once(' ').unwrap());
    stacks.map(|(stack, hits)| (stack.into(), hits.parse().unwrap())).collect()
}

fn call_chains_are_those_of_perf_script() {
    let scratch = Scratch::default();
    fs::write(format!("{scratch}/app.c"), CALLER).unwrap();
    output(&mut command(&format!("gcc -O0 -pthread {scratch}/app.c -o {scratch}/app")));
    record(&format!("-e cpu-clock -g -o {scratch}/p"), &format!("{scratch}/app"), "/dev/null");
    let ours = folded(&format!("{scratch}/p"));
    for (root, end) in [
        ("__libc_start_call_main;", "main;deep;deep;deep;leaf"),
        ("__libc_start_call_main;", "main;last;end;leaf"),
        ("start_thread;", "second;leaf"),
        ("[truncated];blind;", "leaf"),
        ("[truncated];deep;", "deep;deep;deep;deep;leaf"),
    ] {
        let is_it = |stack: &String| stack.starts_with(root) && stack.ends_with(end);
        assert!(ours.keys().any(is_it), "no {root}...{end} in {ours:#?}");
    }

    // perf has other names for the C library's aliases, and looks up a return address as it is.
    let script = format!("perf script --no-inline -F ip,sym,dso -i {scratch}/p");
    let (script, mut theirs) = (output(&mut command(&script)), BTreeMap::new());
    let compared = "main deep blind second last end leaf do_syscall_64 ksys_read vfs_read";
    let is_compared = |name: &&str| compared.split(' ').any(|known| known == *name);
    for sample in script.split_terminator("\n\n") {
        let names = sample.lines().rev().filter_map(|line| line.split_whitespace().nth(1));
        let stack = Vec::from_iter(names.filter(is_compared)).join(";");
        *theirs.entry(stack.replace("main;main", "main;last")).or_insert(0) += 1;
    }
    let mut sums = BTreeMap::new();
    for (stack, hits) in &ours {
        let stack = Vec::from_iter(stack.split(';').filter(is_compared)).join(";");
        *sums.entry(stack).or_insert(0) += hits;
    }
    assert_eq!(sums, theirs);
    assert!(theirs.keys().any(|stack| stack.starts_with("main") && stack.ends_with("vfs_read")));
}

fn callers_that_are_left_out_are_noted() {
    let scratch = Scratch::default();
    let line = format!("{} spin=50", workload::path());
    for (mode, is_noted) in [("fp", false), ("dwarf,512", true)] {
        record(&format!("-e cpu-clock --call-graph {mode} -o {scratch}/p"), &line, "/dev/null");
        let notes = agent::json(&format!("report {scratch}/p")).0["notes"].to_string();
        assert_eq!(notes.contains("(--call-graph dwarf)"), is_noted, "{notes}");
    }
    let stacks = folded(&format!("{scratch}/p"));
    assert!(stacks.keys().any(|stack| stack.starts_with("[truncated];spin")), "{stacks:?}");
}

fn each_member_of_a_sampled_group_has_perfs_periods() {
    let scratch = Scratch::default();
    let line = format!("{} touch=30000 spin=100", workload::path());
    record(&format!("-e {{cpu-clock,page-faults}}:S -g -o {scratch}/p"), &line, "/dev/null");
    let mut theirs = BTreeMap::<_, [u64; 2]>::new();
    let script = output(&mut command(&format!("perf script -G -F period,event -i {scratch}/p")));
    for (period, event) in script.lines().filter_map(|line| line.trim().split_once(' ')) {
        let sums = theirs.entry(event.trim().trim_end_matches(':')).or_default();
        *sums = [sums[0] + 1, sums[1] + period.parse::<u64>().unwrap()];
    }
    let (report, mut ours) = (agent::json(&format!("report {scratch}/p")), BTreeMap::new());
    for row in report.list("functions") {
        let sums: &mut [u64; 2] = ours.entry(row["event"].as_str().unwrap()).or_default();
        *sums = [sums[0] + agent::number(&row["hits"]), sums[1] + agent::number(&row["period"])];
    }
    assert_eq!(ours, theirs);
    crate::assert_near("the member's periods", ours["page-faults"][1], 30_000, 2.0);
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
