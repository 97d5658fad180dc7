//! Cuts a transfer between two lists of buffers into the single-piece reads and writes that links take.

use arrayvec::ArrayVec;
use shim::{Buffer, Error, Flags, IOV_LIMIT, RemoteSpan, Result};
use wire::Span;

use crate::device::{self, Export};
use crate::memory::{self, Region};
use crate::rdm::outlet::Outlet;
use crate::{Link, Pin, Purpose, Segment};

/// The unit of the in-order promise. No cut of ours falls inside one at the target.
pub const BLOCK: u64 = 128;

#[derive(Default)]
pub struct Cursor {
    /// One for each local buffer.
    pins: ArrayVec<Pin, IOV_LIMIT>,
    /// The next byte to post.
    pub offset: usize,
    /// GPU memory lent on the same host. Its handle travels as the payload of the request.
    pub export: Option<Box<Export>>,
}

impl Cursor {
    pub fn pin<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, buffers: &[Buffer], purpose: Purpose) -> Result<()> {
        let access = match purpose {
            Purpose::Source => Flags::all(),
            Purpose::Destination => Region::FILLABLE,
            Purpose::Lend => Flags::SEND | Flags::REMOTE_READ,
        };
        for buffer in buffers {
            let pin = match Region::of(buffer).filter(|region| L::CARD && region.access().intersects(access)) {
                Some(region) => Pin { keys: region.keys(), hold: None },
                None if buffer.is_empty() => Pin::default(),
                // Links pin only host memory.
                None if buffer.is_on_device() => {
                    self.unpin();
                    return Err(Error::NOT_SUPPORTED);
                }
                None => outlet.link.pin(outlet.id, *buffer, purpose).inspect_err(|_| self.unpin())?,
            };
            self.pins.push(pin);
        }
        Ok(())
    }

    /// Lends one buffer of GPU memory to a process on this host, if it can be. The link lends a byte of
    /// the handle in its place.
    pub fn lend_device<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, buffer: Buffer) -> bool {
        self.export = device::export(buffer).map(Box::new);
        let proof = self.export.as_deref_mut().map(device::proof_in);
        proof.is_some_and(|proof| self.pin(outlet, &[proof], Purpose::Lend).is_ok())
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        if self.is_pinned() || self.export.is_some() {
            self.unpin();
        }
        self.offset = 0;
    }

    #[inline(never)]
    pub fn unpin(&mut self) {
        self.pins.clear();
        self.export = None;
    }

    #[inline(always)]
    pub fn is_pinned(&self) -> bool {
        !self.pins.is_empty()
    }

    /// The pinned buffers as the peer must name them.
    pub fn spans(&self, buffers: &[Buffer]) -> ArrayVec<Span, IOV_LIMIT> {
        let pinned = buffers.iter().zip(&self.pins).filter(|(buffer, _)| !buffer.is_empty());
        pinned.map(|(buffer, pin)| Span::new(buffer.address(), buffer.len() as u64, pin.keys.remote)).collect()
    }

    /// The next remote piece, of at most `most` bytes, or `None` at the end of `remote`.
    #[inline(always)]
    pub fn next_remote(&self, remote: &[Span], most: usize) -> Option<RemoteSpan> {
        let (index, offset) = memory::locate(remote.iter().map(|span| span.len.get() as usize), self.offset)?;
        let address = remote[index].address.get().wrapping_add(offset as u64);
        let mut len = remote[index].len.get() - offset as u64;
        if len > most as u64 {
            len = most as u64;
            len -= Some(address.wrapping_add(len) % BLOCK).filter(|&excess| excess < len).unwrap_or(0);
        }
        Some(RemoteSpan { address, len, key: remote[index].key.get() })
    }

    /// The next piece of both lists, or `None` at the end of either.
    #[inline(always)]
    pub fn next(&self, local: &[Buffer], remote: &[Span], most: usize) -> Option<(Segment, RemoteSpan)> {
        let remote = self.next_remote(remote, most)?;
        let (index, offset) = memory::locate(local.iter().map(Buffer::len), self.offset)?;
        let buffer = local[index].part(offset, remote.len as usize);
        Some((Segment { buffer, key: self.pins[index].keys.local }, RemoteSpan { len: buffer.len() as u64, ..remote }))
    }
}

#[inline(always)]
pub fn spans_len(spans: &[Span]) -> usize {
    match spans {
        [span] => span.len.get() as usize,
        _ => spans.iter().fold(0, |sum, span| sum.saturating_add(span.len.get() as usize)),
    }
}
