use anyhow::Result;
use clap::Args;

use super::output::{FormatOption, Stream};
use super::{measure, privilege};
use crate::{doctor, render};

/// Try what tracing needs, and say what this host lacks and how to get it
#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    format: FormatOption,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        privilege::raise_limits();
        let checks = doctor::examine(&measure::host_pmus(), privilege::refusal());
        let json = serde_json::json!({ "checks": checks });
        let text = |out: &mut dyn std::io::Write| render::doctor::write(out, &checks);
        self.format
            .print(Stream::Output, text, |out| render::json::write_line(out, &json))
            .map(drop)
    }
}
