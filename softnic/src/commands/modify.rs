//! The queue pair state machine, with the attributes that the kernel demands for each step.

use rustix::io::Errno;
use softnic_setup::port::Port;

use super::{Answer, Driver, Outcome, require};
use crate::abi::QpAttributes;
use crate::ib;
use crate::tables::{State, Transport};

const STATE: u32 = 1;
const CURRENT_STATE: u32 = 1 << 1;
const ACCESS: u32 = 1 << 3;
const PKEY_INDEX: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const QKEY: u32 = 1 << 6;
const PATH: u32 = 1 << 7;
const MTU: u32 = 1 << 8;
const TIMEOUT: u32 = 1 << 9;
const RETRIES: u32 = 1 << 10;
const RNR_RETRIES: u32 = 1 << 11;
const RECEIVE_PSN: u32 = 1 << 12;
const MAX_READS_OUT: u32 = 1 << 13;
const RNR_TIMER: u32 = 1 << 15;
const SEND_PSN: u32 = 1 << 16;
const MAX_READS_IN: u32 = 1 << 17;
const PEER_QP: u32 = 1 << 20;

/// The attributes that a step requires, and those that it also allows.
fn step(transport: Transport, from: State, to: State) -> Option<(u32, u32)> {
    use State::*;
    let connected = transport == Transport::Rc;
    let guard = if connected { ACCESS } else { QKEY };
    let while_sending = CURRENT_STATE | guard | if connected { RNR_TIMER } else { 0 };
    Some(match (from, to) {
        (_, Reset) | (Init | ReadyToReceive | ReadyToSend | Error, Error) => (0, 0),
        (Reset, Init) => (PKEY_INDEX | PORT | guard, 0),
        (Init, Init) => (0, PKEY_INDEX | PORT | guard),
        (Init, ReadyToReceive) if connected => {
            (PATH | MTU | PEER_QP | RECEIVE_PSN | MAX_READS_IN | RNR_TIMER, PKEY_INDEX | guard)
        }
        (Init, ReadyToReceive) => (0, PKEY_INDEX | guard),
        (ReadyToReceive, ReadyToSend) => match transport {
            Transport::Rc => (SEND_PSN | TIMEOUT | RETRIES | RNR_RETRIES | MAX_READS_OUT, while_sending),
            Transport::Srd => (SEND_PSN, while_sending | RNR_RETRIES),
            Transport::Ud => (SEND_PSN, while_sending),
        },
        (ReadyToSend, ReadyToSend) => (0, while_sending),
        _ => return None,
    })
}

/// Returns `old` with the attributes that `new` names, if the card takes their values.
fn merge(mut old: QpAttributes, new: &QpAttributes, port: &Port, partitions: usize) -> Result<QpAttributes, Errno> {
    macro_rules! take {
        ($($bit:ident: $field:ident if $valid:expr;)*) => {$(
            if new.mask & $bit != 0 {
                require($valid, Errno::INVAL)?;
                old.$field = new.$field;
            }
        )*};
    }
    take! {
        ACCESS: access if true;
        PKEY_INDEX: pkey_index if usize::from(new.pkey_index) < partitions;
        PORT: port_number if new.port_number == 1;
        QKEY: qkey if true;
        PATH: path if port.accepts(&new.path);
        MTU: mtu if (1..=5).contains(&new.mtu);
        TIMEOUT: timeout if new.timeout < 32;
        RETRIES: retries if new.retries < 8;
        RNR_RETRIES: rnr_retries if new.rnr_retries < 8;
        RECEIVE_PSN: receive_psn if true;
        SEND_PSN: send_psn if true;
        MAX_READS_OUT: max_reads_out if new.max_reads_out <= ib::MAX_READS;
        MAX_READS_IN: max_reads_in if new.max_reads_in <= ib::MAX_READS;
        RNR_TIMER: rnr_timer if new.rnr_timer < 32;
        PEER_QP: peer_qp if new.peer_qp >> 24 == 0;
    }
    Ok(old)
}

impl Driver<'_> {
    pub fn modify_qp(&mut self, command: &QpAttributes) -> Outcome {
        let slot = command.handle as usize;
        let queue = self.context.qps.get_mut(&command.handle).ok_or(Errno::INVAL)?;
        let mut locked = self.card.fabric.lock(self.context.id);
        let is_efa = locked.is_efa();
        let qp = &mut locked.tables.qps[slot];
        let states = [State::Reset, State::Init, State::ReadyToReceive, State::ReadyToSend, State::Error];
        let to = match command.mask & STATE {
            0 => qp.state,
            _ => states.into_iter().find(|&state| state as u8 == command.state).ok_or(Errno::INVAL)?,
        };
        let (required, optional) = step(qp.transport, qp.state, to).ok_or(Errno::INVAL)?;
        require(command.mask & !(STATE | optional) == required, Errno::INVAL)?;
        qp.attributes = merge(qp.attributes, command, &self.context.port, self.card.options.partitions().len())?;
        match to {
            State::Error => {
                locked.fail_qp(slot, None);
                drop(locked);
                queue.flush(self.card);
            }
            State::Reset => {
                (qp.state, qp.has_received, qp.queue.taken, queue.fetched) = (to, false, 0, 0);
                queue.waiting.clear();
                for ring in [queue.ring, qp.queue.ring].iter().filter(|ring| ring.bytes > 0) {
                    let ring = locked.rings.get(ring);
                    if is_efa { ring.write(0, &0_u32) } else { ib::reset(ring) }
                }
            }
            _ => qp.state = to,
        }
        Ok(Answer::default())
    }
}
