//! Takes the samples of one case, from the two sides in turn.

use std::fs;

use anyhow::{Context, Result};

use super::callgrind::{self, Profiles};
use super::case::{Case, Link, Work};
use super::launch::Worker;
use super::protocol::{Side, Step};
use super::report::{Figure, Metric, Outcome, Row};
use super::{Options, crossing};

const SIDES: [Side; 2] = [Side::Ours, Side::Stock];

/// Orders the measurements so that neighbours can share workers.
pub fn plan(cases: &[Case], only: Option<Metric>) -> Vec<(&Case, Metric)> {
    let applies = |case: &Case, metric| match case.work {
        Work::Footprint(_) => metric == Metric::Bytes,
        Work::Exchange(_) => metric == Metric::Time,
        // Callgrind runs one thread at a time.
        Work::Transfer(transfer) if transfer.shape.threads > 1 => metric == Metric::Time,
        _ => metric != Metric::Bytes,
    };
    [Metric::Instructions, Metric::Bytes, Metric::Time]
        .into_iter()
        .filter(|metric| only.is_none_or(|only| only == *metric))
        .flat_map(|metric| cases.iter().map(move |case| (case, metric)))
        .filter(|&(case, metric)| applies(case, metric))
        .collect()
}

pub struct Bench<'a> {
    options: &'a Options,
    /// Each side's worker, or its two for an exchange.
    crews: [Vec<Worker>; 2],
    /// What the crews were started for.
    purpose: Option<(Link, Metric, bool, bool)>,
}

/// One sample from each side, and the cache line's crossing time while they were taken.
struct Round {
    figures: [Option<Figure>; 2],
    crossing: Option<f64>,
}

impl<'a> Bench<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        if let Some(directory) = &options.profile {
            fs::create_dir_all(directory).with_context(|| format!("creating {}", directory.display()))?;
        }
        Ok(Self { options, crews: Default::default(), purpose: None })
    }

    pub fn measure(&mut self, case: &Case, metric: Metric) -> Vec<Row> {
        let is_exchange = matches!(case.work, Work::Exchange(_));
        let purpose = Some((case.link, metric, is_exchange, case.has_many_endpoints()));
        if self.purpose != purpose || metric == Metric::Bytes {
            (self.crews, self.purpose) = (Default::default(), purpose);
        }
        let cpus = crossing::choose_cpus(&self.options.cpus).ok().filter(|_| case.matches("host"));
        let samples = if metric == Metric::Time { self.options.samples } else { 1 };

        let mut errors = [None, None];
        let mut rounds = Vec::new();
        let mut unsteady = None;
        for _ in 0..3 * samples {
            let mut crossings: Vec<f64> = cpus.map(crossing::measure).into_iter().collect();
            let figures = SIDES.map(|side| {
                let error = &mut errors[side as usize];
                if error.is_some() || self.options.side.is_some_and(|only| only != side) {
                    return None;
                }
                let sample = self.sample(case, metric, side);
                crossings.extend(cpus.map(crossing::measure));
                sample
                    .map_err(|cause| {
                        self.crews[side as usize].clear();
                        *error = Some(format!("{cause:#}"));
                    })
                    .ok()
            });
            let crossing = crossings.iter().copied().reduce(f64::min);
            let round = Round { figures, crossing };
            // A hypervisor may move the CPUs between caches at any time.
            if crossings.iter().all(|&ns| Some(ns / 1.5) <= crossing) {
                rounds.push(round);
            } else {
                unsteady = Some(round);
            }
            if rounds.len() == samples as usize {
                break;
            }
        }
        if rounds.is_empty() {
            rounds.extend(unsteady);
        }
        rows(case, metric, rounds, &errors)
    }

    fn sample(&mut self, case: &Case, metric: Metric, side: Side) -> Result<Figure> {
        let crew = &mut self.crews[side as usize];
        if crew.is_empty() {
            *crew = hire(self.options, case, metric, side)?;
        }
        if let [leader, follower] = &mut crew[..] {
            follower.request(case, Step::Exchange { leads: false })?;
            let (led, followed) = (leader.ask(case, Step::Exchange { leads: true }), follower.answer());
            return Ok(led.and_then(|answer| followed.map(|_| answer))?.figure);
        }
        let answer = crew[0].ask(case, Step::Sample(metric))?;
        let Some(profiles) = &mut crew[0].profiles else {
            return Ok(answer.figure);
        };
        let profile = profiles.take()?;
        if let Some(directory) = &self.options.profile {
            let name = format!("{}.{side:?}", case.name.replace('/', "_"));
            fs::write(directory.join(name.to_lowercase()), &profile)?;
        }
        Ok(callgrind::figure(&profile, answer.operations))
    }
}

fn hire(options: &Options, case: &Case, metric: Metric, side: Side) -> Result<Vec<Worker>> {
    let profiles = (metric == Metric::Instructions).then(Profiles::new).transpose()?;
    let mut leader = Worker::start(options, case, side, profiles)?;
    if !matches!(case.work, Work::Exchange(_)) {
        return Ok(vec![leader]);
    }
    let (mut follower, cpus) = if case.link == Link::Local {
        (Worker::start(options, case, side, None)?, crossing::choose_cpus(&options.cpus)?.map(Some))
    } else {
        let peer = options.peer.as_ref().context("the net suite needs --peer")?;
        (Worker::connect(peer, case, side)?, [options.cpus.first().copied(), options.cpus.last().copied()])
    };
    let leader_name = leader.ask(case, Step::Open { cpu: cpus[0] })?.name;
    let follower_name = follower.ask(case, Step::Open { cpu: cpus[1] })?.name;
    leader.ask(case, Step::Meet(follower_name))?;
    follower.ask(case, Step::Meet(leader_name))?;
    Ok(vec![leader, follower])
}

/// The best of each side, apart for rounds in which the CPUs shared a cache and those in which not.
fn rows(case: &Case, metric: Metric, rounds: Vec<Round>, errors: &[Option<String>; 2]) -> Vec<Row> {
    let (near, far): (Vec<_>, Vec<_>) = rounds.into_iter().partition(|round| !Row::is_far(round.crossing));
    let row = |rounds: Vec<Round>| {
        let [ours, stock] = [0, 1].map(|side| {
            let figures = rounds.iter().filter_map(|round| round.figures[side]);
            let best = figures.min_by(|a, b| a.total.total_cmp(&b.total));
            errors[side].clone().map(Outcome::Error).or(best.map(Outcome::Figure))
        });
        let crossing = rounds.iter().filter_map(|round| round.crossing).reduce(f64::min);
        Row { case: case.name.clone(), metric, ours, stock, crossing }
    };
    [near, far].into_iter().filter(|rounds| !rounds.is_empty()).map(row).collect()
}
