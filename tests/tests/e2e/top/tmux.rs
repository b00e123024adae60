//! A shell in a real terminal: a tmux server of the test's own, on a private socket.

use std::process::Command;
use std::time::{Duration, Instant};

use agent_tests::{Scratch, output};
use rustix::process::Pid;

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Tmux {
    pub scratch: Scratch,
}

impl Tmux {
    pub fn start() -> Self {
        let tmux = Self { scratch: Scratch::default() };
        tmux.run(&["new-session", "-d", "-x", "150", "-y", "40", "sh"]);
        tmux
    }

    fn command(&self) -> Command {
        let mut command = Command::new("tmux");
        command.args(["-u", "-f", "/dev/null", "-S", &format!("{}/socket", self.scratch)]);
        command.env_remove("TMUX").env_remove("NO_COLOR");
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        output(self.command().args(arguments))
    }

    /// Types a command that runs the agent, and then tells its status and whether the terminal's
    /// modes are as they were.
    pub fn agent(&self, arguments: &str) {
        let agent = agent_tests::program("agent");
        let line = format!(
            "clear; modes=$(stty -g); {} {arguments}; echo \"status=$? $(stty -g | grep -cx $modes)\"",
            agent.display()
        );
        self.run(&["send-keys", &line, "Enter"]);
    }

    /// The agent, which is the shell's only child.
    pub fn child(&self) -> Pid {
        let shell = self.show("#{pane_pid}");
        let children = std::fs::read_to_string(format!("/proc/{shell}/task/{shell}/children"));
        Pid::from_raw(children.unwrap().trim().parse().unwrap()).unwrap()
    }

    pub fn show(&self, format: &str) -> String {
        self.run(&["display-message", "-p", format]).trim().into()
    }

    /// Names of keys as tmux has them, or text, parted by blanks.
    pub fn press(&self, keys: &str) {
        self.run(&Vec::from_iter(["send-keys"].into_iter().chain(keys.split(' '))));
    }

    /// Returns once the agent has drawn in the new size. crossterm reads a key that comes together
    /// with a change of size only when the next key does.
    pub fn resize(&self, width: usize, height: usize) {
        self.run(&["resize-window", "-x", &width.to_string(), "-y", &height.to_string()]);
        self.wait(|_| {
            let screen = self.run(&["capture-pane", "-p"]);
            let title = screen.lines().next().unwrap();
            // The duration is at the right edge. A few characters may be two cells wide.
            title.ends_with('s')
                && (width - 8..width).contains(&title.chars().count())
                && screen.lines().last() != Some("")
        });
    }

    /// Waits for a screen that `is_ready` accepts. Runs of blanks in it are made one.
    #[track_caller]
    pub fn wait(&self, is_ready: impl Fn(&str) -> bool) -> String {
        let start = Instant::now();
        loop {
            let raw = self.run(&["capture-pane", "-p"]);
            let line = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ") + "\n";
            let screen: String = raw.lines().map(line).collect();
            if is_ready(&screen) {
                return screen;
            }
            assert!(start.elapsed() < PATIENCE, "the screen is\n{raw}");
            crate::pause(30);
        }
    }

    /// Waits until the screen has these, in this order.
    #[track_caller]
    pub fn see(&self, parts: &[&str]) -> String {
        self.wait(|screen| {
            parts.iter().try_fold(screen, |rest, part| Some(rest.split_once(part)?.1)).is_some()
        })
    }

    /// Checks that the agent has ended with this status, and left the terminal as it was.
    #[track_caller]
    pub fn assert_restored(&self, status: u8) {
        self.see(&[&format!("status={status} 1\n")]);
        assert_eq!(self.show("#{alternate_on} #{cursor_flag}"), "0 1");
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        let _ = self.command().arg("kill-server").output();
    }
}
