//! The `mpi` suite: the same-host cases through Open MPI, on our provider and on three other paths.

mod job;

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use job::{Contender, Job, Launcher};
use serde::Serialize;

use super::case::{Case, Exchange, Work};
use super::report::{Row, number};
use super::{Options, catalogue, crossing, show_progress};

/// The best of each contender, in nanoseconds a message.
#[derive(Serialize)]
struct Timing {
    case: String,
    /// Nanoseconds for one cache line between the two CPUs, while the samples were taken.
    crossing: f64,
    #[serde(flatten)]
    times: BTreeMap<&'static str, f64>,
}

impl Timing {
    fn time(&self, contender: Contender) -> Option<f64> {
        self.times.get(contender.name()).copied()
    }

    /// Our time over stock's, and over the better of the other two.
    fn ratios(&self) -> [Option<f64>; 2] {
        let best_other = [Contender::Ucx, Contender::SharedMemory].iter().filter_map(|&other| self.time(other));
        [self.time(Contender::Stock), best_other.reduce(f64::min)]
            .map(|theirs| Some(self.time(Contender::Ours)? / theirs?))
    }
}

pub fn is_chosen(options: &Options) -> bool {
    options.cases.iter().any(|pattern| pattern.split('/').next() == Some("mpi"))
}

/// MPI has no inject call of its own.
fn cases() -> Vec<(Case, Exchange)> {
    let renamed = |case: Case| match case.work {
        Work::Exchange(exchange) if !exchange.inject => {
            Some((Case { name: format!("mpi/{}", case.name.strip_prefix("host/")?), ..case }, exchange))
        }
        _ => None,
    };
    catalogue::all().into_iter().filter_map(renamed).collect()
}

pub fn run(options: &Options) -> Result<()> {
    let mut cases = cases();
    for pattern in &options.cases {
        let known = cases.iter().any(|(case, _)| case.matches(pattern));
        ensure!(known, "no MPI case matches '{pattern}'; the mpi suite runs alone, and `--list mpi` names its cases");
    }
    cases.retain(|(case, _)| options.cases.iter().any(|pattern| case.matches(pattern)));
    if options.list {
        cases.iter().for_each(|(case, _)| println!("{}", case.name));
        return Ok(());
    }
    let has_other_options = options.side.is_some() || options.metric.is_some() || options.profile.is_some();
    ensure!(!has_other_options && options.svg.is_none(), "the mpi suite takes no --side, --metric, --profile or --svg");

    let launcher = Launcher::new(options)?;
    let mut jobs = Vec::new();
    for contender in Contender::ALL {
        match launcher.start(contender) {
            Ok(job) => jobs.push((contender, job)),
            Err(error) if contender == Contender::Ours => return Err(error),
            Err(error) => eprintln!("oxfab: leaving out {}: {error:#}", contender.name()),
        }
    }
    let mut timings = Vec::new();
    for (case, exchange) in &cases {
        show_progress(&case.name);
        timings.extend(measure(&case.name, exchange, &mut jobs, launcher.cpus, options.samples)?);
    }
    show_progress("");
    print(&timings);
    if let Some(path) = &options.json {
        fs::write(path, serde_json::to_string_pretty(&timings)? + "\n")
            .with_context(|| format!("writing {}", path.display()))?;
    }
    Ok(())
}

/// One timing for CPUs that share a cache and one for CPUs that don't, as far as each occurred.
fn measure(
    name: &str,
    exchange: &Exchange,
    jobs: &mut [(Contender, Job)],
    cpus: [usize; 2],
    samples: u32,
) -> Result<Vec<Timing>> {
    let mut timings = [(); 2].map(|()| Timing { case: name.to_owned(), crossing: f64::MAX, times: BTreeMap::new() });
    let mut before = crossing::measure(cpus);
    for _ in 0..samples {
        for (contender, job) in jobs.iter_mut() {
            let time = job.sample(exchange).with_context(|| format!("{name} on {}", contender.name()))?;
            let after = crossing::measure(cpus);
            let [was_far, is_far] = [before, after].map(|crossing| Row::is_far(Some(crossing)));
            if was_far == is_far {
                let timing = &mut timings[usize::from(is_far)];
                timing.crossing = timing.crossing.min(after);
                timing.times.entry(contender.name()).and_modify(|best| *best = best.min(time)).or_insert(time);
            }
            before = after;
        }
    }
    Ok(timings.into_iter().filter(|timing| timing.times.len() == jobs.len()).collect())
}

fn print(timings: &[Timing]) {
    let cell = |value: Option<f64>| format!("{:>11}", value.map_or("-".into(), number));
    for (is_far, caches) in [(false, "that share a cache"), (true, "with separate caches")] {
        for (is_touched, data) in [(false, ""), (true, ", data written and read")] {
            let belongs = |timing: &&Timing| {
                Row::is_far(Some(timing.crossing)) == is_far && timing.case.contains("-touch/") == is_touched
            };
            let rows: Vec<_> = timings.iter().filter(belongs).collect();
            if rows.is_empty() {
                continue;
            }
            let titles = Contender::ALL.map(Contender::name).into_iter().chain(["vs stock", "vs best"]);
            println!("\nOpen MPI, CPUs {caches}{data}: ns a message; best is the faster of ucx and ob1");
            println!("{:28}{}", "case", titles.map(|title| format!("{title:>11}")).collect::<String>());
            for row in &rows {
                let values = Contender::ALL.map(|contender| row.time(contender)).into_iter().chain(row.ratios());
                println!("{:28}{}", row.case, values.map(cell).collect::<String>());
            }
            let mean = |column: usize| {
                let logarithms: Option<f64> = rows.iter().map(|row| row.ratios()[column].map(f64::ln)).sum();
                cell(logarithms.map(|sum| (sum / rows.len() as f64).exp()))
            };
            println!("{:72}{}{}", "geometric mean", mean(0), mean(1));
        }
    }
}
