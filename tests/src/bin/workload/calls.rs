//! Steps that make known system calls, and that time them.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::time::Instant;

/// `COUNT:VALUE`.
pub fn repeat(argument: &str, mut call: impl FnMut(&str)) {
    let (count, value) = argument.split_once(':').unwrap();
    (0..count.parse::<u64>().unwrap()).for_each(|_| call(value));
}

/// `fd` must not be open.
pub fn close(fd: i32) {
    // SAFETY: the call fails, and changes nothing.
    unsafe { libc::syscall(libc::SYS_close, fd) };
}

pub fn read(size: usize) {
    File::open("/dev/zero").unwrap().read_exact(&mut vec![0; size]).unwrap();
}

/// `signal` must be one that is ignored by default.
pub fn raise(signal: i32) {
    // SAFETY: the signal has no effect.
    unsafe { libc::kill(libc::getpid(), signal) };
}

pub fn rename(name: &str) {
    fs::write("/proc/thread-self/comm", name).unwrap();
}

/// Events with fields of each size and sign, for filters to choose among.
pub fn variety() {
    for (turn, name) in
        ["alpha", "beta", "alphabet", "a[b]c", "x*y", "Beta-2"].into_iter().enumerate()
    {
        fs::write("/proc/self/oom_score_adj", (100 * turn).to_string()).unwrap();
        rename(name);
        for _ in 0..=turn {
            raise([libc::SIGURG, libc::SIGWINCH, libc::SIGCHLD][turn % 3]);
            read(1 << (3 * turn));
            close(900 + turn as i32);
            drop(File::open(format!("/absent/{name}")));
            drop(std::net::TcpListener::bind(["127.0.0.1:0", "[::1]:0"][turn % 2]));
            let file = tempfile::tempfile().unwrap();
            if turn % 2 == 0 { file.lock() } else { file.lock_shared() }.unwrap();
        }
        std::process::Command::new(["/bin/true", "/usr/bin/true"][turn % 2]).status().unwrap();
    }
}

/// Prints how many of its own calls of `close` a perf counter sees. tracefs must be mounted.
pub fn count_own_closes(calls: u64) {
    let mut counter = agent_tests::perf_event::tracepoint("syscalls/sys_enter_close", 0, -1);
    (0..calls).for_each(|_| close(999));
    let mut count = [0; 8];
    counter.read_exact(&mut count).unwrap();
    println!("{}", u64::from_ne_bytes(count));
}

/// Prints the nanoseconds of one operation in the quickest batch, and how many there were in all.
fn print_cost(batches: u32, operations: u32, mut batch: impl FnMut()) {
    let time = |_| {
        let start = Instant::now();
        batch();
        start.elapsed()
    };
    let quickest = (0..batches).map(time).min().unwrap();
    println!("{} {}", quickest.as_nanos() as f64 / f64::from(operations), batches * operations);
}

pub fn time_close(fd: i32) {
    print_cost(100, 10_000, || (0..10_000).for_each(|_| close(fd)));
}

/// Times the switches to and from a partner in the cgroup `partners`, on the same CPU.
pub fn time_switch(partners: &str) {
    let mut partner = std::process::Command::new(std::env::current_exe().unwrap());
    partner.args([format!("join={partners}"), "echo".into()]);
    let mut partner = partner
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let (mut to, mut from) = (partner.stdin.take().unwrap(), partner.stdout.take().unwrap());
    print_cost(100, 2000, || {
        for _ in 0..1000 {
            to.write_all(&[0]).and_then(|()| from.read_exact(&mut [0])).unwrap();
        }
    });
    drop(to);
    partner.wait().unwrap();
}

pub fn echo() {
    while rustix::io::read(std::io::stdin(), &mut [0]) == Ok(1) {
        rustix::io::write(std::io::stdout(), &[0]).unwrap();
    }
}

/// Repeats a microsecond of work, and prints the thousandths of the time that went in the turns
/// that took three times as long as the usual one. A neighbour's noise slows all turns alike.
pub fn time_interruptions(milliseconds: u64, work: impl Fn()) {
    let (mut turns, start) = (vec![1_u32; 20_000_000], Instant::now());
    let (mut before, mut count) = (start, 0);
    while before - start < std::time::Duration::from_millis(milliseconds) && count < turns.len() {
        work();
        let now = Instant::now();
        (turns[count], before, count) = ((now - before).as_nanos() as u32, now, count + 1);
    }
    let usual = *turns[..count].select_nth_unstable(count / 2).1;
    let lost: u64 = turns[..count]
        .iter()
        .filter(|turn| **turn > 3 * usual)
        .map(|turn| u64::from(turn - usual))
        .sum();
    println!("{}", 1000.0 * lost as f64 / (before - start).as_nanos() as f64);
}
