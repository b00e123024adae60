//! A workload with known true answers. Each argument is one step: `NAME` or `NAME=VALUE`.

mod calls;
mod code;
mod paths;
mod system;
mod tree;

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
                if std::io::stdin().read_exact(&mut [0]).is_err() {
                    return;
                }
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
            "thirty" => code::for_milliseconds(number(), || code::thirty_percent(20_000)),
            // That many turns under the parent's ptrace, and then the end.
            "stepped" => system::under_ptrace(|| code::thirty_percent(number())),
            // Twice that many instructions.
            "loop" => code::spin(number()),

            // That many page faults: in user code, in kernel code, and in two functions at two paces.
            "touch" => code::touch(number()),
            "fill" => code::fill(number()),
            "uneven" => code::touch_unevenly(number()),
            // That many page faults, each with a stack of its own.
            "paths" => paths::walk(number()),
            "tree" => tree::main(),
            "sleep" => (0..number()).for_each(|_| std::thread::sleep(Duration::from_millis(1))),
            "pin" => system::pin(number()),
            "hop" => (1..=number()).for_each(|hop| system::pin(hop % 2)),

            // `COUNT:VALUE`: that many calls, each with that descriptor, path, size or signal.
            "close" => calls::repeat(value, |fd| calls::close(fd.parse().unwrap())),
            "open" => calls::repeat(value, |path| drop(std::fs::File::open(path))),
            "read" => calls::repeat(value, |size| calls::read(size.parse().unwrap())),
            "raise" => calls::repeat(value, |signal| calls::raise(signal.parse().unwrap())),
            "close-each" => (0..number()).for_each(|fd| calls::close(1000 + fd as i32)),
            "name" => calls::rename(value),
            "variety" => calls::variety(),
            "count-closes" => calls::count_own_closes(number()),
            "time-close" => calls::time_close(number() as i32),
            "time-switch" => calls::time_switch(value),
            "time-thirty" => calls::time_interruptions(number(), || code::thirty_percent(500)),
            "echo" => calls::echo(),
            "cat" => print!("{}", std::fs::read_to_string(value).unwrap()),

            "join" => system::join(value.as_ref()),
            "visit" => system::visit_new_cgroups(value),
            "mount" => system::mount_privately(value),
            "remove" => std::fs::remove_file(value).unwrap(),

            // These decide where the remaining steps run.
            "exec" => panic!("{}", Command::new(value).args(rest).exec()),
            "times" => {
                let run =
                    || Command::new(std::env::current_exe().unwrap()).args(rest).status().unwrap();
                return (0..number()).for_each(|_| assert!(run().success()));
            }
            "run" => (0..number()).for_each(|_| {
                assert!(Command::new(std::env::current_exe().unwrap()).status().unwrap().success())
            }),
            "fork" => system::continue_in_child(),
            "enter" => system::enter_namespaces_of(number()),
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
