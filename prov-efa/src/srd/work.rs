//! A piece of work as the link keeps it: enough to post it again.

use rdma::efa::{INLINE_BYTES, Operation, Payload, Piece, Remote, Request, Route};

/// What the card does with the bytes that are staged in a slot.
#[derive(Clone, Copy, Debug, Default)]
pub enum Action {
    #[default]
    Send,
    /// Sends them, and then this.
    SendWith(Piece),
    WriteStaged(Remote, Option<u32>),
    Write(Piece, Remote, Option<u32>),
    Read(Piece, Remote),
}

impl Action {
    /// Whether the peer must have a receive buffer posted, or else room in its completion queue.
    #[inline(always)]
    pub fn needs_receiver(self) -> bool {
        match self {
            Self::Send | Self::SendWith(_) => true,
            Self::WriteStaged(_, data) | Self::Write(_, _, data) => data.is_some(),
            Self::Read(..) => false,
        }
    }

    /// `staged` describes the slot's bytes, and `block` is their start.
    #[inline(always)]
    pub fn request(self, id: u16, route: Route, staged: Piece, block: Option<&[u8; INLINE_BYTES]>) -> Request<'_> {
        // The card checks the key even of an empty piece.
        let keyed = |local: Piece| if local.len == 0 { staged } else { local };
        let (operation, immediate) = match (self, block) {
            (Self::Send, Some(block)) => (Operation::Send(Payload::Inline(block, staged.len as usize)), None),
            (Self::Send, None) => (Operation::Send(Payload::One(staged)), None),
            (Self::SendWith(attached), _) => (Operation::Send(Payload::Two(staged, attached)), None),
            (Self::WriteStaged(remote, data), _) => (Operation::Write(staged, remote), data),
            (Self::Write(local, remote, data), _) => (Operation::Write(keyed(local), remote), data),
            (Self::Read(local, remote), _) => (Operation::Read(keyed(local), remote), None),
        };
        Request { immediate, ..Request::new(id, route, operation) }
    }
}
