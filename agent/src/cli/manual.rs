use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use clap_complete::{Generator, Shell};

use super::Command;

/// Where each shell looks under a prefix, and for which name.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/agent"),
    (Shell::Fish, "fish/vendor_completions.d/agent.fish"),
    (Shell::Zsh, "zsh/site-functions/_agent"),
];

/// Write the man pages and the shell completions
#[derive(Args)]
pub struct Manual {
    /// Such as /usr/local/share
    directory: PathBuf,
}

impl Manual {
    pub fn run(self) -> Result<()> {
        self.write().with_context(|| format!("cannot write to {}", self.directory.display()))
    }

    fn write(&self) -> Result<()> {
        let pages = self.directory.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(Command::command(), pages)?;

        let mut command = Command::command().bin_name("agent");
        command.build();
        for (shell, place) in COMPLETIONS {
            let path = self.directory.join(place);
            fs::create_dir_all(path.parent().expect("it is in a directory"))?;
            shell.try_generate(&command, &mut fs::File::create(path)?)?;
        }
        Ok(())
    }
}
