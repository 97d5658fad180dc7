//! Checking an operation and handing it to the card.

use shim::{Buffer, Context, Error, FabricAddress, Flags, IOV_LIMIT, Message, Receive, Result, Rma};

use super::hub::State;
use super::pool::Seat;
use super::{Action, Piece, Queue, Ticket, Work};
use crate::memory::{Buffers, apart, total_len};

/// An operation for the send queue.
pub struct Request<'a> {
    pub action: Action,
    /// The flags of its completion.
    pub kind: Flags,
    pub buffers: &'a [Buffer],
    pub peer: FabricAddress,
    pub data: u64,
    pub flags: Flags,
    pub context: Context,
    pub bounds: &'a Bounds,
}

/// The sizes of one kind of request. One that is not offered has every length too long.
pub struct Bounds {
    max_pieces: usize,
    too_long: usize,
    too_long_inline: usize,
}

impl Bounds {
    pub fn new(max_pieces: usize, max_len: u32, max_inline: u32) -> Self {
        let too_long = if max_pieces == 0 { 0 } else { max_len as usize + 1 };
        Self { max_pieces, too_long, too_long_inline: too_long.min(max_inline as usize + 1) }
    }

    #[cold]
    fn refuse(&self, pieces: usize, len: usize) -> Error {
        if self.max_pieces == 0 {
            not_offered()
        } else if pieces > self.max_pieces {
            too_many_pieces(pieces, self.max_pieces)
        } else if len < self.too_long_inline {
            refuse(Error::NOT_SUPPORTED, "this endpoint cannot inject from GPU memory")
        } else {
            let most = if len < self.too_long { self.too_long_inline } else { self.too_long } - 1;
            log::warn!("the operation has {len} bytes, and the limit is {most}");
            Error::MESSAGE_SIZE
        }
    }
}

impl<Q: Queue> Seat<Q> {
    #[inline(always)]
    pub fn send(&self, message: Message<'_>) -> Result<()> {
        match (message.tag, self.shape.prefix) {
            (Some(_), _) => Err(Error::NOT_IMPLEMENTED),
            (None, prefix) if prefix == 0 || Q::CONNECTED.is_some() => self.send_payload(message),
            (None, _) => apart(
                message.buffers,
                #[inline(always)]
                |buffers| self.send_after_prefix(&Message { buffers, ..message }),
            ),
        }
    }

    #[inline(never)]
    fn send_after_prefix(&self, message: &Message<'_>) -> Result<()> {
        let mut buffers: Buffers = message.buffers.iter().copied().collect();
        match buffers.first_mut().filter(|first| first.len() >= self.shape.prefix) {
            Some(first) => *first = first.part(self.shape.prefix, usize::MAX),
            None => return Err(refuse(Error::INVALID, "the first buffer must start with the message prefix")),
        }
        self.send_payload(Message { buffers: &buffers, ..*message })
    }

    #[inline(always)]
    fn send_payload(&self, message: Message<'_>) -> Result<()> {
        let Message { buffers, destination: peer, data, flags, context, .. } = message;
        let (action, kind, bounds) = (Action::Send, Flags::MSG | Flags::SEND, &self.sends);
        self.submit(Request { action, kind, buffers, peer, data, flags, context, bounds })
    }

    /// `direction` is `READ` or `WRITE`, and `class` is `RMA` or `ATOMIC`.
    #[inline(always)]
    pub fn rma(&self, rma: Rma<'_>, direction: Flags, class: Flags) -> Result<()> {
        let Rma { buffers, peer, remote, data, flags, context } = rma;
        let &[remote] = remote else {
            return Err(refuse(Error::INVALID, "this endpoint's RMA takes exactly one remote piece"));
        };
        if total_len(buffers) as u64 > remote.len {
            return Err(refuse(Error::INVALID, "an RMA's local buffers are longer than its remote piece"));
        }
        let (action, bounds) = match direction {
            Flags::WRITE => (Action::Write(remote), &self.writes),
            _ => (Action::Read(remote), &self.reads),
        };
        self.submit(Request { action, kind: direction | class, buffers, peer, data, flags, context, bounds })
    }

    #[inline(always)]
    pub fn submit(&self, request: Request<'_>) -> Result<()> {
        let Request { action, buffers, flags, bounds, .. } = request;
        let (len, is_outgoing) = (total_len(buffers), matches!(action, Action::Send | Action::Write(_)));
        if buffers.len() <= bounds.max_pieces.max(1) {
            if is_outgoing && len < bounds.too_long_inline && !buffers.iter().any(Buffer::is_on_device) {
                return self.post(request, len, true);
            } else if len < bounds.too_long && !(is_outgoing && flags.contains(Flags::INJECT)) {
                return self.post(request, len, false);
            }
        }
        Err(bounds.refuse(buffers.len(), len))
    }

    #[inline(always)]
    fn post(&self, request: Request<'_>, len: usize, inline: bool) -> Result<()> {
        let Request { action, buffers, flags, .. } = request;
        let mut pieces = [Piece::default(); IOV_LIMIT];
        let pieces = fill(&mut pieces, buffers, !inline, usize::MAX)?;
        let data = flags.contains(Flags::REMOTE_CQ_DATA).then_some(request.data as u32);

        let state = &mut *self.hub.state.lock();
        let State { members, queue, .. } = state;
        let Some((member, pair)) = members.with_pair(self.index) else { return Err(Error::BAD_STATE) };
        // A constant has nothing to drop, and saying so keeps this out of memory.
        let mut connected = std::mem::ManuallyDrop::new(Q::CONNECTED);
        let route = match Q::CONNECTED {
            Some(_) => connected.as_mut(),
            None => member.routes.get_mut(request.peer as usize).and_then(Option::as_mut),
        };
        let Some(route) = route else {
            queue.flush();
            return Err(unknown(request.peer));
        };
        let Some(slot) = member.sends.take(request.context, request.kind, flags) else {
            return Err(self.make_room(state));
        };
        let ticket = Ticket { pair: self.index as u32, slot };
        let work = Work { ticket, action, pieces, len, inline, data, flags, buffers };
        // SAFETY: the application lends the buffers until the completion, and a slot was free.
        unsafe { queue.post(pair, route, work) }.inspect_err(|_| _ = member.sends.release(slot))
    }

    #[inline(always)]
    pub fn receive(&self, receive: Receive<'_>) -> Result<()> {
        with_receive_pieces(
            &receive,
            self.shape.receive_pieces,
            Q::LONGEST_RECEIVE,
            #[inline(always)]
            |pieces| {
                let state = &mut *self.hub.state.lock();
                let State { members, queue, .. } = state;
                let Some((member, pair)) = members.with_pair(self.index) else { return Err(Error::BAD_STATE) };
                let Some(slot) = member.receives.take(receive.context, Flags::MSG | Flags::RECV, receive.flags) else {
                    return Err(self.make_room(state));
                };
                let (ticket, more) = (Ticket { pair: self.index as u32, slot }, receive.flags.contains(Flags::MORE));
                // SAFETY: the application lends the buffers until the completion, and a slot was free.
                unsafe { queue.post_receive(pair, ticket, pieces, more) }
                    .inspect_err(|_| _ = member.receives.release(slot))
            },
        )
        .map_err(|error| if self.shares_receives() { not_offered() } else { error })
    }

    /// Only connections can, and saying so spares the others a test.
    #[inline(always)]
    fn shares_receives(&self) -> bool {
        Q::CONNECTED.is_some() && self.shape.receive_depth == 0
    }

    /// Progress is automatic here, so an application that only injects need never read its CQ.
    #[cold]
    fn make_room(&self, state: &mut State<Q>) -> Error {
        state.queue.flush();
        self.hub.drain(state);
        Error::AGAIN
    }
}

#[inline(always)]
pub fn with_receive_pieces(
    receive: &Receive<'_>,
    max_pieces: usize,
    longest: usize,
    post: impl FnOnce(&[Piece]) -> Result<()>,
) -> Result<()> {
    if receive.tag.is_some() {
        return Err(Error::NOT_IMPLEMENTED);
    } else if receive.flags.contains(Flags::MULTI_RECV) {
        return Err(refuse(Error::BAD_FLAGS, "this endpoint has no FI_MULTI_RECV"));
    } else if receive.buffers.len() > max_pieces.max(1) {
        return Err(too_many_pieces(receive.buffers.len(), max_pieces));
    }
    post(fill(&mut [Piece::default(); IOV_LIMIT], receive.buffers, true, longest)?)
}

#[inline(always)]
fn fill<'a>(
    pieces: &'a mut [Piece; IOV_LIMIT],
    buffers: &[Buffer],
    needs_keys: bool,
    longest: usize,
) -> Result<&'a [Piece]> {
    let pieces = &mut pieces[..buffers.len()];
    for (piece, buffer) in pieces.iter_mut().zip(buffers) {
        let key = match needs_keys.then(|| buffer.registration()) {
            Some(Some(registration)) => registration.local_key as u32,
            Some(None) if !buffer.is_empty() => return Err(unregistered()),
            _ => 0,
        };
        *piece = Piece { address: buffer.address(), len: buffer.len().min(longest) as u32, key };
    }
    Ok(pieces)
}

#[cold]
#[inline(never)]
pub fn refuse(error: Error, why: &str) -> Error {
    log::warn!("{why}");
    error
}

#[cold]
fn unregistered() -> Error {
    refuse(Error::INVALID, "each buffer needs the descriptor of a region that it lies in (FI_MR_LOCAL)")
}

#[cold]
fn unknown(peer: FabricAddress) -> Error {
    log::warn!("fi_addr_t {peer} is not in the address vector, or cannot be reached");
    Error::INVALID
}

#[cold]
fn not_offered() -> Error {
    refuse(Error::NOT_SUPPORTED, "this endpoint does not take that operation")
}

#[cold]
fn too_many_pieces(pieces: usize, most: usize) -> Error {
    log::warn!("the operation has {pieces} pieces, and the limit is {most}");
    Error::INVALID
}
