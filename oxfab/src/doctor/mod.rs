//! `oxfab doctor`: says whether transfers work on this machine, and what to do if not.

mod cards;
mod limits;
mod probe;
mod software;
mod transfers;

use std::fmt::Display;

use anyhow::{Result, ensure};
use serde::Serialize;

pub use probe::Probe;

#[derive(clap::Args)]
pub struct Options {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    /// Transfers do not work.
    Failure,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
struct Finding {
    level: Level,
    topic: String,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    advice: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, level: Level, topic: &str, detail: impl Display, advice: Option<String>) {
        let finding = Finding { level, topic: topic.into(), detail: detail.to_string(), advice };
        if !self.0.contains(&finding) {
            self.0.push(finding);
        }
    }

    fn ok(&mut self, topic: &str, detail: impl Display) {
        self.add(Level::Ok, topic, detail, None);
    }

    fn warn(&mut self, topic: &str, detail: impl Display, advice: impl Display) {
        self.add(Level::Warning, topic, detail, Some(advice.to_string()));
    }

    fn fail(&mut self, topic: &str, detail: impl Display, advice: impl Display) {
        self.add(Level::Failure, topic, detail, Some(advice.to_string()));
    }

    fn print(&self) {
        let width = self.0.iter().map(|finding| finding.topic.len()).max().unwrap_or(0);
        for Finding { level, topic, detail, advice } in &self.0 {
            let level = match level {
                Level::Ok => "ok",
                Level::Warning => "WARNING",
                Level::Failure => "FAILED",
            };
            println!("{level:8}{topic:width$}  {detail}");
            if let Some(advice) = advice {
                println!("{:8}{:width$}  -> {advice}", "", "");
            }
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut findings = Findings::default();
    let libfabric_works = software::check(&mut findings);
    let cards = cards::check(&mut findings);
    limits::check(&mut findings, cards > 0);
    if libfabric_works {
        transfers::check(&mut findings);
    }
    let works = findings.0.iter().all(|finding| finding.level != Level::Failure);
    if options.json {
        println!("{:#}", serde_json::json!({ "transfers_work": works, "findings": findings.0 }));
    } else {
        findings.print();
    }
    ensure!(works, "transfers do not work");
    Ok(())
}
