//! `fabtests/expected`: every case must pass, except those listed there with a reason.
//!
//! A heading is `RESULT ROUTES: reason`. ROUTES, and the entries beneath, are regular expressions for whole
//! names. RESULT is `unsupported` or `fail`, which the case must then give, or `skip`, which isn't run.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use regex_lite::Regex;

use crate::lists::{self, Section};
use crate::outcome::Outcome;
use crate::places;
use crate::route::{Maker, Route};

const FILES: [&str; 5] = ["common", "efa", "verbs", "stock-efa", "stock-verbs"];
const NO_REASON: &str = "GIVE THE REASON";

pub struct Rule {
    /// None for `skip`.
    pub outcome: Option<Outcome>,
    pub reason: String,
    routes: Regex,
    cases: Vec<Regex>,
}

impl Rule {
    fn parse(section: &Section) -> Result<Self> {
        let (result, routes, reason) = section
            .heading
            .split_once(": ")
            .and_then(|(scope, reason)| scope.split_once(' ').map(|(result, routes)| (result, routes, reason)))
            .context("a heading is 'RESULT ROUTES: reason'")?;
        let outcome = match result {
            "unsupported" => Some(Outcome::Unsupported),
            "fail" => Some(Outcome::Fail),
            "skip" => None,
            _ => bail!("the results are unsupported, fail and skip"),
        };
        Ok(Self {
            outcome,
            reason: reason.into(),
            routes: lists::whole(routes)?,
            cases: section.entries.iter().map(|entry| lists::whole(entry)).collect::<Result<_>>()?,
        })
    }

    fn covers(&self, route: &Route, case: &str) -> bool {
        route.is_named_by(&self.routes) && self.cases.iter().any(|pattern| pattern.is_match(case))
    }
}

pub struct Expected(Vec<Rule>);

impl Expected {
    /// Entries that `--update` wrote are refused until they have a reason, except by a further update.
    pub fn load(updating: bool) -> Result<Self> {
        let mut rules = Vec::new();
        for name in FILES {
            for section in lists::parse(&lists::read(&path(name))?)? {
                let place = || format!("fabtests/expected/{name}.txt, '{}'", section.heading);
                let rule = Rule::parse(&section).with_context(place)?;
                ensure!(updating || rule.reason != NO_REASON, "{}: the reason is missing", place());
                rules.push(rule);
            }
        }
        Ok(Self(rules))
    }

    /// A `skip` wins over other rules; otherwise the first does.
    pub fn rule(&self, route: &Route, case: &str) -> Option<&Rule> {
        self.0.iter().filter(|rule| rule.covers(route, case)).min_by_key(|rule| rule.outcome.is_some())
    }
}

fn path(name: &str) -> PathBuf {
    places::checkout().join(format!("fabtests/expected/{name}.txt"))
}

/// Records results that differ from the expected ones in the route's file.
pub fn update(route: &Route, surprises: &[(&str, Outcome)]) -> Result<()> {
    let prefix = if route.makers == [Maker::Stock; 2] { "stock-" } else { "" };
    let path = path(&format!("{prefix}{}", route.core_provider()));
    let text = updated(&lists::read(&path)?, route, surprises)?;
    fs::write(&path, text).with_context(|| format!("writing {}", path.display()))
}

/// Drops the entries that spell out a surprising case, and adds those that did not pass. Patterns are left.
fn updated(text: &str, route: &Route, surprises: &[(&str, Outcome)]) -> Result<String> {
    let mut result = String::new();
    let mut applies = false;
    for line in text.lines() {
        if line.starts_with(char::is_alphabetic) {
            let rule = Rule::parse(&Section { heading: line.into(), entries: Vec::new() })?;
            applies = route.is_named_by(&rule.routes);
        } else if applies && surprises.iter().any(|&(case, _)| case == line.trim()) {
            continue;
        }
        result += &format!("{line}\n");
    }
    for outcome in [Outcome::Unsupported, Outcome::Fail] {
        let entries: String = surprises
            .iter()
            .filter(|surprise| surprise.1 == outcome)
            .map(|(case, _)| format!("    {case}\n"))
            .collect();
        if !entries.is_empty() {
            result += &format!("\n{} {route}: {NO_REASON}\n{entries}", outcome.word());
        }
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_checked_in_rule_has_a_reason_and_a_route() {
        let routes = Route::all();
        for rule in Expected::load(false).unwrap().0 {
            assert!(routes.iter().any(|route| route.is_named_by(&rule.routes)), "{}", rule.routes);
            assert!(!rule.cases.is_empty(), "{}", rule.reason);
        }
    }

    #[test]
    fn an_update_touches_only_its_own_route() {
        let before = "fail efa: a\n    fi_rdm\n    fi_msg\nfail verbs-ib: b\n    fi_rdm\n";
        let surprises = [("fi_rdm", Outcome::Pass), ("fi_poll", Outcome::Unsupported)];
        assert_eq!(
            updated(before, &Route::all()[0], &surprises).unwrap(),
            "fail efa: a\n    fi_msg\nfail verbs-ib: b\n    fi_rdm\n\nunsupported efa@new: GIVE THE REASON\n    fi_poll\n"
        );
    }
}
