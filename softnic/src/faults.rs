//! Injected faults.

use std::time::Duration;
use std::{fs, io};

use fastrand::Rng;
use softnic_setup::fault::{Class, Kind, Rule, Trigger};
use softnic_setup::port::Port;

use crate::events::Event;
use crate::fabric::Fabric;
use crate::region::Locked;
use crate::report;
use crate::tables::{State, Subject, Transport};
use crate::work::Status;

struct Counter {
    rule: Rule,
    seen: u64,
    random: Rng,
}

impl Counter {
    fn fires(&mut self, port: &Port) -> bool {
        let rule = &self.rule;
        if rule.host.is_some_and(|host| host != port.host())
            || rule.device.is_some_and(|device| device != port.device())
        {
            return false;
        }
        self.seen += 1;
        match &rule.trigger {
            Trigger::Next => self.seen == 1,
            Trigger::At(places) => places.contains(&self.seen),
            Trigger::Every(period) => self.seen.is_multiple_of(*period),
            Trigger::Rate(rate) => self.random.f64() < *rate,
        }
    }
}

/// What is to befall one request.
#[derive(Clone, Copy, Default)]
pub struct Fate {
    /// It ends with this status and is not delivered.
    pub before: Option<Status>,
    /// It is delivered and ends with this status.
    pub after: Option<Status>,
    pub hold_request: Duration,
    pub hold_completion: Duration,
    pub strike: Option<Kind>,
}

#[derive(Default)]
pub struct Faults(Vec<Counter>);

impl Faults {
    pub fn add(&mut self, rule: Rule) {
        self.0.push(Counter { random: Rng::with_seed(rule.seed), rule, seen: 0 });
    }

    pub fn registration_fails(&mut self, port: &Port) -> bool {
        let counters = self.0.iter_mut().filter(|counter| counter.rule.kind == Kind::Register);
        counters.map(|counter| counter.fires(port)).filter(|&fired| fired).count() > 0
    }

    pub fn fate(&mut self, port: &Port, transport: Transport, class: Class) -> Fate {
        let mut fate = Fate::default();
        for counter in &mut self.0 {
            let counts = match counter.rule.kind {
                Kind::Register => false,
                Kind::Drop => transport == Transport::Ud,
                _ => transport != Transport::Ud,
            };
            if !counts || counter.rule.class.is_some_and(|only| only != class) || !counter.fires(port) {
                continue;
            }
            let status = counter.rule.status.map_or(Status::PEER_SILENT, |code| Status { efa: code, ib: code });
            let time = Duration::from_millis(counter.rule.milliseconds.into());
            match counter.rule.kind {
                Kind::Before => fate.before = Some(status),
                Kind::After => fate.after = Some(status),
                Kind::Drop => fate.before = Some(Status::OK),
                Kind::Delay => fate.hold_request = time,
                Kind::Late => fate.hold_completion = time,
                kind => fate.strike = Some(kind),
            }
        }
        fate
    }
}

/// The file whose presence tells contexts opened later that a port is down.
pub fn down_marker(fabric: &Fabric, lid: u16) -> std::path::PathBuf {
    fabric.session_path().join(format!("down-{lid}"))
}

/// Applies a fault to every context that this launcher's processes have on a card.
pub fn strike(fabric: &mut Fabric, lid: u16, kind: Kind) {
    let marked = match kind {
        Kind::PortDown => fs::write(down_marker(fabric, lid), ""),
        Kind::PortUp => fs::remove_file(down_marker(fabric, lid)).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        }),
        _ => Ok(()),
    };
    let contexts = marked.and_then(|()| fabric.session_contexts());
    for id in contexts
        .inspect_err(|error| report::violation(format_args!("cannot inject a fault: {error}")))
        .unwrap_or_default()
    {
        if let Some(mut context) = fabric.reach(id).filter(|context| context.tables.port.lid == lid) {
            strike_context(&mut context, kind);
        }
    }
}

fn strike_context(context: &mut Locked, kind: Kind) {
    let pipe = context.async_pipe();
    // A port event names its port where others have a cookie.
    let raise = |event, cookie| pipe.raise(event, &mut Subject { cookie, events: 0 });
    if let Kind::PortDown | Kind::PortUp = kind {
        let down = kind == Kind::PortDown;
        if std::mem::replace(&mut context.tables.port_down, down) != down {
            raise(if down { Event::PortError } else { Event::PortActive }, 1);
        }
        return;
    }
    if kind == Kind::Fatal && !std::mem::replace(&mut context.tables.fatal, true) {
        raise(Event::DeviceFatal, 0);
    }
    for slot in 0..context.tables.qps_used {
        let qp = &context.tables.qps[slot];
        let connected = qp.transport == Transport::Rc && !matches!(qp.state, State::Reset | State::Init);
        if qp.live && (kind == Kind::Fatal || connected) {
            context.fail_qp(slot, (kind == Kind::Break).then_some(Event::QpFatal));
        }
    }
}
