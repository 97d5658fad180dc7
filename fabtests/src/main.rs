//! Runs upstream's fabtests over named routes, and compares the results with `fabtests/expected`.
//!
//! The runner starts a second copy of itself (`--inside`) in each route's surroundings: a stack, and
//! softnic or the Soft-RoCE guest. That copy starts the test programs and reports back on its stdout.

mod case;
mod execute;
mod expected;
mod launch;
mod lists;
mod outcome;
mod places;
mod route;
mod suite;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use regex_lite::Regex;

use crate::route::Route;

/// Run upstream's fabtests on our providers and on the stock ones.
#[derive(Parser)]
#[command(after_help = "Examples:
  fabtests --routes                              list the routes
  fabtests efa@new 'rdm_pingpong.*-v' --show     run some cases and print their output
  fabtests efa-local --command 'fi_rdm_bw -S 9'  run a command line that is in no list
  fabtests --quick                               what `make test` runs")]
pub struct Options {
    /// Regular expression for whole route names, with or without `@old` or `@new`
    #[arg(default_value = ".*")]
    route: String,
    /// Regular expression for any part of a case's command line
    #[arg(default_value = "")]
    case: Regex,
    /// List the routes, and run nothing
    #[arg(long)]
    routes: bool,
    /// List the cases with their expected results, and run nothing
    #[arg(long)]
    list: bool,
    /// Keep to the selection in fabtests/lists/quick.txt
    #[arg(long)]
    quick: bool,
    /// Run this command line as a server and a client, in place of the listed cases
    #[arg(long, value_name = "LINE")]
    command: Vec<String>,
    /// Run the cases that are marked `skip` as well
    #[arg(long)]
    force: bool,
    /// Print the programs' output for every case; twice, with libfabric's info log
    #[arg(long, short, action = clap::ArgAction::Count)]
    show: u8,
    /// Bring fabtests/expected into line with the results; each new entry then needs its reason
    #[arg(long)]
    update: bool,
    /// Cases to have under way. They overlap only in the second for which each idles at its start
    #[arg(long, short, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Run only the Kth of N equal parts
    #[arg(long, num_args = 2, value_names = ["K", "N"])]
    shard: Vec<usize>,
    /// Seconds that each case may take
    #[arg(long, default_value_t = 120)]
    timeout: u64,
    /// Run each test program under this command, such as `valgrind -q`
    #[arg(long, value_name = "COMMAND", default_value = "", hide_default_value = true)]
    under: String,
    /// The cases, as JSON, to run in the present surroundings
    #[arg(long, hide = true)]
    inside: Option<String>,
}

fn run(options: &Options) -> Result<bool> {
    let routes = Route::matching(&options.route)?;
    if options.routes {
        for route in &routes {
            println!("{:28} {}", route.to_string(), route.about);
        }
        return Ok(true);
    }
    if let [part, parts] = options.shard[..] {
        ensure!((1..=parts).contains(&part), "--shard K N needs K from 1 to N");
    }
    match &options.inside {
        Some(cases) => launch::serve(&routes[0], cases, options).map(|()| true),
        None => suite::run(&routes, options),
    }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("fabtests: {error:#}");
            ExitCode::from(2)
        }
    }
}
