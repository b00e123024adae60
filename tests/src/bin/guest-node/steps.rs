//! Steps that fail with their reason, and never wait for ever.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};

/// By the guest's clock, which a busy host slows as much as the guest.
const PATIENCE: Duration = Duration::from_secs(300);

pub fn bytes(line: &str) -> Result<Vec<u8>> {
    let output =
        agent_tests::command(&format!("timeout {} {line}", PATIENCE.as_secs())).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{line}`: {}: {}", output.status, said.trim());
    Ok(output.stdout)
}

pub fn run(line: &str) -> Result<String> {
    Ok(String::from_utf8(bytes(line)?)?)
}

pub fn get(url: &str) -> Result<String> {
    let request = ureq::get(url).config().timeout_global(Some(Duration::from_secs(60))).build();
    Ok(request.call().context(url.to_owned())?.body_mut().read_to_string()?)
}

/// Repeats `attempt` until it succeeds, and then says that `goal` is reached.
pub fn until<T>(goal: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let (start, mut reports) = (Instant::now(), 0);
    loop {
        match attempt() {
            Ok(value) => {
                println!("[{:4} s] {goal}", clock_gettime(ClockId::Boottime).tv_sec);
                return Ok(value);
            }
            Err(error) if start.elapsed() > PATIENCE => {
                return Err(error.context(format!("gave up waiting until {goal}")));
            }
            Err(error) if start.elapsed().as_secs() / 60 > reports => {
                reports += 1;
                println!("still waiting until {goal}: {:.300}", format!("{error:#}"));
            }
            Err(_) => {}
        }
        std::thread::sleep(Duration::from_secs(2));
    }
}

/// Checks from the JSON of `doctor` that the agent can use all that this guest offers.
pub fn ensure_lacks_nothing(report: &str) -> Result<()> {
    let report = agent_tests::agent::Report::parse(report);
    let of_hardware = ["pmu", "branch-records"];
    for check in report.list("checks") {
        let excused = of_hardware.iter().any(|name| check["name"] == *name);
        ensure!(excused || check["lost"].is_null(), "doctor says {check}");
    }
    Ok(())
}
