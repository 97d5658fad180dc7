//! The cases of a route: the lists in upstream's `runfabtests.sh`, and `fabtests/lists/extra.txt`.
//!
//! Upstream's script is read and never run: it kills every process named `fi_*`, and takes a provider
//! that failed to load for a case that does not apply.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::route::{Device, Route};
use crate::{lists, places};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Endpoint {
    Msg,
    Rdm,
    Dgram,
}

/// The processes that a case takes.
#[derive(Clone, Copy, PartialEq, Debug, Serialize, Deserialize)]
pub enum Shape {
    Alone,
    /// One process, which passes by failing with ENODATA.
    Refused,
    Pair,
    Ranks,
    Ubertest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Case {
    pub line: String,
    pub shape: Shape,
}

impl Case {
    /// A command line from outside upstream's lists, whose shape follows from its program.
    pub fn from_line(line: &str) -> Self {
        let shape = match line.split_whitespace().next().unwrap_or_default() {
            "fi_ubertest" => Shape::Ubertest,
            "fi_multinode" | "fi_multinode_coll" => Shape::Ranks,
            "fi_inject_test" | "fi_resmgmt_test" => Shape::Pair,
            "fi_mr_cache_evict" | "fi_loopback" => Shape::Alone,
            program if program.ends_with("_test") => Shape::Alone,
            _ => Shape::Pair,
        };
        Self { line: line.into(), shape }
    }

    pub fn program(&self) -> &str {
        self.line.split_whitespace().next().unwrap_or_default()
    }

    /// None for the cases that open no endpoint.
    pub fn endpoint(&self) -> Option<Endpoint> {
        let program = self.program();
        if self.line.contains("-e dgram") || program.starts_with("fi_dgram") {
            Some(Endpoint::Dgram)
        } else if self.line.contains("-e msg")
            || program == "fi_cm_data"
            || program.starts_with("fi_msg") && program != "fi_msg_inject"
        {
            Some(Endpoint::Msg)
        } else if self.shape == Shape::Alone && !self.line.contains("-e rdm") {
            None
        } else {
            Some(Endpoint::Rdm)
        }
    }

    fn belongs_on(&self, route: &Route) -> bool {
        let has_peer = !matches!(self.shape, Shape::Alone | Shape::Refused);
        (has_peer || route.makers[0] == route.makers[1])
            && self.endpoint().is_none_or(|endpoint| route.endpoints.contains(&endpoint))
    }
}

pub fn of_route(route: &Route) -> Result<Vec<Case>> {
    let release = route.stack.fabtests_release();
    let script = places::cache().join(format!("libfabric-{release}/fabtests/scripts/runfabtests.sh"));
    let script = lists::read(&script).context("fabtests is not set up; run scripts/setup")?;

    let mut arrays = vec![
        ("unit_tests", Shape::Alone),
        ("functional_tests", Shape::Pair),
        ("short_tests", Shape::Pair),
        ("multinode_tests", Shape::Ranks),
    ];
    if route.provider == "efa" && route.fabric == Some("efa") && route.device != Device::None {
        arrays.push(("prov_efa_tests", Shape::Pair));
    }
    // These look up a made-up host name, so they run only where no name server can be reached.
    if route.device == Device::Guest {
        arrays.push(("neg_unit_tests", Shape::Refused));
    }
    let mut cases = Vec::new();
    for (name, shape) in arrays {
        cases.extend(shell_array(&script, name)?.into_iter().map(|line| Case { line, shape }));
    }
    cases.extend(lists::entries_for("extra", route)?.iter().map(|line| Case::from_line(line)));
    cases.retain(|case| case.belongs_on(route));
    Ok(cases)
}

/// The items of `NAME=( ... )`, which has one quoted item a line.
fn shell_array(script: &str, name: &str) -> Result<Vec<String>> {
    let opening = format!("{name}=(");
    let items: Vec<String> = script
        .lines()
        .skip_while(|line| !line.starts_with(&opening))
        .skip(1)
        .take_while(|line| !line.starts_with(')'))
        .filter_map(|line| Some(line.trim().strip_prefix('"')?.split_once('"')?.0.into()))
        .collect();
    ensure!(!items.is_empty(), "runfabtests.sh has no list called {name}");
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_found_by_its_whole_name() {
        let script = "neg_unit=(\n\t\"no\"\n)\nunit=( \\\n\t\"a -x\"\n#\t\"b\"\n\t\"c\" \\\n)\n\"d\"\n";
        assert_eq!(shell_array(script, "unit").unwrap(), ["a -x", "c"]);
        assert!(shell_array(script, "short").is_err());
    }

    #[test]
    fn the_endpoint_follows_from_the_command_line() {
        for (line, endpoint) in [
            ("fi_msg_bw -I 5", Some(Endpoint::Msg)),
            ("fi_msg_inject -A inject", Some(Endpoint::Rdm)),
            ("fi_av_test -e dgram", Some(Endpoint::Dgram)),
            ("fi_cq_test", None),
        ] {
            assert_eq!(Case::from_line(line).endpoint(), endpoint, "{line}");
        }
    }
}
