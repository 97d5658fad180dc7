//! The operator's tool.

mod bench;
mod doctor;
mod install;

use std::process::ExitCode;

use clap::Parser;

/// Diagnoses and measures the oxfab providers.
#[derive(Parser)]
#[command(name = "oxfab", version)]
enum Command {
    /// Check the libraries, providers, cards and limits, and run a loopback transfer
    Doctor(doctor::Options),
    /// Measure our providers beside the stock ones
    Bench(Box<bench::Options>),
    /// One side of a benchmark, driven through the socket on standard input
    #[command(hide = true)]
    Worker,
    /// One of the doctor's checks, with its result as JSON
    #[command(hide = true)]
    Probe { probe: doctor::Probe },
}

fn main() -> ExitCode {
    env_logger::init();
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Probe { probe } => probe.answer(),
        Command::Worker => bench::work(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("oxfab: {error:#}");
            ExitCode::FAILURE
        }
    }
}
