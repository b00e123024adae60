//! A real Prometheus, with the queries of the dashboard and of the manual.

use std::fs;
use std::net::TcpListener;
use std::process::Stdio;

use agent_tests::cgroup::Cgroup;
use agent_tests::daemon::{self, Daemon, Metrics};
use agent_tests::kubelet::{Logs, container_id, uid};
use agent_tests::workload::{Process, Workload};
use agent_tests::{Scratch, command, eventually, output};
use serde_json::Value;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// What a query has if it may rightly find nothing on a healthy host that has no PMU.
const MAY_BE_EMPTY: [&str; 7] = [
    "cycles",
    "branch",
    "agent_bpf_seconds_total",
    "> 0",
    "< 0",
    "agent_event_unavailable",
    "== 0",
];

fn dashboard_queries(value: &Value, queries: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| dashboard_queries(item, queries)),
        Value::Object(fields) => {
            queries.extend(value["expr"].as_str().map(String::from));
            // That of a variable is `label_values(QUERY, LABEL)`.
            let variable =
                value["definition"].as_str().and_then(|it| it.strip_prefix("label_values("));
            queries.extend(variable.map(|arguments| arguments.rsplit_once(',').unwrap().0.into()));
            fields.values().for_each(|field| dashboard_queries(field, queries));
        }
        _ => {}
    }
}

/// Blank lines part the queries of one block.
fn manual_queries() -> Vec<String> {
    let mut queries = Vec::new();
    let pages = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|page| page.unwrap().path());
    for page in pages.chain([format!("{ROOT}/README.md").into()]) {
        for block in fs::read_to_string(page).unwrap_or_default().split("```promql\n").skip(1) {
            queries.extend(block.split("```").next().unwrap().split("\n\n").map(String::from));
        }
    }
    queries
}

pub fn prometheus_scrapes_it_and_runs_every_query() {
    let (top, logs, scratch) = (Cgroup::default(), Logs::default(), Scratch::default());
    let pods = top.child("kubepods");
    let pod = pods.child(&format!("pod{}", uid(1)));
    let (container, hostile) = (pod.child(&container_id(1)), top.child(r#"a"b\n},c="é <b>"#));
    logs.add_pod("shop/web", &uid(1));
    logs.add_container("shop/web", "app", &container_id(1));
    let daemon =
        Daemon::start(&scratch, &format!("--cgroup {top} --pod-logs {logs} --interval 1s"));
    let mut workload = Workload::start(&container, "wait times=1000 spin=5 sleep=50");
    workload.release();

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let job = format!(
        "{{job_name: agent, scrape_interval: 500ms, static_configs: [{{targets: ['{}']}}]}}",
        daemon.address
    );
    fs::write(format!("{scratch}/prometheus.yml"), format!("scrape_configs: [{job}]")).unwrap();
    let options =
        format!("--config.file={scratch}/prometheus.yml --storage.tsdb.path={scratch}/data");
    let mut prometheus = command(&format!("prometheus {options} --web.listen-address={address}"));
    let _prometheus = Process::spawn(prometheus.stderr(Stdio::null()));
    eventually("Prometheus", || std::net::TcpStream::connect(address).ok());
    let ask = |query: &str| {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let (_, body) =
            daemon::get(&format!("http://{address}/api/v1/query?query={encoded}"), None);
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        answer["data"]["result"].as_array().cloned().ok_or(answer)
    };
    let scraped = "count_over_time(agent_history_start_time_seconds[1m]) >= 3";
    eventually("three scrapes", || ask(scraped).ok()?.pop());
    assert_eq!(ask("min_over_time(up[1m])").unwrap()[0]["value"][1], "1");
    let idle = ask("agent_cgroup_cpu_seconds_total == 0").unwrap();
    assert!(idle.iter().any(|series| series["metric"]["cgroup"] == *hostile.path), "{idle:?}");
    let busy =
        ask("sum by (namespace, pod) (rate(agent_cgroup_cpu_seconds_total[1m])) > 0").unwrap();
    assert_eq!((busy.len(), &busy[0]["metric"]["pod"]), (1, &"web".into()));

    let page = daemon.page();
    fs::write(format!("{scratch}/page"), &page).unwrap();
    let page_file = fs::File::open(format!("{scratch}/page")).unwrap();
    assert_eq!(output(command("promtool check metrics").stdin(page_file)), "");
    let manual = fs::read_to_string(format!("{ROOT}/docs/metrics.md")).unwrap();
    for name in Metrics::parse(&page).0.keys().map(|series| series.split('{').next().unwrap()) {
        assert!(manual.contains(&format!("`{name}`")), "the manual lacks {name}");
    }

    let mut queries = manual_queries();
    let in_manual = queries.len();
    let dashboard = fs::read_to_string(format!("{ROOT}/deploy/dashboard.json")).unwrap();
    dashboard_queries(&serde_json::from_str(&dashboard).unwrap(), &mut queries);
    assert!(in_manual > 0 && queries.len() > in_manual);
    for query in queries {
        let variables = ["$instance", "$namespace"];
        let query = variables.iter().fold(query, |query, variable| query.replace(variable, ".*"));
        let found = ask(&query.replace("$__rate_interval", "1m"));
        let found = found.unwrap_or_else(|error| panic!("{query}: {error}"));
        let may_be_empty = MAY_BE_EMPTY.iter().any(|part| query.contains(part));
        assert!(!found.is_empty() || may_be_empty, "{query} finds nothing");
        let words = query.split(|character: char| !character.is_alphanumeric() && character != '_');
        for name in words.filter(|word| word.starts_with("agent_")) {
            assert!(manual.contains(&format!("`{name}`")), "{query} has no such metric as {name}");
        }
    }
}
