//! Measures conditional branches with hardware breakpoints, in short bursts on a budget.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::resolve::Target as Branch;
use crate::sys::breakpoint;
use crate::sys::loader::Program;
use crate::sys::perf::{PerfEvent, Target};

/// The share of a thread's CPU time that its hits may take.
const BUDGET: f64 = 0.0125;
/// x86-64 has four debug registers.
const AT_ONCE: usize = 4;
const MOST_THREADS: usize = 16;
/// A breakpoint that is set slows each context switch of its thread, even if it is never hit.
const BURST: Duration = Duration::from_millis(20);

pub struct Prober {
    program: Program,
    /// The CPU time of one hit.
    cost: Duration,
    /// The CPU time that each thread had used when it was last sampled.
    used: HashMap<u32, Duration>,
}

fn cpu_time(thread: u32) -> Option<Duration> {
    let stat = procfs::process::Process::new(thread as i32)
        .ok()?
        .task_from_tid(thread as i32)
        .ok()?
        .stat()
        .ok()?;
    Some(Duration::from_secs(stat.utime + stat.stime) / procfs::ticks_per_second() as u32)
}

impl Prober {
    /// Times hits on a function of its own: in a virtual machine they cost ten times as much.
    pub fn new(program: Program) -> Result<Self> {
        const CALLS: u32 = 50;
        let mut prober = Self { program, cost: Duration::ZERO, used: HashMap::new() };
        let event = prober.set(0, breakpoint::trial_address(), 10 * CALLS);
        let event = event.context("--probe-branches needs hardware breakpoints; `agent doctor` says whether this host has them")?;
        let time = |_| {
            let start = Instant::now();
            (0..CALLS).for_each(|_| breakpoint::call_trial());
            start.elapsed() / CALLS
        };
        let mut costs = [0, 1, 2].map(time);
        costs.sort_unstable();
        prober.cost = costs[1].max(Duration::from_micros(1));
        // Some arm64 kernels do not step over a breakpoint that has a BPF program.
        let hits = event.read().map_or(0, |reading| reading.count);
        ensure!(
            hits == u64::from(3 * CALLS),
            "--probe-branches cannot work here: a breakpoint fired {hits} times for {} calls",
            3 * CALLS
        );
        Ok(prober)
    }

    /// The kernel turns the breakpoint off after `hits`, whatever becomes of the agent.
    fn set(&self, thread: u32, address: u64, hits: u32) -> std::io::Result<PerfEvent> {
        let mut attr = breakpoint::attr(address);
        attr.__bindgen_anon_1.sample_period = 1;
        let event = PerfEvent::open(attr, Target::Thread(thread), None)?;
        event.attach(self.program.as_fd())?;
        event.enable_for(hits)?;
        Ok(event)
    }

    /// Probes the hottest branches of the busiest threads, with the time that they have earned.
    pub fn burst(&mut self, mut branches: Vec<Branch>) {
        branches.sort_unstable_by_key(|branch| (branch.thread, std::cmp::Reverse(branch.heat)));
        let mut threads: Vec<_> = branches.chunk_by(|a, b| a.thread == b.thread).collect();
        threads.sort_by_key(|branches| std::cmp::Reverse(branches[0].heat));
        let (before, mut events) = (std::mem::take(&mut self.used), Vec::new());
        for branches in threads.into_iter().take(MOST_THREADS) {
            let (thread, hottest) = (branches[0].thread, &branches[..branches.len().min(AT_ONCE)]);
            let Some(used) = cpu_time(thread) else { continue };
            self.used.insert(thread, used);
            let earned = used.saturating_sub(before.get(&thread).copied().unwrap_or(used));
            let (hits, heat) = (
                earned.div_duration_f64(self.cost) * BUDGET,
                hottest.iter().map(|it| it.heat).sum::<u64>(),
            );
            // Half is shared evenly, since a branch at the end of a cheap block can run as often as any.
            let share = |branch: &Branch| {
                (branch.heat as f64 / heat as f64).midpoint(1.0 / hottest.len() as f64)
            };
            let budgets =
                hottest.iter().map(|branch| (branch.address, (hits * share(branch)) as u32));
            // The thread may have gone, or a debugger may have its registers.
            events.extend(
                budgets
                    .filter(|(_, hits)| *hits > 0)
                    .filter_map(|(address, hits)| self.set(thread, address, hits).ok()),
            );
        }
        if !events.is_empty() {
            std::thread::sleep(BURST);
        }
    }
}
