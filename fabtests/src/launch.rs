//! Both ends of the step into a route's surroundings.

use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result};

use crate::case::Case;
use crate::outcome::{Outcome, Report};
use crate::route::{Device, Route};
use crate::{Options, execute, places};

const MARKER: &str = "fabtests-report ";

/// The cases that share one launch. A fresh softnic for each pins its complaints on the right case;
/// a guest takes seconds to boot.
pub fn batch_size(route: &Route) -> usize {
    if route.device == Device::Guest { 25 } else { 1 }
}

/// Runs the cases on the route, and gives one report for each.
pub fn run(route: &Route, cases: &[Case], options: &Options) -> Result<Vec<Report>> {
    let scripts = places::checkout().join("scripts");
    let in_guest = route.device == Device::Guest;
    let mut command = Command::new(scripts.join(if in_guest { "rxe-guest" } else { "stack" }));
    if in_guest {
        command.env("RXE_TIMEOUT", (options.timeout * (cases.len() as u64 + 1)).to_string());
        command.arg(scripts.join("stack"));
    }
    command.arg(route.stack.name());
    if let Device::Softnic { options, .. } = &route.device {
        command.arg(places::build().join("softnic")).args(options.split_whitespace());
        // Launchers share a fabric, and its violations, unless each names its own.
        static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
        command.arg(format!("--fabric=fabtests-{}-{}", process::id(), LAUNCHES.fetch_add(1, Relaxed)));
    }
    let output = command
        .arg(places::runner())
        .arg(route.to_string())
        .arg(format!("--timeout={}", options.timeout))
        .arg(format!("--under={}", options.under))
        .args(vec!["--show"; options.show.into()])
        .arg(format!("--inside={}", serde_json::to_string(cases)?))
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("starting {command:?}"))?;

    let mut reports: Vec<Report> = Vec::new();
    let mut remarks = String::from_utf8_lossy(&output.stderr).into_owned();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        match line.strip_prefix(MARKER).and_then(|json| serde_json::from_str(json).ok()) {
            Some(report) => reports.push(report),
            None => remarks += &format!("{line}\n"),
        }
    }
    reports.resize_with(cases.len(), || Report { outcome: Outcome::Void, seconds: 0.0, transcript: String::new() });
    if !output.status.success() {
        let last = reports.last_mut().context("a batch has cases")?;
        // softnic fails a command whose processes broke the device's rules.
        if last.outcome != Outcome::Void {
            last.outcome = Outcome::Fail;
        }
        remarks += &format!("{}\n", output.status);
    }
    if !remarks.is_empty() {
        for report in &mut reports {
            report.transcript += &format!("-- the surroundings\n{remarks}");
        }
    }
    Ok(reports)
}

/// The inner end of [`run`].
pub fn serve(route: &Route, cases: &str, options: &Options) -> Result<()> {
    for case in serde_json::from_str::<Vec<Case>>(cases)? {
        let report = execute::run(route, &case, options)?;
        println!("{MARKER}{}", serde_json::to_string(&report)?);
    }
    Ok(())
}
