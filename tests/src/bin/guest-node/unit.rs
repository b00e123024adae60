//! The systemd unit, whose hardening must leave the agent all that it needs.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;

use agent_tests::agent::{NOBODY, Report};
use agent_tests::workload::Process;
use anyhow::{Result, ensure};

use crate::steps::{ensure_lacks_nothing, get, run, until};

const DOCTOR: &str = "
[Service]
ExecStartPre=/usr/local/bin/agent doctor --format json
TimeoutStartSec=infinity
";

pub fn test() -> Result<()> {
    run("systemd-analyze verify --man=no --recursive-errors=no agent.service")?;
    fs::write("/etc/systemd/system/agent.service.d/doctor.conf", DOCTOR)?;
    run("systemctl daemon-reload")?;

    // A program that only its owner may read.
    fs::create_dir_all("/home/user")?;
    fs::copy("/usr/bin/workload", "/home/user/app")?;
    chown("/home/user", Some(NOBODY), None)?;
    fs::set_permissions("/home/user", PermissionsExt::from_mode(0o700))?;

    run("systemctl start agent")?;
    let log = fs::read_to_string("/var/log/agent.log")?;
    ensure_lacks_nothing(log.lines().find(|line| line.starts_with('{')).unwrap_or(&log))?;
    until("the unit is healthy", || get("http://127.0.0.1:9742/healthz"))?;

    let mut app = agent_tests::command("/home/user/app spin=3600000");
    let app = Process::spawn(app.uid(NOBODY));
    until("the unit names user and kernel functions", || {
        run("agent snapshot --since 1h -o /tmp/unit.snapshot")?;
        let report = Report::parse(&run("agent report --format json /tmp/unit.snapshot")?);
        let in_kernel = report.hits(|row| row["object"] == "[kernel]" && row["symbol"].is_string());
        ensure!(report.hits_in("spin") >= 10 && in_kernel > 0, "{}", report.0["functions"]);
        Ok(())
    })?;
    drop(app);

    run("systemctl stop agent")?;
    let end = run("systemctl show --property=Result,NRestarts agent")?;
    ensure!(end.contains("Result=success") && end.contains("NRestarts=0"), "{end}");
    Ok(fs::remove_dir_all("/var/lib/agent")?)
}
