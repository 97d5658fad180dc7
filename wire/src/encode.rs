//! Lays headers out. Everything inlines, so a header whose shape is known costs only its stores.

use zerocopy::IntoBytes;

use crate::header::*;
use crate::numbers::{CREDIT_REQUEST, RAW_ADDRESS_LEN, RAW_ADDRESS_PADDING, VERSION, flag, kind};

impl Header<'_> {
    #[inline(always)]
    pub fn encoded_len(&self, identity: Identity<'_>) -> usize {
        let mut len = 0;
        self.lay_out(identity, 0, &mut len);
        len
    }

    /// Writes the header of a packet with `payload_len` more bytes, and returns the rest of `out`.
    ///
    /// # Panics
    /// If `out` is shorter than [`Self::encoded_len`].
    #[inline(always)]
    pub fn encode<'o>(&self, identity: Identity<'_>, payload_len: usize, mut out: &'o mut [u8]) -> &'o mut [u8] {
        self.lay_out(identity, payload_len as u64, &mut out);
        out
    }

    #[inline(always)]
    fn lay_out(&self, identity: Identity<'_>, payload_len: u64, out: &mut impl Output) {
        let connection = identity.connection_id();
        match *self {
            Self::Message(ref message) => message.lay_out(identity, out),
            Self::Write(ref write) => write.lay_out(identity, out),
            Self::Read(ref read) => read.lay_out(identity, out),
            Self::Atomic(ref atomic) => atomic.lay_out(identity, out),
            Self::Control(control) => control.lay_out(connection, out),
            Self::Data { receive_id, offset } => {
                out.reply(kind::CTS_DATA, 0, connection).u32(receive_id).u64(payload_len).u64(offset);
                if let Some(id) = connection {
                    out.u32(id).u32(0);
                }
            }
            Self::ReadResponse { receive_id, send_id } => {
                out.reply(kind::READ_RESPONSE, 0, connection).id(connection);
                out.u32(receive_id).u32(send_id).u64(payload_len);
            }
            Self::AtomicResponse { receive_id } => {
                out.reply(kind::ATOMIC_RESPONSE, 0, connection).id(connection).u32(0).u32(receive_id).u64(payload_len);
            }
        }
    }
}

impl Message<'_> {
    #[inline(always)]
    fn lay_out(&self, identity: Identity<'_>, out: &mut impl Output) {
        use MessageProtocol::*;
        let (untagged, flags) = match self.protocol {
            Eager { receipt: None } => (kind::EAGER_MESSAGE, 0),
            Eager { .. } => (kind::RECEIPTED_EAGER_MESSAGE, 0),
            Medium { receipt: None, .. } => (kind::MEDIUM_MESSAGE, 0),
            Medium { .. } => (kind::RECEIPTED_MEDIUM_MESSAGE, 0),
            Cts { receipt, after_nack, .. } => (
                if receipt { kind::RECEIPTED_CTS_MESSAGE } else { kind::CTS_MESSAGE },
                if after_nack { flag::AFTER_NACK } else { 0 },
            ),
            Read { runt: 0, .. } => (kind::READ_MESSAGE, 0),
            Read { .. } => (kind::RUNT_MESSAGE, 0),
        };
        let flags = flags | flag::MESSAGE | if self.tag.is_some() { flag::TAGGED } else { 0 };
        out.request(untagged + u8::from(self.tag.is_some()), flags, identity, self.cq_data).u32(self.id);
        match self.protocol {
            Eager { receipt } => out.receipt(receipt),
            Medium { len, offset, receipt } => out.receipt(receipt).u64(len).u64(offset),
            Cts { len, send_id, .. } => out.u64(len).u32(send_id).u32(CREDIT_REQUEST),
            Read { len, send_id, sources, runt: 0, .. } => out.u64(len).u32(send_id).count(sources),
            Read { len, send_id, sources, runt, offset } => {
                out.u64(len).u32(send_id).count(sources).u64(offset).u64(runt)
            }
        };
        if let Some(tag) = self.tag {
            out.u64(tag);
        }
        out.options(identity, self.cq_data);
        if let Read { sources, .. } = self.protocol {
            out.spans(sources);
        }
    }
}

impl Write<'_> {
    #[inline(always)]
    fn lay_out(&self, identity: Identity<'_>, out: &mut impl Output) {
        use WriteProtocol::*;
        let kind = match self.protocol {
            Eager { receipt: None } => kind::EAGER_WRITE,
            Eager { .. } => kind::RECEIPTED_EAGER_WRITE,
            Cts { receipt: false, .. } => kind::CTS_WRITE,
            Cts { .. } => kind::RECEIPTED_CTS_WRITE,
            Read { .. } => kind::READ_WRITE,
        };
        out.request(kind, 0, identity, self.cq_data).count(self.targets);
        match self.protocol {
            Eager { receipt } => out.receipt(receipt),
            Cts { len, send_id, .. } => out.u64(len).u32(send_id).u32(CREDIT_REQUEST),
            Read { len, send_id, sources } => out.u64(len).u32(send_id).count(sources),
        };
        out.spans(self.targets).options(identity, self.cq_data);
        if let Read { sources, .. } = self.protocol {
            out.spans(sources);
        }
    }
}

impl Read<'_> {
    #[inline(always)]
    fn lay_out(&self, identity: Identity<'_>, out: &mut impl Output) {
        let kind = if self.window.is_some() { kind::CTS_READ } else { kind::SHORT_READ };
        out.request(kind, 0, identity, None).count(self.targets).u64(self.len).u32(self.receive_id);
        // Upstream takes a short read's window from what the protocol's text calls padding.
        out.u32(self.window.unwrap_or(self.len as u32)).spans(self.targets).options(identity, None);
    }
}

impl Atomic<'_> {
    #[inline(always)]
    fn lay_out(&self, identity: Identity<'_>, out: &mut impl Output) {
        let (kind, reply_id) = match self.reply {
            AtomicReply::None => (kind::WRITE_ATOMIC, 0),
            AtomicReply::Receipt { send_id } => (kind::RECEIPTED_WRITE_ATOMIC, send_id),
            AtomicReply::Fetch { receive_id } => (kind::FETCH_ATOMIC, receive_id),
            AtomicReply::Compare { receive_id } => (kind::COMPARE_ATOMIC, receive_id),
        };
        out.request(kind, flag::ATOMIC, identity, self.cq_data).u32(self.id).count(self.targets);
        out.u32(self.datatype).u32(self.op).u32(reply_id).spans(self.targets);
        out.options(identity, self.cq_data);
    }
}

impl Control {
    #[inline(always)]
    fn lay_out(self, connection: Option<u32>, out: &mut impl Output) {
        match self {
            Self::Handshake(Handshake { features, device_version }) => {
                // One word of features, plus the 3 that the field adds for history's sake.
                out.reply(kind::HANDSHAKE, flag::DEVICE_VERSION, connection).u32(4).u64(features.bits());
                if let Some(id) = connection {
                    out.u32(id).u32(0);
                }
                out.u32(device_version).u32(0)
            }
            Self::ClearToSend { send_id, receive_id, window, for_read } => {
                let flags = if for_read { flag::CTS_FOR_READ } else { 0 };
                out.reply(kind::CTS, flags, connection).id(connection).u32(send_id).u32(receive_id).u64(window)
            }
            Self::EndOfRead { send_id, receive_id } => {
                out.short(kind::END_OF_READ, 0, [send_id, receive_id], connection)
            }
            Self::ReadNack { send_id, receive_id } => out.short(kind::READ_NACK, 0, [send_id, receive_id], connection),
            Self::Receipt { send_id, message_id } => out.short(kind::RECEIPT, 0, [send_id, message_id], connection),
            Self::Abort { transfer, errno } => {
                let (flags, id) = match transfer {
                    Transfer::Send(id) => (flag::ABORT_SEND, id),
                    Transfer::Message(id) => (flag::ABORT_MESSAGE, id),
                    Transfer::Loan(id) => (flag::ABORT_LOAN, id),
                    Transfer::Receive(id) => (0, id),
                };
                out.short(kind::ABORT, flags, [id, errno], connection)
            }
        };
    }
}

/// Somewhere for fields to go: a buffer, or a count of their bytes.
trait Output: Sized {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self;

    #[inline(always)]
    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    #[inline(always)]
    fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    #[inline(always)]
    fn count(&mut self, spans: &[Span]) -> &mut Self {
        self.u32(spans.len() as u32)
    }

    /// One at a time, since a list is too short to be worth a call to `memcpy`.
    #[inline(always)]
    fn spans(&mut self, spans: &[Span]) -> &mut Self {
        for span in spans {
            self.bytes(span.as_bytes());
        }
        self
    }

    /// A connection id in a field that is padding without one.
    #[inline(always)]
    fn id(&mut self, connection: Option<u32>) -> &mut Self {
        self.u32(connection.unwrap_or(0))
    }

    #[inline(always)]
    fn receipt(&mut self, send_id: Option<u32>) -> &mut Self {
        match send_id {
            Some(id) => self.u32(id).u32(0),
            None => self,
        }
    }

    /// The base header (table 1.3).
    #[inline(always)]
    fn base(&mut self, kind: u8, flags: u16) -> &mut Self {
        self.u32(u32::from(kind) | u32::from(VERSION) << 8 | u32::from(flags) << 16)
    }

    #[inline(always)]
    fn reply(&mut self, kind: u8, flags: u16, connection: Option<u32>) -> &mut Self {
        self.base(kind, flags | if connection.is_some() { flag::CONNECTION_ID } else { 0 })
    }

    #[inline(always)]
    fn short(&mut self, kind: u8, flags: u16, words: [u32; 2], connection: Option<u32>) -> &mut Self {
        self.reply(kind, flags, connection).u32(words[0]).u32(words[1]).id(connection)
    }

    #[inline(always)]
    fn request(&mut self, kind: u8, flags: u16, identity: Identity<'_>, cq_data: Option<u64>) -> &mut Self {
        let named = match identity {
            Identity::Anonymous => 0,
            Identity::Connection(_) => flag::CONNECTION_ID,
            Identity::Address(_) => flag::RAW_ADDRESS,
        };
        self.base(kind, flags | named | if cq_data.is_some() { flag::CQ_DATA } else { 0 })
    }

    /// A request's optional headers (section 3.1).
    #[inline(always)]
    fn options(&mut self, identity: Identity<'_>, cq_data: Option<u64>) -> &mut Self {
        if let Identity::Address(address) = identity {
            self.u32((RAW_ADDRESS_LEN + RAW_ADDRESS_PADDING) as u32).bytes(address).bytes(&[0; RAW_ADDRESS_PADDING]);
        }
        if let Some(data) = cq_data {
            self.u64(data);
        }
        if let Identity::Connection(id) = identity {
            self.u32(id);
        }
        self
    }
}

impl Output for usize {
    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        *self += bytes.len();
        self
    }
}

impl Output for &mut [u8] {
    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        let (field, rest) = std::mem::take(self).split_at_mut(bytes.len());
        field.copy_from_slice(bytes);
        *self = rest;
        self
    }
}
