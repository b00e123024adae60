//! The shipped manifests, unchanged, with the built image.

use std::fs;
use std::path::Path;

use agent_tests::agent::Report;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::steps::{bytes, ensure_lacks_nothing, get, run, until};

const IN_AGENT: &str = "kubectl exec --namespace agent daemonset/agent -- agent";
const LABELS: [&str; 3] = [r#"namespace="shop""#, r#"pod="web""#, r#"container="app""#];
/// At 19 Hz, about a hundred samples.
const BUSY_SECONDS: f64 = 5.0;

/// Waits for the only pod of a namespace to be Ready.
fn ready_pod(namespace: &str) -> Result<Value> {
    until(&format!("the pod in {namespace} is Ready"), || {
        let wait = "wait pod --all --for condition=Ready --timeout 60s --output json";
        Ok(serde_json::from_str(&run(&format!("kubectl --namespace {namespace} {wait}"))?)?)
    })
}

fn text<'a>(object: &'a Value, pointer: &str) -> Result<&'a str> {
    object
        .pointer(pointer)
        .and_then(Value::as_str)
        .with_context(|| format!("no {pointer}: {object}"))
}

/// Where a Prometheus that follows the pod's annotations would scrape it.
fn metrics_url(pod: &Value) -> Result<String> {
    let annotation = |name| text(pod, &format!("/metadata/annotations/prometheus.io~1{name}"));
    Ok(format!(
        "http://{}:{}{}",
        text(pod, "/status/podIP")?,
        annotation("port")?,
        annotation("path")?
    ))
}

/// The cgroup and the value of the busy container's first series of that name.
fn series(metrics: &str, name: &str) -> Result<(String, f64)> {
    let is_it = |line: &&str| line.starts_with(name) && LABELS.iter().all(|it| line.contains(it));
    let line = metrics.lines().find(is_it).with_context(|| format!("no {name} in\n{metrics}"))?;
    let cgroup = line.split("cgroup=\"").nth(1).and_then(|rest| rest.split('"').next());
    let value = line.rsplit(' ').next().unwrap_or(line).parse()?;
    Ok((cgroup.context("it has no cgroup")?.into(), value))
}

/// Returns the directory of the busy container's cgroup.
fn counters_appear(url: &str, busy: &Value) -> Result<String> {
    let (cgroup, seconds) = until("the busy pod's counters appear", || {
        let metrics = get(url)?;
        series(&metrics, "agent_cgroup_events_total")?;
        let (cgroup, seconds) = series(&metrics, "agent_cgroup_cpu_seconds_total")?;
        ensure!(seconds >= BUSY_SECONDS, "only {seconds} s");
        Ok((cgroup, seconds))
    })?;
    let id = text(busy, "/status/containerStatuses/0/containerID")?;
    ensure!(cgroup.contains(id.trim_start_matches("containerd://")), "{cgroup} is not {id}");

    let directory = format!("/sys/fs/cgroup{cgroup}");
    let stat = fs::read_to_string(format!("{directory}/cpu.stat"))?;
    let used = stat.lines().find_map(|line| line.strip_prefix("usage_usec "));
    let used = used.context("no usage_usec")?.parse::<f64>()? / 1e6;
    ensure!(seconds <= 1.1 * used, "the agent says {seconds} s, and the kernel {used} s");
    Ok(directory)
}

fn snapshot(path: &str) -> Result<()> {
    let export = format!("{IN_AGENT} snapshot --since 1h --pod shop/web -o -");
    Ok(fs::write(path, until("kubectl exec gives a snapshot", || bytes(&export))?)?)
}

pub fn test() -> Result<()> {
    // The cluster does not know the kind PodMonitor.
    run("kubectl kustomize /deploy/pod-monitor")?;
    until("the manifests are applied", || run("kubectl apply -k /deploy"))?;
    until("the DaemonSet is Ready", || {
        run("kubectl rollout status --namespace agent daemonset/agent --timeout 60s")
    })?;
    let url = metrics_url(&ready_pod("agent")?)?;
    let doctor = format!("{IN_AGENT} doctor --format json");
    ensure_lacks_nothing(&until("doctor runs in the pod", || run(&doctor))?)?;

    until("the busy pod is applied", || run("kubectl apply -f /etc/kubernetes/busy.yaml"))?;
    let cgroup = counters_appear(&url, &ready_pod("shop")?)?;
    until("the busy pod is gone", || {
        run("kubectl delete --namespace shop pod/web --ignore-not-found")?;
        ensure!(!Path::new(&cgroup).exists(), "{cgroup} is still there");
        Ok(())
    })?;
    snapshot("/web.snapshot")?;
    let status = &ready_pod("agent")?["status"]["containerStatuses"][0];
    ensure!(status["restartCount"] == 0, "the agent was restarted: {status}");

    until("the agent's pod is deleted", || run("kubectl delete --namespace agent pod --all"))?;
    ready_pod("agent")?;
    snapshot("/tmp/again.snapshot")?;
    let hits = |path| {
        anyhow::Ok(
            Report::parse(&run(&format!("agent report --format json {path}"))?).hits_in("spin"),
        )
    };
    let (before, after) = (hits("/web.snapshot")?, hits("/tmp/again.snapshot")?);
    ensure!(after >= before, "the next pod's history has {after} of {before} samples");
    Ok(())
}
