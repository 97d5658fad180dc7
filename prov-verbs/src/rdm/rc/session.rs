//! How two endpoints agree on a pair of queue pairs, the first time and after every fault.
//!
//! Each attempt has an epoch, whose parity names the lane. A side enters an epoch by draining its old
//! queue pair and offering a new one, along with the count of messages that it has taken. The higher
//! epoch wins, and the exchange is symmetric, so sides that start at once need no tie-break.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::rdm::address::{AddressBytes, EndpointAddress, LANES};

const MAGIC: [u8; 4] = *b"oxr1";
pub const MESSAGE_LEN: usize = size_of::<Message>();

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    TryFromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(u8)]
pub enum Stage {
    /// Nothing has been tried.
    #[default]
    Idle,
    /// We have a queue pair, and know nothing of the peer's.
    Offered,
    /// Ours takes what the peer's sends.
    Connected,
    /// And the peer's takes what ours sends.
    Established,
    /// This session is over for good.
    Lost,
    /// In a message only: the endpoint has closed.
    Closed,
}

/// The one message: the sender's view of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Message {
    magic: [u8; 4],
    pub stage: Stage,
    pub mtu: u8,
    pub reads: u8,
    reserved: u8,
    from: AddressBytes,
    pub to: U64,
    /// 0 if the sender has no session, and then `taken` means nothing.
    from_session: U32,
    /// 0 until the sender has heard from us.
    to_session: U32,
    epoch: U32,
    pub queue_pair: U32,
    pub sequence: U32,
    pub taken: U32,
}

impl Message {
    pub fn parse(bytes: &[u8]) -> Option<(Self, EndpointAddress)> {
        let message = Self::try_read_from_bytes(bytes).ok().filter(|message| message.magic == MAGIC)?;
        let is_sound = match message.stage {
            Stage::Idle => false,
            Stage::Lost | Stage::Closed => true,
            // An epoch near the top would leave none to recover in.
            _ => {
                message.from_session != 0
                    && (1..u32::MAX / 2).contains(&message.epoch.get())
                    && (1..=5).contains(&message.mtu)
                    && message.queue_pair < 1 << 24
            }
        };
        Some((message, EndpointAddress::parse(&message.from).filter(|_| is_sound)?))
    }

    pub fn is_farewell(&self) -> bool {
        self.stage >= Stage::Lost
    }

    /// Whether it may start a session here.
    pub fn is_first(&self) -> bool {
        !self.is_farewell() && self.to_session == 0
    }

    pub fn lane(&self) -> usize {
        self.epoch.get() as usize % LANES
    }

    /// Differs for each queue pair that an endpoint makes, until it wraps.
    pub fn attempt_number(&self) -> u32 {
        self.from_session.get() << 12 ^ self.epoch.get()
    }

    /// The answer of an endpoint that does not have this session, or that has closed.
    pub fn refusal(&self, from: EndpointAddress, to: u64, stage: Stage) -> Self {
        Session { stage, peer: self.from_session.get(), ..Session::default() }.message(from, to)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Session {
    /// Each endpoint counts its sessions from 1, so that a later one is told from a late message.
    id: u32,
    peer: u32,
    epoch: u32,
    pub stage: Stage,
    /// This epoch's queue pair has failed.
    pub broken: bool,
    /// Messages and writes with data that have arrived, modulo 2^32.
    pub taken: u32,
    /// The peer may have been sent something.
    used: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Ignore,
    /// It is for a session that we don't have.
    Refuse,
    /// Tell the peer where we are.
    Reply,
    /// The peer has ended the session. It took `taken`, if it says.
    Lose {
        taken: Option<u32>,
    },
    /// Replace the queue pair, call [`Session::follow`], and judge the message again.
    Renew,
    /// Settle with the peer's count, connect to its queue pair, and call [`Session::advance`].
    Connect,
    /// Call [`Session::advance`].
    Advance,
}

impl Session {
    pub fn new(id: u32) -> Self {
        Self { id, ..Self::default() }
    }

    #[inline(always)]
    pub fn lane(&self) -> usize {
        self.epoch as usize % LANES
    }

    pub fn message(&self, from: EndpointAddress, to: u64) -> Message {
        Message {
            magic: MAGIC,
            stage: self.stage,
            mtu: 0,
            reads: 0,
            reserved: 0,
            from: from.to_bytes(),
            to: to.into(),
            from_session: self.id.into(),
            to_session: self.peer.into(),
            epoch: self.epoch.into(),
            queue_pair: 0.into(),
            sequence: 0.into(),
            taken: self.taken.into(),
        }
    }

    pub fn judge(&self, message: &Message) -> Step {
        let (from, to) = (message.from_session.get(), message.to_session.get());
        if message.is_farewell() {
            let is_ours = message.stage == Stage::Closed || (to == self.id && (from == 0 || from >= self.peer));
            let taken = (to == self.id && from != 0 && from == self.peer).then_some(message.taken.get());
            return if is_ours && self.stage != Stage::Lost { Step::Lose { taken } } else { Step::Ignore };
        }
        if (to != 0 && to != self.id) || (self.stage == Stage::Lost && from != self.peer) {
            return Step::Refuse;
        }
        if self.stage == Stage::Lost {
            return Step::Reply;
        }
        if from < self.peer {
            return Step::Ignore;
        }
        if self.peer != 0 && from > self.peer {
            // The peer has forgotten us. That is harmless only if nothing has passed between us.
            return if self.used || self.taken != 0 { Step::Lose { taken: None } } else { Step::Renew };
        }
        match (message.epoch.get().cmp(&self.epoch), self.stage) {
            (std::cmp::Ordering::Greater, _) => Step::Renew,
            (std::cmp::Ordering::Less, _) => Step::Ignore,
            _ if self.broken => Step::Ignore,
            (_, Stage::Offered) => Step::Connect,
            _ => Step::Advance,
        }
    }

    /// Enters the next epoch on `lane`. The old queue pair has been drained.
    pub fn lead(&mut self, lane: usize) {
        self.epoch += if self.lane() == lane { LANES as u32 } else { 1 };
        (self.stage, self.broken) = (Stage::Offered, false);
    }

    /// Enters the epoch of `message`. The old queue pair has been drained.
    pub fn follow(&mut self, message: &Message) {
        (self.stage, self.broken) = (Stage::Offered, false);
        // What the drain found may have come from a session that the peer has forgotten.
        if self.peer == 0 || self.taken == 0 || self.peer == message.from_session.get() {
            (self.peer, self.epoch) = (message.from_session.get(), message.epoch.get());
        }
    }

    /// Our queue pair is connected to the one in `message`. Returns whether the peer awaits a reply.
    pub fn advance(&mut self, message: &Message) -> bool {
        self.peer = message.from_session.get();
        self.stage =
            self.stage.max(if message.stage == Stage::Offered { Stage::Connected } else { Stage::Established });
        self.used |= self.stage == Stage::Established;
        message.stage < Stage::Established
    }
}
