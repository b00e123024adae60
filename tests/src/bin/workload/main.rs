//! A workload with known true answers. Each argument is one step: `NAME` or `NAME=VALUE`.

mod code;
mod system;

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

fn main() {
    run(&std::env::args().skip(1).collect::<Vec<_>>());
}

fn run(steps: &[String]) {
    for (index, step) in steps.iter().enumerate() {
        let (name, value) = step.split_once('=').unwrap_or((step, ""));
        let number = || value.parse::<u64>().unwrap();
        let rest = &steps[index + 1..];
        match name {
            // Says so, and waits for a line.
            "wait" => {
                println!("waiting");
                std::io::stdin().read_exact(&mut [0]).unwrap();
            }
            "say" => println!("{value}"),
            "exit" => std::process::exit(number() as i32),
            "ids" => println!("{}", rustix::process::getuid().as_raw()),

            // Each of these uses that many milliseconds of CPU time.
            "spin" => code::for_milliseconds(number(), || code::spin(20_000)),
            "split" => code::for_milliseconds(number(), code::split),
            "libc" => code::for_milliseconds(number(), code::in_libc),
            "vdso" => code::for_milliseconds(number(), code::in_vdso),
            "kernel" => code::for_milliseconds(number(), code::in_kernel),
            "anonymous" => code::in_anonymous_memory(number()),
            "library" => code::in_library(value),
            // Twice that many instructions.
            "loop" => code::spin(number()),

            // That many page faults: in user code, in kernel code, and in two functions at two paces.
            "touch" => code::touch(number()),
            "fill" => code::fill(number()),
            "uneven" => code::touch_unevenly(number()),
            "sleep" => (0..number()).for_each(|_| std::thread::sleep(Duration::from_millis(1))),
            "pin" => system::pin(number()),
            "hop" => (1..=number()).for_each(|hop| system::pin(hop % 2)),

            "join" => system::join(value.as_ref()),
            "visit" => system::visit_new_cgroups(value),
            "mount" => system::mount_privately(value),
            "chroot" => std::os::unix::fs::chroot(value).unwrap(),
            "remove" => std::fs::remove_file(value).unwrap(),
            "hold-counters" => system::hold_counters(number()),

            // These decide where the remaining steps run.
            "exec" => panic!("{}", Command::new(value).args(rest).exec()),
            "times" => {
                let run =
                    || Command::new(std::env::current_exe().unwrap()).args(rest).status().unwrap();
                return (0..number()).for_each(|_| assert!(run().success()));
            }
            "fork" => system::continue_in_child(),
            "pid-namespace" => system::enter_pid_namespace(),
            "thread" => return std::thread::scope(|scope| drop(scope.spawn(|| run(rest)))),
            "orphan-thread" => {
                let rest = rest.to_vec();
                std::thread::spawn(move || {
                    run(&rest);
                    std::process::exit(0)
                });
                system::end_this_thread();
            }
            _ => panic!("unknown step {step}"),
        }
    }
}
