//! `oxfab bench`: our providers beside the stock ones. docs/performance.md gives the method.
//!
//! A process can hold only one provider of a name, so each side runs in a worker process, and this
//! one asks them for samples in turn.

mod callgrind;
mod case;
mod catalogue;
mod chart;
mod crossing;
mod launch;
mod measure;
mod meter;
mod mpi;
mod protocol;
mod report;
mod worker;
mod workload;

use std::fs;
use std::io::{IsTerminal, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use protocol::Side;
use report::{Metric, Report};
pub use worker::work;

#[derive(clap::Args)]
pub struct Options {
    /// Cases to run, as leading parts of their names. A part may be `*` or a list, as in
    /// `cost/*/tsend/8,4096`. The suites are cost, memory, host, sweep, net and mpi
    #[arg(default_values = ["cost", "memory", "host"])]
    cases: Vec<String>,
    /// Print the names of the cases instead of running them
    #[arg(long)]
    list: bool,
    /// Run one side only
    #[arg(long)]
    side: Option<Side>,
    /// Take one kind of measurement only
    #[arg(long)]
    metric: Option<Metric>,
    /// Timed samples of each case; the best counts
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// Keep each case's callgrind profile in this directory
    #[arg(long, value_name = "DIR")]
    profile: Option<PathBuf>,
    /// Write the figures as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the figures as an SVG chart
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// The directory of our providers [default: those that came with this program]
    #[arg(long, value_name = "DIR")]
    providers: Option<PathBuf>,
    /// Use this machine's cards instead of softnic
    #[arg(long)]
    card: bool,
    /// The two CPUs for timed runs [default: the first two allowed]
    #[arg(long, num_args = 2, value_name = "CPU")]
    cpus: Vec<usize>,
    /// Be the far end of the net suite, for anyone who connects to this address
    #[arg(long, value_name = "IP:PORT", conflicts_with = "peer")]
    serve: Option<SocketAddr>,
    /// Where `--serve` runs, for the net suite
    #[arg(long, value_name = "HOST:PORT")]
    peer: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(address) = options.serve {
        return launch::serve(options, address);
    }
    if mpi::is_chosen(options) {
        return mpi::run(options);
    }
    let mut cases = catalogue::all();
    for pattern in &options.cases {
        let known = cases.iter().any(|case| case.matches(pattern));
        ensure!(known, "no case matches '{pattern}'; `oxfab bench --list '*'` names them all");
    }
    cases.retain(|case| options.cases.iter().any(|pattern| case.matches(pattern)));
    if options.list {
        let names: String = cases.iter().map(|case| format!("{}\n", case.name)).collect();
        return Ok(std::io::stdout().write_all(names.as_bytes())?);
    }

    let mut report = Report::new(options.card)?;
    let plan = measure::plan(&cases, options.metric);
    ensure!(!plan.is_empty(), "none of those cases has that metric");
    let mut bench = measure::Bench::new(options)?;
    for (index, &(case, metric)) in plan.iter().enumerate() {
        show_progress(&format!("[{}/{}] {} ({metric})", index + 1, plan.len(), case.name));
        report.rows.extend(bench.measure(case, metric));
    }
    show_progress("");
    drop(bench);

    print!("{report}");
    let save =
        |path: &PathBuf, text: String| fs::write(path, text).with_context(|| format!("writing {}", path.display()));
    if let Some(path) = &options.json {
        save(path, serde_json::to_string_pretty(&report)? + "\n")?;
    }
    if let Some(path) = &options.svg {
        save(path, chart::draw(&report))?;
    }
    let failures = report.failures(options.side.unwrap_or(Side::Ours));
    ensure!(failures == 0, "{failures} measurements failed");
    Ok(())
}

fn show_progress(line: &str) {
    if std::io::stderr().is_terminal() {
        eprint!("\r\x1b[K{line}");
    }
}
