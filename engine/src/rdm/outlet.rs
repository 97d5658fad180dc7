//! Turns headers and application data into work for a link, and says what each token stands for.

use shim::{Buffer, Context, Flags};
use wire::{Control, Header, Identity};

use super::peers::{Agreed, Peer};
use crate::memory::copy::CopyFailed;
use crate::memory::{self, copy};
use crate::{Link, NotTaken, PeerId, Post, Segment, Token};

/// What packets on a datagram link say of their sender.
#[derive(Default)]
pub struct Name {
    pub raw_address: [u8; 32],
    pub connection_id: u32,
}

impl Name {
    #[inline(always)]
    pub fn toward<L: Link>(&self, peer: &Peer) -> Identity<'_> {
        if L::DATAGRAM && !peer.agreed.contains(Agreed::KNOWS_US) {
            Identity::Address(&self.raw_address)
        } else {
            self.brief::<L>()
        }
    }

    /// For a peer that already knows our address.
    #[inline(always)]
    pub fn brief<L: Link>(&self) -> Identity<'_> {
        if L::DATAGRAM { Identity::Connection(self.connection_id) } else { Identity::Anonymous }
    }
}

/// What a token stands for.
#[derive(Clone, Copy)]
pub enum Work {
    /// A whole operation, which has no other record. `flags` are its completion's, with `COMPLETION`
    /// if that is wanted in the CQ. `message_id` counts for messages and atomics.
    Whole {
        context: Context,
        flags: Flags,
        message_id: u32,
    },
    Outbound(u32),
    Inbound(u32),
    /// A request whose only record is that of its `answer`. An atomic has a `message_id`.
    Question {
        answer: u32,
        message_id: Option<u32>,
    },
    /// See [`super::peers::Reply::Withdrawal`].
    Withdrawal(u32),
    /// A reply that the peer is waiting for.
    Reply,
    /// See [`super::peers::Reply::Filler`]. It holds the peer's `restarts`.
    Filler(u32),
    /// A handshake or a probe, which may well find the peer gone.
    Courtesy,
    /// An operation or a reply whose end nobody would see. See [`Link::SPARES_COMPLETIONS`].
    Unwatched,
}

/// Completion flags have an operation's bit and a direction's, so the other kinds of token use numbers below both.
const UNWATCHED: u32 = 0;
const OUTBOUND: u32 = 1;
const INBOUND: u32 = 2;
const REPLY: u32 = 3;
const WITHDRAWAL: u32 = 4;
const QUESTION: u32 = 5;
const FILLER: u32 = 6;
const COURTESY: u32 = 7;

impl From<Work> for Token {
    #[inline(always)]
    fn from(work: Work) -> Self {
        match work {
            Work::Whole { context, flags, message_id } => {
                Self { word: context.0 as u64, kind: flags.bits() as u32, id: message_id }
            }
            Work::Outbound(id) => Self { word: 0, kind: OUTBOUND, id },
            Work::Inbound(id) => Self { word: 0, kind: INBOUND, id },
            Work::Question { answer, message_id } => {
                Self { word: message_id.map_or(u64::MAX, u64::from), kind: QUESTION, id: answer }
            }
            Work::Unwatched => Self { word: 0, kind: UNWATCHED, id: 0 },
            Work::Withdrawal(id) => Self { word: 0, kind: WITHDRAWAL, id },
            Work::Reply => Self { word: 0, kind: REPLY, id: 0 },
            Work::Filler(id) => Self { word: 0, kind: FILLER, id },
            Work::Courtesy => Self { word: 0, kind: COURTESY, id: 0 },
        }
    }
}

impl From<Token> for Work {
    #[inline(always)]
    fn from(Token { word, kind, id }: Token) -> Self {
        if kind > COURTESY {
            return Self::Whole {
                context: Context(word as usize),
                flags: Flags::from_bits_retain(kind.into()),
                message_id: id,
            };
        }
        match kind {
            OUTBOUND => Self::Outbound(id),
            INBOUND => Self::Inbound(id),
            QUESTION => Self::Question { answer: id, message_id: word.try_into().ok() },
            WITHDRAWAL => Self::Withdrawal(id),
            REPLY => Self::Reply,
            FILLER => Self::Filler(id),
            UNWATCHED => Self::Unwatched,
            _ => Self::Courtesy,
        }
    }
}

impl Token {
    /// A link must retry this for as long as the peer lives, even under `FI_RM_DISABLED`, because no
    /// application could post it again.
    pub fn is_reply(self) -> bool {
        matches!(self.into(), Work::Inbound(_) | Work::Withdrawal(_) | Work::Reply | Work::Filler(_) | Work::Courtesy)
    }
}

/// Bytes to send.
#[derive(Clone, Copy)]
pub enum Bytes<'a> {
    /// Application memory, which stays as it is until the operation completes.
    Lent(&'a [Buffer]),
    /// Application memory that is the caller's again when the call returns.
    Fleeting(&'a [Buffer]),
    Own(&'a [u8]),
}

impl<'a> Bytes<'a> {
    pub const NONE: Self = Self::Own(&[]);

    #[inline(always)]
    pub fn of(buffers: &'a [Buffer], flags: Flags) -> Self {
        if flags.contains(Flags::INJECT) { Self::Fleeting(buffers) } else { Self::Lent(buffers) }
    }

    #[inline(always)]
    pub fn copy_to(self, offset: usize, packet: &mut [u8]) -> Result<(), CopyFailed> {
        match self {
            Self::Lent(buffers) | Self::Fleeting(buffers) => return copy::gather(buffers, offset, packet),
            Self::Own([]) => {}
            Self::Own(bytes) => packet.copy_from_slice(&bytes[offset..][..packet.len()]),
        }
        Ok(())
    }

    /// The range as memory that the card can read in place, if it lies in one registered buffer.
    #[inline(always)]
    pub fn registered(self, offset: usize, len: usize) -> Option<Segment> {
        let Self::Lent(buffers) = self else { return None };
        let buffer = one_piece(buffers, offset, len)?;
        Some(Segment { buffer, key: buffer.registration()?.local_key })
    }

    /// The range as memory that a link without a card can copy, if it lies in one buffer of the host's.
    #[inline(always)]
    fn plain(self, offset: usize, len: usize) -> Option<Segment> {
        let (Self::Lent(buffers) | Self::Fleeting(buffers)) = self else { return None };
        one_piece(buffers, offset, len).filter(|buffer| !buffer.is_on_device()).map(|buffer| Segment { buffer, key: 0 })
    }
}

#[inline(always)]
fn one_piece(buffers: &[Buffer], offset: usize, len: usize) -> Option<Buffer> {
    let (index, offset) = memory::locate(buffers.iter().map(Buffer::len), offset)?;
    Some(buffers[index].part(offset, len)).filter(|buffer| buffer.len() == len)
}

/// A link, facing one peer.
pub struct Outlet<'a, L> {
    pub link: &'a mut L,
    pub id: PeerId,
    pub peer: &'a mut Peer,
    pub identity: Identity<'a>,
    /// [`crate::Limits::attach`].
    pub attach: usize,
    pub more: bool,
}

impl<L: Link> Outlet<'_, L> {
    /// Sends `header` and `len` bytes from `offset` on. If `L::CARD`, the link now holds a token.
    #[inline(always)]
    pub fn packet(
        &mut self,
        header: &Header<'_>,
        bytes: Bytes<'_>,
        offset: usize,
        len: usize,
        work: Work,
    ) -> Result<(), NotTaken> {
        let identity = self.identity;
        let attached = match (len >= self.attach, L::CARD) {
            (false, _) => None,
            (true, true) => bytes.registered(offset, len),
            (true, false) => bytes.plain(offset, len),
        };
        let copied = if attached.is_some() { 0 } else { len };
        self.link.send(
            self.post(work),
            header.encoded_len(identity) + copied,
            #[inline(always)]
            |packet| bytes.copy_to(offset, header.encode(identity, len, packet)),
            attached,
        )?;
        self.peer.tokens += u32::from(L::CARD && !matches!(work, Work::Unwatched));
        Ok(())
    }

    #[inline(never)]
    pub fn control(&mut self, control: Control, work: Work) -> Result<(), NotTaken> {
        self.packet(&Header::Control(control), Bytes::NONE, 0, 0, work)
    }

    /// Posts a read or a write, for which the link always holds a token.
    #[inline(always)]
    pub fn rdma(
        &mut self,
        work: Work,
        start: impl FnOnce(&mut L, Post) -> Result<(), NotTaken>,
    ) -> Result<(), NotTaken> {
        let post = self.post(work);
        start(self.link, post)?;
        self.peer.tokens += 1;
        Ok(())
    }

    #[inline(always)]
    fn post(&self, work: Work) -> Post {
        Post { peer: self.id, token: work.into(), more: self.more }
    }
}

/// An [`Outlet`] that borrows only the fields of the core that it needs.
macro_rules! outlet {
    ($core:expr, $link:expr, $id:expr, $more:expr) => {{
        let peer = &mut $core.peers[$id];
        $crate::rdm::outlet::Outlet {
            link: &mut *$link,
            id: $id,
            identity: $core.name.toward::<L>(peer),
            attach: $core.lanes[$crate::rdm::peers::Lane::of::<L>() as usize].limits.attach,
            peer,
            more: $more,
        }
    }};
}
pub(super) use outlet;
