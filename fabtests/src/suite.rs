//! Chooses the cases, runs them a few at a time, and judges the results.

use std::sync::Mutex;
use std::thread;

use anyhow::{Result, ensure};

use crate::case::{self, Case};
use crate::expected::{self, Expected};
use crate::outcome::{Outcome, Report};
use crate::route::{Device, Route};
use crate::{Options, launch, lists};

#[derive(Default)]
struct Tally {
    passed: usize,
    /// Cases that are listed as unsupported, failing or skipped. They count as neither passed nor failed.
    listed: usize,
    reproductions: Vec<String>,
}

pub fn run(routes: &[Route], options: &Options) -> Result<bool> {
    let expected = Expected::load(options.update)?;
    let mut tally = Tally::default();
    let mut found = false;
    for route in routes {
        let mut cases = select(route, options)?;
        found |= !cases.is_empty();
        if options.list {
            for case in &cases {
                let (word, reason) = match expected.rule(route, &case.line) {
                    Some(rule) => (rule.outcome.map_or("skip", Outcome::word), format!("  # {}", rule.reason)),
                    None => ("pass", String::new()),
                };
                println!("{word:12} {route}  {}{reason}", case.line);
            }
            continue;
        }
        if !options.force && options.command.is_empty() {
            let selected = cases.len();
            cases.retain(|case| expected.rule(route, &case.line).is_none_or(|rule| rule.outcome.is_some()));
            tally.listed += selected - cases.len();
        }
        run_route(route, &cases, &expected, options, &mut tally)?;
    }
    ensure!(found, "no case matches; `fabtests ROUTE --list` lists them");
    if !options.list {
        tally.reproductions.iter().for_each(|command| println!("failed: {command}"));
        if tally.listed > 0 {
            println!("{} more are listed in fabtests/expected", tally.listed);
        }
        println!("{} passed, {} failed", tally.passed, tally.reproductions.len());
    }
    Ok(tally.reproductions.is_empty())
}

fn select(route: &Route, options: &Options) -> Result<Vec<Case>> {
    if !options.command.is_empty() {
        return Ok(options.command.iter().map(|line| Case::from_line(line)).collect());
    }
    let mut cases = case::of_route(route)?;
    if options.quick {
        let mut quick = Vec::new();
        for pattern in lists::entries_for("quick", route)? {
            let regex = lists::whole(&pattern)?;
            let chosen: Vec<Case> = cases.extract_if(.., |case| regex.is_match(&case.line)).collect();
            ensure!(!chosen.is_empty(), "fabtests/lists/quick.txt: '{pattern}' adds no case of {route}");
            quick.extend(chosen);
        }
        cases = quick;
    }
    cases.retain(|case| options.case.is_match(&case.line));
    if let [part, parts] = options.shard[..] {
        cases = cases.into_iter().skip(part - 1).step_by(parts).collect();
    }
    Ok(cases)
}

fn run_route(route: &Route, cases: &[Case], expected: &Expected, options: &Options, tally: &mut Tally) -> Result<()> {
    let batches = Mutex::new(cases.chunks(launch::batch_size(route)));
    let results = Mutex::new((tally, Vec::new()));
    let next_batch = || batches.lock().expect("no worker panics").next();
    let work = || -> Result<()> {
        while let Some(batch) = next_batch() {
            let reports = launch::run(route, batch, options)?;
            let (tally, surprises) = &mut *results.lock().expect("no worker panics");
            for (case, report) in batch.iter().zip(reports) {
                let wanted = expected.rule(route, &case.line).and_then(|rule| rule.outcome).unwrap_or(Outcome::Pass);
                print_result(route, case, &report, wanted, options);
                if report.outcome != wanted {
                    let arguments = selection(&case.line, options.command.is_empty());
                    tally.reproductions.push(format!("target/release/fabtests {route} {arguments}"));
                    surprises.push((case.line.as_str(), report.outcome));
                } else if wanted == Outcome::Pass {
                    tally.passed += 1;
                } else {
                    tally.listed += 1;
                }
            }
        }
        Ok(())
    };
    // One guest already keeps two cores busy.
    let jobs = if route.device == Device::Guest { 1 } else { options.jobs };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
    })?;
    let (_, mut surprises) = results.into_inner().expect("no worker panics");
    surprises.retain(|surprise| surprise.1 != Outcome::Void);
    if options.update && !surprises.is_empty() {
        expected::update(route, &surprises)?;
    }
    Ok(())
}

fn print_result(route: &Route, case: &Case, report: &Report, wanted: Outcome, options: &Options) {
    let surprise = report.outcome != wanted;
    let verdict = if surprise { format!("  FAILED (expected: {})", wanted.word()) } else { String::new() };
    println!("{:12}{:5.1}s  {route}  {}{verdict}", report.outcome.word(), report.seconds, case.line);
    if options.show > 0 || surprise && report.outcome != Outcome::Pass {
        report.transcript.lines().for_each(|line| println!("    {line}"));
    }
}

/// The shell words that run this case and no other.
fn selection(line: &str, listed: bool) -> String {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    if listed { quoted(&format!("^{}$", regex_lite::escape(line))) } else { format!("--command {}", quoted(line)) }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use clap::Parser;

    use super::*;

    fn as_typed(words: &str) -> Options {
        let output = Command::new("sh").arg("-c").arg(format!(r"printf '%s\n' fabtests efa {words}")).output().unwrap();
        Options::parse_from(String::from_utf8(output.stdout).unwrap().lines())
    }

    #[test]
    fn a_reproduction_selects_its_case() {
        let line = "fi_rdm_bw -S 1+2 -x 'a (b)'";
        assert_eq!(as_typed(&selection(line, false)).command, [line]);
        let pattern = as_typed(&selection(line, true)).case;
        assert!(pattern.is_match(line) && !pattern.is_match(&format!("{line} -v")));
    }
}
