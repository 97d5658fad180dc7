//! The process that loads one side's provider and runs what it is asked to.

use std::os::fd::AsFd;

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::case::{Case, Work};
use super::protocol::{Answer, Channel, Reply, Request, Step};
use super::workload::{self, Hub, Pairs, Partner, Provider};
use super::{catalogue, crossing};

/// Endpoints are slow to open under callgrind, so they serve as many samples as they suit.
#[derive(Default)]
struct Rigs {
    pairs: Option<Pairs>,
    hub: Option<Hub>,
    partner: Option<Partner>,
}

pub fn work() -> Result<()> {
    // A thousand endpoints need more descriptors than the usual soft limit.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let mut channel = Channel::new(std::io::stdin().as_fd().try_clone_to_owned()?);
    let cases = catalogue::all();
    let mut rigs = Rigs::default();
    while let Some(request) = channel.receive()? {
        let reply: Reply = rigs.serve(&cases, request).map_err(|error| format!("{error:#}"));
        channel.send(&reply)?;
    }
    Ok(())
}

impl Rigs {
    fn serve(&mut self, cases: &[Case], request: Request) -> Result<Answer> {
        let case = cases.iter().find(|case| case.name == request.case).context("unknown case")?;
        let provider = Provider { link: case.link, side: request.side };
        match (request.step, case.work, &mut self.partner) {
            (Step::Sample(metric), Work::Transfer(transfer), _) => {
                let pairs = match self.pairs.take().filter(|pairs| pairs.shape == transfer.shape) {
                    Some(pairs) => pairs,
                    None => Pairs::open(provider, transfer.shape)?,
                };
                self.pairs.insert(pairs).sample(&transfer, metric)
            }
            (Step::Sample(metric), Work::Hub(peers), _) => {
                let hub = match self.hub.take().filter(|hub| hub.peers() == peers) {
                    Some(hub) => hub,
                    None => Hub::open(provider, peers)?,
                };
                self.hub.insert(hub).sample(metric)
            }
            (Step::Sample(metric), Work::Control(control), _) => workload::control(provider, control, metric),
            (Step::Sample(_), Work::Footprint(footprint), _) => workload::footprint(provider, footprint),
            (Step::Open { cpu }, _, partner) => {
                cpu.map(crossing::pin).transpose()?;
                let name = partner.insert(Partner::open(provider)?).name()?;
                Ok(Answer { name, ..Answer::default() })
            }
            (Step::Meet(name), _, Some(partner)) => partner.meet(&name).map(|()| Answer::default()),
            (Step::Exchange { leads }, Work::Exchange(exchange), Some(partner)) => partner.sample(exchange, leads),
            (step, ..) => bail!("{step:?} does not apply to {}", case.name),
        }
    }
}
