//! The commands of the pages for newcomers, run as they stand but for their names and durations.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use agent_tests::agent::{self, Trace};
use agent_tests::cgroup::Cgroup;
use agent_tests::real::Redis;
use agent_tests::workload::{self, Process, Workload};
use agent_tests::{Scratch, command, output};

crate::tests! {
    the_walk_through_finds_what_it_says: [Root, Tools],
    the_commands_for_perf_users_work: [Root, Tools],
}

fn in_scratch(arguments: &str, scratch: &Scratch) -> Command {
    let mut command = agent::agent(&arguments.replace("-d 10s", "-d 1s"));
    command.current_dir(scratch.to_string());
    command.env("AGENT_LISTEN", "127.0.0.1:0").env("AGENT_STATE_DIR", format!("{scratch}/state"));
    command
}

fn the_walk_through_finds_what_it_says() {
    let (shop, clients, scratch) = (Cgroup::default(), Cgroup::default(), Scratch::default());
    let cgroups = ["carts", "sessions"].map(|name| shop.child(name));
    let [carts, sessions] = cgroups.each_ref().map(|cgroup| Redis::start(cgroup, ""));
    let client = |server: &Redis, words: &str| {
        let mut client = command(&format!("redis-cli -h 127.0.0.1 -p {} {words}", server.port));
        clients.adopt(client.stdout(Stdio::null()));
        client
    };
    let repeat = |server, words| Process::spawn(&mut client(server, &format!("-r -1 {words}")));
    let fill =
        r#"EVAL 'for i = 1, 300000 do redis.call("SET", "session:" .. i .. ":web", i) end' 0"#;
    output(&mut client(&sessions, fill));
    let _carts = repeat(&carts, "-i 0.001 INCR cart:7");
    let mut lookups = repeat(&sessions, "-i 0.05 KEYS session:4242:*");

    let page = include_str!("../../../docs/walkthrough.md");
    let lines =
        page.lines().filter_map(|line| line.trim_start_matches("sudo ").strip_prefix("agent "));
    // What each command's output has, which the page must show too.
    let expected: [&[&str]; 6] = [
        &["/sessions", "/carts", "Hottest functions by", "dictNext", "keysCommand"],
        &["Callers of dictNext", "← keysCommand", "← processCommand"],
        &[],
        &["percentages are local period", "mov 0x10(%rax),%rdx"],
        &["/sessions"],
        &["Most changed cgroups", "-100.0%", "keysCommand"],
    ];
    assert_eq!(lines.clone().count(), expected.len());
    for (line, expected) in lines.zip(expected) {
        if line.contains("-o after.snapshot") {
            drop(lookups);
            // The server answers this once it has finished the last lookup.
            output(&mut client(&sessions, "PING"));
            lookups = repeat(&sessions, "-i 0.05 SMEMBERS sessions-of:4242");
        }
        let text = output(&mut in_scratch(&line.replace("shop", &shop.path[1..]), &scratch));
        assert!(expected.iter().all(|it| text.contains(it) && page.contains(it)), "{line}: {text}");
    }
    assert!(fs::read_to_string(format!("{scratch}/before.svg")).unwrap().contains("keysCommand"));
}

fn the_commands_for_perf_users_work() {
    let (cgroup, scratch) = (Cgroup::default(), Scratch::default());
    let script = format!("#!/bin/sh\nexec {} touch=1000 spin=200\n", workload::path());
    fs::write(format!("{scratch}/app"), script).unwrap();
    fs::set_permissions(format!("{scratch}/app"), PermissionsExt::from_mode(0o755)).unwrap();
    fs::create_dir(format!("{scratch}/dir")).unwrap();
    output(
        command("perf record -q -N -g -e cpu-clock -o perf.data ./app")
            .current_dir(scratch.to_string()),
    );
    let mut busy = Workload::start(&cgroup, "wait sleep=600000");
    let pid = busy.release().pid().to_string();

    let quoted = include_str!("../../../docs/perf.md").split('`').skip(1).step_by(2);
    // `top` needs a terminal, and has tests of its own.
    let lines =
        quoted.filter_map(|it| it.strip_prefix("agent ")).filter(|it| !it.starts_with("top"));
    assert!(lines.clone().count() > 25);
    let mut daemons = Vec::new();
    for line in lines {
        let line = line.replace("1234", &pid).replace(" parse", " spin").replace("10s", "100ms");
        let line = line.replace("--cgroup foo", &format!("--cgroup {cgroup}"));
        let mut command = in_scratch(&line, &scratch);
        if line.starts_with("serve") {
            daemons.push(Trace::spawn(&mut command));
            continue;
        }
        let done = command.output().unwrap();
        let said = String::from_utf8_lossy(&done.stderr);
        let lacks_hardware = line.contains("cycles") && said.contains("no hardware counters")
            || line.contains("-j ") && said.contains("branch records");
        let saved = line.split(" -o ").nth(1).and_then(|rest| rest.split(' ').next());
        let result = saved.map_or(Ok(done.stdout), |file| fs::read(format!("{scratch}/{file}")));
        let has_worked = done.status.success() && result.is_ok_and(|bytes| !bytes.is_empty());
        assert!(has_worked || lacks_hardware, "{line}: {said}");
    }
}
