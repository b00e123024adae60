//! A cluster of one node. The guest has no network device, so nothing else can reach it.

use std::fs::File;
use std::time::Duration;

use anyhow::Result;

use crate::steps::{run, until};

const ETCD: &str = "etcd --data-dir /run/etcd";
const API_SERVER: &str = "kube-apiserver --etcd-servers http://127.0.0.1:2379
    --advertise-address 192.0.2.1 --service-cluster-ip-range 203.0.113.0/24
    --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv
    --service-account-key-file tls.key --service-account-signing-key-file tls.key
    --service-account-issuer https://kubernetes.default.svc --allow-privileged
    --disable-admission-plugins ServiceAccount,TaintNodesByCondition
    --kubelet-preferred-address-types InternalIP
    --enable-priority-and-fairness=false --watch-cache=false";
const KUBELET: &str =
    "kubelet --config kubelet.yaml --kubeconfig kubeconfig.yaml --node-ip 192.0.2.1";
/// No controller watches the node, so none evicts its pods when the emulator stands still.
const CONTROLLERS: &str = "kube-controller-manager --controllers daemonset
    --kubeconfig kubeconfig.yaml --leader-elect=false --secure-port 0";
const SCHEDULER: &str =
    "kube-scheduler --kubeconfig kubeconfig.yaml --leader-elect=false --secure-port 0";

/// These programs give up when another is slow to answer, and expect to be started again.
fn keep_running(line: &str) -> Result<()> {
    let mut command = agent_tests::command(line);
    let name = command.get_program().display().to_string();
    let log = File::create(format!("/var/log/{name}.log"))?;
    command.current_dir("/etc/kubernetes").stdout(log.try_clone()?).stderr(log);
    std::thread::spawn(move || {
        loop {
            println!("{name} has ended, and starts again: {:?}", command.status());
            std::thread::sleep(Duration::from_secs(5));
        }
    });
    Ok(())
}

pub fn start() -> Result<()> {
    run("mount --make-rshared /")?;
    run("ip address add 192.0.2.1/32 dev lo")?;
    [ETCD, "containerd"].into_iter().try_for_each(keep_running)?;
    for image in ["agent", "workload"] {
        let import = format!("ctr --namespace k8s.io images import /{image}.tar");
        until(&format!("containerd has the image {image}"), || run(&import))?;
    }
    keep_running(API_SERVER)?;
    until("the API server listens", || Ok(std::net::TcpStream::connect("127.0.0.1:6443")?))?;
    until("the API server is ready", || run("kubectl get --raw /readyz"))?;
    [KUBELET, CONTROLLERS, SCHEDULER].into_iter().try_for_each(keep_running)?;
    until("the node is Ready", || run("kubectl wait --for condition=Ready node/node --timeout 60s"))
        .map(drop)
}

pub fn describe() {
    for question in [
        "get events --all-namespaces",
        "describe nodes,daemonsets,pods --all-namespaces",
        "logs --namespace agent daemonset/agent --tail 50 --previous",
        "logs --namespace agent daemonset/agent --tail 50",
    ] {
        let answer = run(&format!("kubectl --request-timeout 60s {question}"));
        println!("--- {question}\n{}", answer.unwrap_or_else(|error| error.to_string()));
    }
}
