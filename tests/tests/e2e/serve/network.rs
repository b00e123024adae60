//! Who gets profiles and snapshots, and what clients can cost.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use agent_tests::agent::{self, assert_fails};
use agent_tests::cgroup::Cgroup;
use agent_tests::daemon::{CPU, Daemon, TOKEN, history_files, token_option};
use agent_tests::workload::Workload;
use agent_tests::{Scratch, command, output};

use super::metrics::{await_faults, touch};

pub fn code_is_closed_to_all_but_root_and_the_token() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let paths = ["/snapshot", "/debug/pprof/profile?seconds=1", "/debug/pprof/profile?since=1m"];
    // As the kubelet makes it.
    fs::create_dir(format!("{scratch}/state")).unwrap();
    fs::set_permissions(format!("{scratch}/state"), PermissionsExt::from_mode(0o755)).unwrap();
    let daemon = Daemon::start(&scratch, &format!("--cgroup {top}"));
    for token in [None, Some(""), Some(TOKEN)] {
        assert_eq!(paths.map(|path| daemon.get(path, token).0), [403; 3]);
    }
    let stranger = format!("snapshot --state-dir {} -o -", daemon.state);
    assert_fails(&mut agent::unprivileged(&stranger, &scratch), 1, &["only root"]);
    daemon.terminate();
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&history_files(&format!("{scratch}/state"))[0]), 0o600);

    let daemon =
        Daemon::start(&scratch, &format!("--cgroup {top} -F 499 {}", token_option(&scratch)));
    for token in [None, Some(""), Some("s3cre"), Some("s3crett"), Some("S3CRET")] {
        assert_eq!(paths.map(|path| daemon.get(path, token).0), [401; 3]);
    }
    Workload::run(&top, "spin=200");
    let (status, snapshot) =
        daemon.get(&format!("/snapshot?since=5m&cgroup={}", top.path), Some(TOKEN));
    assert_eq!(status, 200);
    fs::write(format!("{scratch}/out"), snapshot).unwrap();
    agent::json(&format!("report {scratch}/out")).assert_hot("spin");
    for (path, status) in [
        ("/unsaved", 404),
        ("/snapshot?pod=no/such", 404),
        ("/snapshot?since=soon", 400),
        ("/debug/pprof/profile?seconds=0", 400),
        ("/debug/pprof/profile?seconds=301", 400),
    ] {
        assert_eq!(daemon.get(path, Some(TOKEN)).0, status, "{path}");
    }
}

pub fn profiles_have_their_own_seconds_and_add_no_files() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let daemon =
        Daemon::start(&scratch, &format!("--cgroup {top} -F 199 {}", token_option(&scratch)));
    let traces = |name: &str, profile: &[u8]| {
        fs::write(format!("{scratch}/{name}"), profile).unwrap();
        output(&mut command(&format!("go tool pprof -symbolize=none -traces {scratch}/{name}")))
    };
    Workload::run(&top, "thirty=200");
    let mut spinner = Workload::start(&top, "wait spin=60000");
    spinner.release();
    let url = format!("http://{}/debug/pprof/profile?seconds=2", daemon.address);
    let answers = std::thread::scope(|scope| {
        let scrapers =
            [(); 8].map(|()| scope.spawn(|| agent_tests::daemon::get(&url, Some(TOKEN))));
        scrapers.map(|scraper| scraper.join().unwrap())
    });
    drop(spinner);
    let with = |status| answers.iter().filter(move |(own, _)| *own == status);
    assert_eq!([200, 429].map(|status| with(status).count()), [4, 4]);
    let next = traces("next", &with(200).next().unwrap().1);
    assert!(
        next.contains("spin") && next.contains(&top.path) && !next.contains("thirty_percent"),
        "{next}"
    );
    assert!(next.contains("workload::main"), "stacks are on by default: {next}");
    let past = traces("past", &daemon.get("/debug/pprof/profile?since=1m", Some(TOKEN)).1);
    assert!(past.contains("spin") && past.contains("thirty_percent"), "{past}");

    // The profiles took nothing from the history.
    assert!(history_files(&daemon.state).is_empty());
    let (report, seconds) = (daemon.snapshot(""), daemon.metrics().sum(CPU, &[]));
    crate::assert_near("CPU time", report.own(&top.path, "cpu-clock"), (seconds * 1e9) as u64, 1.0);
}

pub fn idle_and_slow_clients_keep_nobody_out() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    // A page of 2 MB, which no socket's buffer holds.
    (0..1500).for_each(|number| fs::create_dir(format!("{top}/{number:0250}")).unwrap());
    let (child, daemon) =
        (top.child("child"), Daemon::start(&scratch, &format!("--cgroup {top} --sample none")));
    assert!(daemon.page().len() > 1 << 20);
    let (memory, descriptors) = (daemon.memory("RssAnon"), daemon.descriptors());

    let requests =
        ["", "GET /metrics HTTP/1.1\r\nHost: a\r\n", "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"];
    let _clients = Vec::from_iter(requests.iter().cycle().take(600).map(|request| {
        let mut client = TcpStream::connect(&daemon.address).unwrap();
        client.write_all(request.as_bytes()).unwrap();
        client
    }));
    touch(&top, &child, 2000);
    await_faults(&daemon, &child.path, 2000);
    assert_eq!(daemon.get("/healthz", None).0, 200);
    assert!(daemon.descriptors() <= descriptors + 130, "{} descriptors", daemon.descriptors());
    assert!(
        daemon.memory("RssAnon") < memory + 16.0,
        "from {memory} to {} MiB",
        daemon.memory("RssAnon")
    );
    assert_eq!(daemon.snapshot("").paths().len(), 1502);
    daemon.terminate();
}
