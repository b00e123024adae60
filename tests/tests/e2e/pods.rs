//! The names of pods, in cgroups and log folders that are laid out as on a Kubernetes node.

use std::fs;

use agent_tests::Scratch;
use agent_tests::agent::{self, Trace, assert_fails};
use agent_tests::cgroup::Cgroup;
use agent_tests::daemon::{CPU, Daemon, EVENTS};
use agent_tests::kubelet::{Logs, container_id, uid};
use agent_tests::workload::Workload;
use serde_json::Value;

use crate::assert_near;

crate::tests! {
    every_driver_class_and_runtime_is_named: [Root],
    a_pod_is_traced_by_its_name: [Root],
    a_pod_that_came_and_went_is_annotated_without_its_neighbours: [Root, Native],
}

/// Makes the cgroup and its ancestors.
fn make(top: &Cgroup, path: &str) -> Cgroup {
    let directory = top.directory.join(path);
    fs::create_dir_all(&directory).unwrap();
    Cgroup { directory, path: format!("{}/{path}", top.path) }
}

/// A pod of this name with one container, `app`.
fn start_pod(top: &Cgroup, logs: &Logs, pod: &str, number: usize) -> Cgroup {
    let container = make(top, &format!("kubepods/pod{}/{}", uid(number), container_id(number)));
    logs.add_pod(pod, &uid(number));
    logs.add_container(pod, "app", &container_id(number));
    container
}

fn names(cgroup: &Value) -> String {
    let names = ["namespace", "pod", "container"].map(|key| cgroup[key].as_str());
    Vec::from_iter(names.into_iter().flatten()).join("/")
}

fn every_driver_class_and_runtime_is_named() {
    const BURSTABLE: &str =
        "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_ID.slice";
    const BEST_EFFORT: &str =
        "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_ID.slice";
    const KIND: &str = "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-podU_ID.slice";
    let pods = ["kubepods/podUID", "kubepods/burstable/podUID", "kubepods/besteffort/podUID"];
    let pods = pods.into_iter().chain([
        "kubepods.slice/kubepods-podU_ID.slice",
        BURSTABLE,
        BEST_EFFORT,
        KIND,
    ]);
    let containers = [
        "CID",
        "cri-containerd-CID.scope",
        "crio-CID",
        "crio-CID.scope/container",
        "docker-CID.scope",
    ];
    let mut layouts = vec![
        (
            "containerd.service/kubepods-burstable-podU_ID.slice:cri-containerd:CID".into(),
            "shop/POD/side-car",
        ),
        // The monitor, the sandbox, and a container that takes the name of the first pod.
        (format!("{BURSTABLE}/crio-conmon-CID.scope"), "shop/POD"),
        (format!("kubepods/podUID/{}", container_id(999)), "shop/POD"),
        (
            format!("kubepods/podUID/CID/kubepods/pod{}/{}", uid(0), container_id(0)),
            "shop/POD/side-car",
        ),
        ("podman/podUID/CID".into(), ""),
        (format!("kubepods/pod{}/CID", uid(999)), ""),
    ];
    for pod in pods {
        layouts.push((pod.into(), "shop/POD"));
        layouts.extend(
            containers.map(|container| (format!("{pod}/{container}"), "shop/POD/side-car")),
        );
    }

    let (top, logs) = (Cgroup::default(), Logs::default());
    let trace = Trace::start(&format!("--cgroup {top} --pod-logs {logs} --sample none"));
    let made = Vec::from_iter(layouts.iter().enumerate().map(|(number, (layout, expected))| {
        // That of a static pod is a hash with no hyphens.
        let uid = if number % 2 == 0 { uid(number) } else { uid(number).replace('-', "") };
        let (pod, id) = (format!("web-{number}.a"), container_id(number));
        let path = layout.replace("U_ID", &uid.replace('-', "_")).replace("UID", &uid);
        let cgroup = make(&top, &path.replace("CID", &id));
        logs.add_pod(&format!("shop/{pod}"), &uid);
        logs.add_container(&format!("shop/{pod}"), "side-car", &id);
        (cgroup, expected.replace("POD", &pod))
    }));
    let report = trace.stop();
    for (cgroup, expected) in made {
        assert_eq!(names(report.cgroup(&cgroup.path)), expected, "{}", cgroup.path);
    }
    assert_eq!(names(report.cgroup(&format!("{}/kubepods/burstable", top.path))), "");
}

fn a_pod_is_traced_by_its_name() {
    let (top, logs, scratch) = (Cgroup::default(), Logs::default(), Scratch::default());
    let trace = |pod: &str| agent::agent(&format!("trace -d 1ms --pod-logs {logs} --pod {pod}"));
    assert_fails(&mut trace("shop/web"), 1, &["no pod", "--pod-logs"]);
    let pods =
        [("shop/web", 1), ("shop/db", 2)].map(|(pod, number)| start_pod(&top, &logs, pod, number));
    assert_fails(&mut trace("shop/wbe"), 1, &["no pod shop/wbe", "did you mean shop/web"]);
    assert_fails(&mut trace("web"), 1, &["NAMESPACE/NAME", "shop/web"]);

    let mut workloads =
        pods.each_ref().map(|pod| Workload::start(pod, "touch=1 wait touch=2000 wait"));
    let trace = Trace::start(&format!(
        "--pod ' Shop/web/' --pod-logs {logs} --sample none -o {scratch}/out"
    ));
    Workload::step_together(&mut workloads);
    let report = trace.stop();
    assert_eq!(
        Vec::from_iter(report.list("cgroups").iter().map(names)),
        ["shop/web", "shop/web/app"]
    );
    assert_near("the pod's faults", report.own(&pods[0].path, "page-faults"), 2000, 1.0);
    let text = agent::text(&format!("report --pod shop/web {scratch}/out"));
    assert!(text.contains("shop/web/app ("), "{text}");
}

fn a_pod_that_came_and_went_is_annotated_without_its_neighbours() {
    let (top, logs, scratch) = (Cgroup::default(), Logs::default(), Scratch::default());
    let daemon = Daemon::start(&scratch, &format!("--cgroup {top} --pod-logs {logs} -F 499"));
    // The agent sees the cgroup before there is any log.
    let early = make(&top, &format!("kubepods/pod{}/{}", uid(1), container_id(1)));
    daemon.await_metrics("the cgroup", |metrics| metrics.faults(&early.path).is_some());
    let (web, db) = (start_pod(&top, &logs, "shop/web", 1), start_pod(&top, &logs, "shop/db", 2));
    Workload::run(&web, "spin=300");
    Workload::run(&db, "thirty=200");
    let labels = [("namespace", "shop"), ("pod", "web"), ("container", "app")];
    let metrics = daemon.await_metrics("the names", |metrics| metrics.sum(CPU, &labels) >= 0.3);
    assert_eq!(metrics.values(EVENTS, &[("cgroup", &web.path), ("event", "page-faults")]).len(), 1);

    logs.clear();
    drop((early, web, db, make(&top, "kubepods")));
    let everyone = daemon.snapshot("");
    assert!(everyone.hits_in("thirty_percent") > 0, "{}", everyone.0["functions"]);
    let report = daemon.snapshot("--since 10m --pod shop/web");
    assert_eq!(
        Vec::from_iter(report.list("cgroups").iter().map(names)),
        ["shop/web", "shop/web/app"]
    );
    report.assert_hot("spin");
    let file = format!("{}.snapshot", daemon.state);
    assert!(agent::text(&format!("annotate {file} spin")).contains("count_down"));
    let contents = agent_tests::crafted::unpack(&file);
    assert!(!String::from_utf8_lossy(&contents).contains("thirty_percent"));

    let misspelt = format!("snapshot --state-dir {} --pod shop/wbe -o {scratch}/out", daemon.state);
    assert_fails(&mut agent::agent(&misspelt), 1, &["no pod shop/wbe", "did you mean shop/web"]);
}
