//! The cost of setting up, in time and in memory.

use anyhow::{Context, Result, ensure};
use fabric_client::{Buf, Node, Object, sys::*};

use super::{Hub, Patience, Provider, Reader, idle_names, post_all};
use crate::bench::case::{Control, Footprint, Shape};
use crate::bench::meter::{Meter, Phase};
use crate::bench::protocol::Answer;
use crate::bench::report::{Figure, Metric};

pub fn control(provider: Provider, control: Control, metric: Metric) -> Result<Answer> {
    let (setup, mut reader) = (provider.setup(), Reader::new());
    let node = Node::open(&provider.find(Shape::USUAL)?, &setup)?;
    reader.poll(&node.rx)?;
    let mut meter = Meter::new(metric);
    let mut repeat = |times: usize, work: &mut dyn FnMut() -> Result<()>| {
        Meter::Markers.charge(Phase::PostSend, &mut *work)?;
        meter = Meter::new(metric);
        meter.charge(Phase::PostSend, || (0..times).try_for_each(|_| work()))?;
        anyhow::Ok(times)
    };
    let operations = match control {
        Control::EmptyPoll => {
            let mut polls = || (0..1000).try_for_each(|_| reader.poll(&node.rx).map(drop));
            1000 * repeat(10, &mut polls)?
        }
        Control::Getinfo => {
            let hints = provider.hints(Shape::USUAL);
            repeat(10, &mut || Ok(hints.all().map(drop)?))?
        }
        // The first poll is included, since a provider may leave its buffers until then.
        Control::Endpoint => repeat(2, &mut || {
            let other = node.sibling(&setup)?;
            other.ep.enable()?;
            reader.poll(&other.rx).map(drop)
        })?,
        Control::Register(size) => {
            let buf = Buf::new(size);
            repeat(20, &mut || Ok(node.domain.register(buf)?.close()?))?
        }
        Control::Insert(count) => {
            let names = idle_names(&node.ep.name()?, count);
            meter.charge(Phase::PostSend, || insert(&node, &names, count))?;
            count
        }
    };
    Ok(Answer { figure: meter.finish(operations), operations, ..Answer::default() })
}

fn insert(node: &Node, names: &[u8], count: usize) -> Result<()> {
    let addrs = node.av.insert_many(names, count, 0)?;
    ensure!(!addrs.contains(&FI_ADDR_NOTAVAIL), "an address was refused");
    Ok(())
}

/// A field of /proc/self/status, in bytes.
fn memory(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(value.context("no memory figures in /proc")?.trim().parse::<f64>()? * 1024.0)
}

/// Runs in a process that has done nothing else.
pub fn footprint(provider: Provider, footprint: Footprint) -> Result<Answer> {
    let open = || anyhow::Ok(Node::open(&provider.find(Shape::USUAL)?, &provider.setup())?);
    let bytes = match footprint {
        Footprint::Endpoint => {
            greet_self(provider, &open()?)?;
            memory("VmHWM:")?
        }
        Footprint::IdleAddress(count) => {
            let node = open()?;
            greet_self(provider, &node)?;
            let names = idle_names(&node.ep.name()?, count);
            let before = memory("RssAnon:")?;
            for batch in names.chunks(names.len() / count * 100) {
                insert(&node, batch, 100)?;
            }
            (memory("RssAnon:")? - before) / count as f64
        }
        // Both ends of each pair are in this process.
        Footprint::ActivePeer(count) => {
            let before = memory("VmRSS:")?;
            let _hub = Hub::open(provider, count)?;
            (memory("VmRSS:")? - before) / count as f64
        }
    };
    Ok(Answer { figure: Figure::of(bytes), ..Answer::default() })
}

/// Sends two small messages to the endpoint's own address.
fn greet_self(provider: Provider, node: &Node) -> Result<()> {
    let (me, memory) = (node.meet(node)?, node.domain.register(Buf::new(16))?);
    let (mut reader, mut patience) = (Reader::new(), Patience::default());
    for _ in 0..2 {
        node.ep.trecv(memory.buf.slice(8, 8), FI_ADDR_UNSPEC, 0, 0, 1)?;
        let (mut posted, mut entries) = (0, 0);
        while entries < 2 {
            posted += post_all(&[me][posted..], |&to| node.ep.tsend(memory.buf.slice(0, 8), to, 0, 2))?;
            provider.run_device();
            entries += reader.poll(&node.tx)? + reader.poll(&node.rx)?;
            patience.spend()?;
        }
    }
    Ok(())
}
