//! Ways in which agents fail in the field, beyond those that the tests of each feature cover.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Instant;

use agent_tests::agent::{self, Report, Trace, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::rig::Feature;
use agent_tests::workload::{self, Process, Workload};
use agent_tests::{Scratch, command};
use rustix::process::{Resource, Signal};

use crate::command::children;
use crate::limits::limit;
use crate::{assert_near, pause};

crate::tests! {
    a_kill_at_any_moment_leaves_nothing_behind: [Root],
    a_death_while_saving_leaves_the_old_file_and_no_other: [Root],
    agents_that_start_at_once_keep_their_own_cgroups: [Root, Native],
    two_agents_agree_and_outlive_a_third: [Root],
    the_mapped_code_is_annotated_after_its_file_is_replaced: [Root],
    fifty_thousand_stacks_are_each_right_or_counted_as_lost: [Root, Native],
    shrunk_maps_lose_stacks_openly_and_recover: [Root],
    a_huge_program_outside_the_selection_costs_no_memory: [Root, Native],
    fields_are_found_where_this_kernel_has_them_without_tracefs: [Root],
}

/// The numbers that a process's descriptors have under `key`.
fn descriptor_numbers(process: &Process, key: &str) -> Vec<u64> {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", process.0.id())).unwrap().flatten();
    let infos: String =
        descriptors.filter_map(|info| fs::read_to_string(info.path()).ok()).collect();
    infos.lines().filter_map(|line| line.strip_prefix(key)?.trim().parse().ok()).collect()
}

/// Its programs and maps, each with the `bpf` command that opens it by id. A perf event or a link
/// that lived on would keep its program.
fn bpf_objects(process: &Process) -> Vec<(u32, u64)> {
    let of_kind =
        |(command, key)| descriptor_numbers(process, key).into_iter().map(move |id| (command, id));
    [(13, "prog_id:"), (14, "map_id:")].into_iter().flat_map(of_kind).collect()
}

fn exists(&(command, id): &(u32, u64)) -> bool {
    // SAFETY: the attributes are the id, `next_id` and the flags. A descriptor is closed at once.
    unsafe {
        libc::close(libc::syscall(libc::SYS_bpf, command, &[id as u32, 0, 0], 12) as i32) == 0
    }
}

fn kernel_mounts() -> usize {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let kinds = mounts.lines().filter_map(|line| line.split(' ').nth(2));
    kinds.filter(|kind| ["tracefs", "debugfs", "bpf", "cgroup", "cgroup2"].contains(kind)).count()
}

fn a_kill_at_any_moment_leaves_nothing_behind() {
    let (top, scratch, mounts) = (Cgroup::default(), Scratch::default(), kernel_mounts());
    let line = format!(
        "trace --cgroup {top} -g -e faults,syscalls:sys_enter_close --by fd -d 100ms -o {scratch}/s \
         -- {} spin=20 wait",
        workload::path()
    );
    // The commands of killed agents wait on this pipe, with whatever they have inherited.
    let (input, keeps_commands) = std::io::pipe().unwrap();
    let start = || {
        let mut trace = agent::agent(&line);
        trace.stdin(input.try_clone().unwrap()).stdout(Stdio::null()).stderr(Stdio::null());
        Process::spawn(&mut trace)
    };
    let began = Instant::now();
    assert!(start().0.wait().unwrap().success());
    let (lifetime, moments) = (began.elapsed(), if Feature::Native.is_present() { 16 } else { 4 });

    let attached =
        Trace::spawn(agent::agent(&line.replace("-d 100ms", "")).stdin(input.try_clone().unwrap()));
    let mut objects = bpf_objects(&attached.process);
    assert!(objects.len() > 12 && objects.iter().all(exists));
    drop(attached);
    assert_eq!(children(&top), 1);
    for moment in 0..moments {
        let doomed = start();
        std::thread::sleep(lifetime * moment / moments);
        objects.extend(bpf_objects(&doomed));
        drop(doomed);
        // Only a kill between the last two steps of saving leaves a second file, which is whole.
        for file in fs::read_dir(scratch.to_string()).unwrap().flatten() {
            agent::json(&format!("report {}", file.path().display()));
        }
    }
    assert!((0..600).any(|_| !(pause(50), objects.iter().any(exists)).1), "an object is left");
    assert_eq!(kernel_mounts(), mounts);

    drop(keeps_commands);
    let next = format!("trace --cgroup {top} --sample none -- {}", workload::path());
    assert!((0..20).any(|_| (agent::text(&next), children(&top)).1 == 0), "a cgroup is left");
}

/// SIGXFSZ ends a process as abruptly as SIGKILL does, and at a chosen byte of its file.
fn a_death_while_saving_leaves_the_old_file_and_no_other() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    fs::write(format!("{scratch}/s"), "precious").unwrap();
    for bytes in [0, 10, 60] {
        let mut trace = agent::agent(&format!("trace --cgroup {cgroup} -d 1ms -o {scratch}/s"));
        limit(limit(&mut trace, Resource::Core, 0), Resource::Fsize, bytes);
        assert_eq!(trace.output().unwrap().status.signal(), Some(libc::SIGXFSZ));
        assert_eq!(fs::read_to_string(format!("{scratch}/s")).unwrap(), "precious");
        assert_eq!(fs::read_dir(scratch.to_string()).unwrap().count(), 1);
    }
}

/// Each looks for leftovers while the others are making their cgroups.
fn agents_that_start_at_once_keep_their_own_cgroups() {
    let top = Cgroup::default();
    // A killed agent's command may have made cgroups of its own.
    fs::create_dir_all(format!("{top}/agent-trace-killed/inner")).unwrap();
    let run = |pages: u64| {
        let mut trace = agent::agent(&format!(
            "trace --format json --sample none -- {} touch={pages}",
            workload::path()
        ));
        let report = Report::parse(&agent_tests::output(top.adopt(&mut trace)));
        assert_near("its command", report.own(report.paths()[0], "page-faults"), pages, 2.0);
    };
    std::thread::scope(|scope| {
        (1..=8).for_each(|n| drop(scope.spawn(move || run(10_000 + n * 1000))))
    });
    assert_eq!(children(&top), 0);
}

fn two_agents_agree_and_outlive_a_third() {
    let (cgroup, close) = (Cgroup::default(), "syscalls:sys_enter_close");
    let half = "touch=1000 close=50:999 wait";
    let mut workload = Workload::start(&cgroup, &format!("wait {half} {half}"));
    let [first, third, second] = ["cpu", "cpu", "cgroup"].map(|scope| {
        Trace::start(&format!(
            "--cgroup {cgroup} --scope {scope} -e faults,{close} --by fd --sample faults -c 1"
        ))
    });
    workload.step();
    drop(third);
    workload.step();
    let [first, second] = [first, second].map(Trace::stop);
    for report in [&first, &second] {
        assert_eq!((report.hits_in("touch_quickly"), report.own(&cgroup.path, close)), (2000, 100));
    }
    for part in ["cgroups", "breakdowns"] {
        assert_eq!(first.0[part], second.0[part]);
    }
}

fn the_mapped_code_is_annotated_after_its_file_is_replaced() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    for is_seen_first in [false, true] {
        fs::copy(workload::path(), format!("{scratch}/app")).unwrap();
        let steps = format!("exec={scratch}/app wait spin=150 wait spin=150 wait");
        let mut workload = Workload::start(&cgroup, &steps);
        let trace = Trace::start(&format!("--cgroup {cgroup} -o {scratch}/s"));
        is_seen_first.then(|| workload.step());
        // As a package manager does it.
        fs::copy(agent_tests::program("agent"), format!("{scratch}/new")).unwrap();
        fs::rename(format!("{scratch}/new"), format!("{scratch}/app")).unwrap();
        workload.step();
        trace.stop().assert_hot("spin");
        crate::annotate::assert_spin_is_annotated(&format!("{scratch}/s"));
    }
}

/// Checks the stacks of the step `paths=COUNT`, and returns how many of them a snapshot has.
fn right_paths(snapshot: &str, count: u64) -> u64 {
    let stacks = crate::imports::folded(snapshot);
    let paths = stacks.iter().filter(|(stack, _)| stack.ends_with(";path_end"));
    // That is what remains of a stack that was lost.
    let paths = paths.filter(|(stack, _)| *stack != "[truncated];path_end");
    let (mut numbers, mut cut) = (BTreeSet::new(), 0);
    for (stack, hits) in paths {
        let calls = stack.rsplit(';').filter(|name| ["path_zero", "path_one"].contains(name));
        let bits: String = calls.map(|name| if name == "path_one" { '1' } else { '0' }).collect();
        let number = u64::from_str_radix(&format!("{bits:0<16}"), 2).unwrap_or(count);
        // A small map has no room for all of a stack's pages, and then only the high bits are left.
        let is_cut = stack.starts_with("[truncated];");
        let is_whole = bits.len() == 16 && (is_cut || stack.starts_with("_start;"));
        let is_sound = match is_whole {
            true => numbers.insert(number) && *hits == 1,
            false => is_cut && bits.len() < 16,
        };
        assert!(is_sound && number < count, "{stack} {hits}");
        cut += if is_whole { 0 } else { *hits };
    }
    numbers.len() as u64 + cut
}

fn fifty_thousand_stacks_are_each_right_or_counted_as_lost() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let mut workload = Workload::start(&cgroup, "paths=1 wait paths=50000 wait");
    let trace =
        Trace::start(&format!("--cgroup {cgroup} -g --sample faults:u -c 1 -o {scratch}/s"));
    workload.step();
    let report = trace.stop();
    let kept = right_paths(&format!("{scratch}/s"), 50_000);
    let lost = number(&report.0["lost"]["stacks_map"]) + number(&report.0["lost"]["backlog"]);
    // The workload's own start and end can fault too.
    assert!(kept > 10_000 && (50_000..50_010).contains(&(kept + lost)), "{kept} and {lost}");
    assert_eq!(report.hits_in("path_end"), 50_000);
}

fn shrunk_maps_lose_stacks_openly_and_recover() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let mut workload =
        Workload::start(&cgroup, "pin=0 paths=1 wait paths=500 wait uneven=100 wait");
    let trace = Trace::start(&format!(
        "--cgroup {cgroup} -g --sample faults:u -c 1 --map-entries 8 -o {scratch}/s"
    ));
    // A stopped agent cannot empty its maps.
    trace.process.signal(Signal::STOP);
    pause(50);
    workload.step();
    trace.process.signal(Signal::CONT);
    pause(1000);
    workload.step();
    let (report, snapshot) = (trace.stop(), format!("{scratch}/s"));
    assert!((1..=8).contains(&right_paths(&snapshot, 500)) && report.hits_in("path_end") == 500);
    let stacks = crate::imports::folded(&snapshot);
    assert!(
        stacks.keys().any(|stack| stack.contains(";workload::run;") && stack.contains(";touch_"))
    );

    let lost = |map: &str| number(&report.0["lost"][map]);
    let faults = report.hits(|_| true) + lost("samples_map");
    let kept = stacks.iter().filter(|(stack, _)| stack.split(';').count() > 2);
    assert_eq!(kept.map(|(_, hits)| hits).sum::<u64>() + lost("stacks_map"), faults);
    assert_near("the faults", faults, 500 + 101 * 100, 0.5);
    assert!(agent::text(&format!("report {snapshot}")).contains("the stacks map was full"));
}

/// The most that a process has had in memory, with the BPF maps that the kernel holds for it.
fn memory(process: &Process) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.0.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let maps: u64 = descriptor_numbers(process, "memlock:").iter().sum();
    assert!(maps > 0);
    maps + 1024 * peak.trim_end_matches("kB").trim().parse::<u64>().unwrap()
}

fn a_huge_program_outside_the_selection_costs_no_memory() {
    let (selected, outside, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    crate::limits::write_with_symbols_of(&format!("{scratch}/huge"), 400 << 20);
    let trace = Trace::start(&format!("--cgroup {selected}"));
    Workload::run(&selected, "spin=100");
    Workload::run(&outside, &format!("exec={scratch}/huge spin=1000"));
    let most = (48 + 4 * agent_tests::rig::cpus() as u64) << 20;
    assert!(memory(&trace.process) < most, "{} bytes", memory(&trace.process));
    assert_eq!(trace.stop().hits(|row| row["object"] == format!("{scratch}/huge")), 0);
}

/// The names in `sched_process_fork` are arrays up to Linux 6.12 and `__data_loc` in Linux 7, which
/// also moves its pids.
fn fields_are_found_where_this_kernel_has_them_without_tracefs() {
    let cgroup = Cgroup::default();
    let mut parent = Workload::start(&cgroup, "name=forker wait run=3 wait");
    let trace = Trace::spawn(&mut command(&format!(
        "{} mount=tmpfs::/sys/kernel/tracing exec={} trace --format json --cgroup {cgroup} \
         -e sched:sched_process_fork --filter 'child_comm == \"forker\" && child_pid != 0' \
         --by parent_comm,parent_pid,common_pid",
        workload::path(),
        agent_tests::program("agent").display()
    )));
    parent.step();
    let report = trace.stop();
    let [row] = report.list("breakdowns") else { panic!("{}", report.0) };
    assert_eq!((&row["key"]["parent_comm"], number(&row["count"])), (&"forker".into(), 3));
    assert_eq!(row["key"]["parent_pid"], row["key"]["common_pid"]);
}
