//! What only the verbs provider's RDM endpoints do.

mod connections;
mod failover;
mod guest;
mod replay;
mod routing;
mod stream;

use std::process::Command;
use std::rc::Rc;

use crate::harness::*;

type Settings = &'static [(&'static str, &'static str)];

/// softnic's options and the settings, for each link whose name starts with `rc`.
pub fn recipe(link: &str) -> (&'static str, Settings) {
    const CARD_ONLY: (&str, &str) = ("FI_VERBS_ENABLE_SHM_TRANSFER", "0");
    const WARNINGS: (&str, &str) = ("FI_LOG_LEVEL", "warn");
    // Nothing but this timeout shows that a killed peer is dead.
    const HASTY: (&str, &str) = ("FI_VERBS_RECOVERY_TIMEOUT", "2");
    const USUAL: Settings = &[CARD_ONLY, WARNINGS, HASTY];
    match link {
        "rc" => ("--device ib", USUAL),
        "rc_slow" => ("--device ib --latency 100", USUAL),
        "rc_grh" => ("--device ib --grh-required", USUAL),
        "rc_roce" => ("--device roce", USUAL),
        "rc_routed" => ("--device ib --subnet 1 --flid 17", USUAL),
        "rc_and_host" => ("--device ib", &[WARNINGS, HASTY]),
        "rc_backup" => {
            ("--device ib --devices 2", &[CARD_ONLY, WARNINGS, HASTY, ("FI_VERBS_BACKUP_DEVICE", "rxe0, RXE1")])
        }
        _ => panic!("no link is called {link}"),
    }
}

/// How often the providers have logged `text`. A scenario's output is a file.
fn logged(text: &str) -> usize {
    std::fs::read_to_string("/proc/self/fd/2").unwrap().matches(text).count()
}

/// How many times a side of a connection has recovered.
fn recoveries() -> usize {
    logged("is back, on")
}

/// Has softnic apply `rule` to every process of the scenario at once.
fn strike(rule: &str) {
    let words = softnic(&format!("--now {rule}"));
    assert!(Command::new(&words[0]).args(&words[1..]).status().unwrap().success());
}

fn set(variable: &str, value: &str) {
    // SAFETY: the providers' threads read no variables.
    unsafe { std::env::set_var(variable, value) }
}

fn connected(a: Rc<Peer>, b: Rc<Peer>) -> (Rc<Peer>, Rc<Peer>) {
    let (a, b) = introduce(a, b);
    a.deliver(OTHER, &b, 8);
    b.deliver(OTHER, &a, 8);
    (a, b)
}
