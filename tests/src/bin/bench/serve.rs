//! What the daemon costs at its defaults, on a node with 1,000 cgroups and no idle CPU.

use std::os::fd::{FromRawFd, OwnedFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use agent_tests::cgroup::Cgroup;
use agent_tests::daemon::{CPU, Daemon, Metrics};
use agent_tests::kubelet::{Logs, container_id, uid};
use agent_tests::workload::Workload;
use agent_tests::{Scratch, rig};

use crate::table::{Compare, race};
use crate::usage::map_bytes;

const PODS: usize = 200;
const CONTAINERS: usize = 4;

/// The kernel times every BPF program until this is closed.
fn time_programs() -> OwnedFd {
    const BPF_ENABLE_STATS: i32 = 32;
    // SAFETY: the attributes are one number, and a call that succeeds returns a new descriptor.
    unsafe {
        let fd = libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &0_u32, 4);
        assert!(fd >= 0, "{}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(fd as i32)
    }
}

/// The containers, and then the pods.
fn node(pods: &Cgroup, logs: &Logs) -> (Vec<Cgroup>, Vec<Cgroup>) {
    let (mut containers, mut all) = (Vec::new(), Vec::new());
    for number in 0..PODS {
        let name = format!("shop/web-6d4cf56db6-{number:05}");
        let pod = pods.child(&format!("kubepods-pod{}.slice", uid(number).replace('-', "_")));
        logs.add_pod(&name, &uid(number));
        for index in 0..CONTAINERS {
            let id = container_id(number * CONTAINERS + index);
            logs.add_container(&name, &format!("container-{index}"), &id);
            containers.push(pod.child(&format!("cri-containerd-{id}.scope")));
        }
        all.push(pod);
    }
    (containers, all)
}

/// A minute has one interval of the history, and four scrapes.
fn measure(top: &Cgroup, logs: &Logs, busy: &[Cgroup]) -> [f64; 5] {
    let mut spinners = Vec::from_iter(busy.iter().map(|cgroup| {
        let spinner = Workload::start(cgroup, "wait split=3600000");
        // Hundreds of equals would make a scrape wait its turn behind them all.
        let (pid, priority) = (spinner.pid() as i32, libc::sched_param { sched_priority: 0 });
        // SAFETY: the parameters outlive the call.
        unsafe {
            libc::sched_setscheduler(
                pid,
                if busy.len() > rig::cpus() { libc::SCHED_IDLE } else { 0 },
                &priority,
            )
        };
        spinner
    }));
    spinners.iter_mut().for_each(|spinner| _ = spinner.release());
    let (scratch, _timing) = (Scratch::default(), time_programs());
    let daemon = Daemon::start(&scratch, &format!("--cgroup {top} --pod-logs {logs}"));
    sleep(Duration::from_secs(10));

    let (before, start) = (daemon.metrics(), Instant::now());
    let scrapes = [(); 4].map(|()| (sleep(Duration::from_secs(15)), daemon.metrics()).1);
    let (after, seconds) = (&scrapes[3], start.elapsed().as_secs_f64());
    let share = |name| (after.sum(name, &[]) - before.sum(name, &[])) / seconds;
    assert_eq!(after.values(CPU, &[("namespace", "shop")]).len(), PODS * (1 + CONTAINERS));
    assert!(
        share(CPU) > 0.0 && share(CPU) < 1.01 * rig::cpus() as f64,
        "it counted {} CPUs",
        share(CPU)
    );
    assert!(after.sum("agent_history_bytes", &[]) > 0.0);

    let mut scrapes = [(); 11].map(|()| {
        sleep(Duration::from_millis(300));
        let (start, page) = (Instant::now(), daemon.page());
        let milliseconds = start.elapsed().as_secs_f64() * 1e3;
        Metrics::parse(&page).assert_no_decrease(after);
        milliseconds
    });
    scrapes.sort_by(f64::total_cmp);
    let memory = daemon.memory("VmHWM") + map_bytes(daemon.pid()) as f64 / f64::from(1 << 20);
    let start = Instant::now();
    daemon.terminate();
    let exit = start.elapsed().as_secs_f64() * 1e3;
    // Each would otherwise wait for a CPU behind those that still spin.
    spinners.iter().for_each(|spinner| spinner.process.signal(rustix::process::Signal::KILL));
    [
        1e3 * share("process_cpu_seconds_total"),
        1e3 * share("agent_bpf_seconds_total"),
        memory,
        scrapes[5],
        exit,
    ]
}

pub fn run() {
    let (top, logs) = (Cgroup::default(), Logs::default());
    let pods = top.child("kubepods.slice");
    let (containers, _pods) = node(&pods, &logs);
    race(
        "serve with 1,000 cgroups; the targets are 5 ms/s (0.5% of a core), 48 MiB, 20 ms and 2,000 ms",
        ["ms/s own", "ms/s BPF", "MiB at peak", "ms a scrape", "ms to exit"],
        1,
        Compare::Ratio,
        &[
            ("one busy container for each CPU", &|| {
                measure(&top, &logs, &containers[..rig::cpus().min(containers.len())])
            }),
            ("800 busy containers", &|| measure(&top, &logs, &containers)),
        ],
    );
}
