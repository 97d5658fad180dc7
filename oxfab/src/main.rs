//! The operator's tool.

mod bench;
mod install;

use std::process::ExitCode;

use clap::Parser;

/// Diagnoses and measures the oxfab providers.
#[derive(Parser)]
#[command(name = "oxfab", version)]
enum Command {
    /// Measure our providers beside the stock ones
    Bench(Box<bench::Options>),
    /// One side of a benchmark, driven through the socket on standard input
    #[command(hide = true)]
    Worker,
}

fn main() -> ExitCode {
    env_logger::init();
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::run(&options),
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
