//! Checks that run in a child process, which may crash or hang and has settings of its own.

use std::process::Command;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::{limits, software, transfers};

const TIME_LIMIT_SECONDS: u32 = 60;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Probe {
    Survey,
    CrossCopy,
    Efa,
    Verbs,
}

/// What a probe found, and the warnings that libfabric and its providers logged meanwhile.
pub struct Probed<T> {
    pub outcome: Result<T>,
    pub log: Vec<String>,
}

impl Probe {
    /// The child's side.
    pub fn answer(self) -> Result<()> {
        // SAFETY: alarm has no preconditions.
        unsafe { libc::alarm(TIME_LIMIT_SECONDS) };
        let answer = match self {
            Self::Survey => serde_json::to_string(&software::survey()?),
            Self::CrossCopy => serde_json::to_string(&limits::may_read_parent()),
            Self::Efa => serde_json::to_string(&transfers::loop_back("efa")),
            Self::Verbs => serde_json::to_string(&transfers::loop_back("verbs")),
        };
        println!("\n{}", answer?);
        Ok(())
    }

    pub fn ask<T: DeserializeOwned>(self, settings: &[(&str, &str)]) -> Probed<T> {
        let name = clap::ValueEnum::to_possible_value(&self).expect("every probe has a name");
        let name = name.get_name();
        let mut log = Vec::new();
        let mut run = || {
            let output = Command::new(std::env::current_exe()?)
                .args(["probe", name])
                .envs([("FI_LOG_LEVEL", "warn"), ("FI_LOG_PROV", name)])
                .envs(settings.iter().copied())
                .output()?;
            log = String::from_utf8_lossy(&output.stderr).lines().map(without_log_prefix).collect();
            // The core adds a line of its own for each empty answer, which says nothing more.
            log.retain(|line| !line.is_empty() && !line.starts_with("fi_getinfo: provider"));
            log.dedup();
            let text = String::from_utf8_lossy(&output.stdout);
            let answer = serde_json::from_str(text.lines().last().unwrap_or_default());
            answer.ok().with_context(|| format!("the check ended with {}", output.status))
        };
        Probed { outcome: run(), log }
    }
}

fn without_log_prefix(line: &str) -> String {
    line.split_once("<warn> ").map_or(line, |(_, message)| message).trim().to_owned()
}
