//! Checks a packet once. Each field is read once, by value, so bytes that change underneath are harmless.

use zerocopy::FromBytes;

use crate::header::*;
use crate::numbers::{RAW_ADDRESS_LEN, VERSION, flag, kind};

/// A whole message in one packet that wants no receipt: the common case, kept small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eager<'a> {
    pub id: u32,
    pub tag: Option<u64>,
    pub cq_data: Option<u64>,
    pub connection_id: Option<u32>,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender<'a> {
    pub connection_id: u32,
    /// The whole raw address, which requests carry until their sender has had a handshake.
    pub address: Option<&'a [u8]>,
}

/// Who a packet says that it is from, if it says.
pub fn sender(bytes: &[u8]) -> Option<Sender<'_>> {
    let identity = parse(bytes)?.identity;
    let address = if let Identity::Address(address) = identity { Some(&address[..]) } else { None };
    Some(Sender { connection_id: identity.connection_id()?, address })
}

/// A short cut. `None` leaves the packet to [`parse`].
#[inline(always)]
pub fn parse_eager(bytes: &[u8]) -> Option<Eager<'_>> {
    const TAGGED: u32 = 1;
    const FIXED: u32 = 0xffff & !TAGGED | (flag::RAW_ADDRESS as u32) << 16;
    let mut input = Input(bytes);
    let (base, id) = (input.u32()?, input.u32()?);
    if base & FIXED != u32::from(kind::EAGER_MESSAGE) | u32::from(VERSION) << 8 {
        return None;
    }
    let has = |flag: u16| base & u32::from(flag) << 16 != 0;
    let (tag, cq_data) = (input.u64_if(base & TAGGED != 0)?, input.u64_if(has(flag::CQ_DATA))?);
    let connection_id = if has(flag::CONNECTION_ID) { Some(input.u32()?) } else { None };
    Some(Eager { id, tag, cq_data, connection_id, payload: input.0 })
}

/// `None` if the packet is of another version or an unknown type, is cut short, or lists too many spans.
pub fn parse(bytes: &[u8]) -> Option<Packet<'_>> {
    parse_with(bytes, |packet| packet)
}

/// As [`parse`]. If `take` inlines, each kind of packet gets its own copy, and no header is put in memory.
#[inline(always)]
pub fn parse_with<'a, T>(bytes: &'a [u8], take: impl FnOnce(Packet<'a>) -> T) -> Option<T> {
    let mut input = Input(bytes);
    let base = input.u32()?;
    let (kind, version, flags) = (base as u8, (base >> 8) as u8, (base >> 16) as u16);
    macro_rules! take {
        ($family:ident) => {{
            let (header, identity) = $family(kind, flags, &mut input)?;
            Some(take(Packet { header, identity, payload: input.0 }))
        }};
    }
    match kind {
        _ if version != VERSION => None,
        kind::CTS_DATA => take!(data),
        kind::READ_RESPONSE | kind::ATOMIC_RESPONSE => take!(response),
        ..kind::EAGER_MESSAGE => take!(control),
        kind::EAGER_WRITE
        | kind::CTS_WRITE
        | kind::READ_WRITE
        | kind::RECEIPTED_EAGER_WRITE
        | kind::RECEIPTED_CTS_WRITE => take!(write),
        kind::SHORT_READ | kind::CTS_READ => take!(read),
        kind::WRITE_ATOMIC..=kind::COMPARE_ATOMIC | kind::RECEIPTED_WRITE_ATOMIC => take!(atomic),
        _ => take!(message),
    }
}

type Parsed<'a> = Option<(Header<'a>, Identity<'a>)>;

#[inline(always)]
fn message<'a>(kind: u8, flags: u16, input: &mut Input<'a>) -> Parsed<'a> {
    use MessageProtocol::*;
    // Untagged types are even below the receipted ones, and odd from there up.
    let tagged = (kind % 2 == 1) != (kind >= kind::RECEIPTED_EAGER_MESSAGE);
    let untagged = kind - u8::from(tagged);
    let id = input.u32()?;
    let mut source_count = 0;
    let mut protocol = match untagged {
        kind::EAGER_MESSAGE | kind::RECEIPTED_EAGER_MESSAGE => {
            Eager { receipt: input.padded_u32_if(untagged == kind::RECEIPTED_EAGER_MESSAGE)? }
        }
        kind::MEDIUM_MESSAGE | kind::RECEIPTED_MEDIUM_MESSAGE => {
            let receipt = input.padded_u32_if(untagged == kind::RECEIPTED_MEDIUM_MESSAGE)?;
            Medium { receipt, len: input.u64()?, offset: input.u64()? }
        }
        kind::CTS_MESSAGE | kind::RECEIPTED_CTS_MESSAGE => Cts {
            len: input.u64()?,
            send_id: input.padded_u32()?,
            receipt: untagged == kind::RECEIPTED_CTS_MESSAGE,
            after_nack: flags & flag::AFTER_NACK != 0,
        },
        kind::READ_MESSAGE | kind::RUNT_MESSAGE => {
            let (len, send_id) = (input.u64()?, input.u32()?);
            source_count = input.u32()?;
            let (offset, runt) = if untagged == kind::RUNT_MESSAGE { (input.u64()?, input.u64()?) } else { (0, 0) };
            Read { len, send_id, sources: &[], runt, offset }
        }
        _ => return None,
    };
    let tag = input.u64_if(tagged)?;
    let (identity, cq_data) = input.options(flags)?;
    if let Read { sources, .. } = &mut protocol {
        *sources = input.spans(source_count)?;
    }
    Some((Header::Message(Message { id, tag, cq_data, protocol }), identity))
}

#[inline(always)]
fn write<'a>(kind: u8, flags: u16, input: &mut Input<'a>) -> Parsed<'a> {
    use WriteProtocol::*;
    let target_count = input.u32()?;
    let mut source_count = 0;
    let mut protocol = match kind {
        kind::CTS_WRITE | kind::RECEIPTED_CTS_WRITE => {
            Cts { len: input.u64()?, send_id: input.padded_u32()?, receipt: kind == kind::RECEIPTED_CTS_WRITE }
        }
        kind::READ_WRITE => {
            let (len, send_id) = (input.u64()?, input.u32()?);
            source_count = input.u32()?;
            Read { len, send_id, sources: &[] }
        }
        _ => Eager { receipt: input.padded_u32_if(kind == kind::RECEIPTED_EAGER_WRITE)? },
    };
    let targets = input.spans(target_count)?;
    let (identity, cq_data) = input.options(flags)?;
    if let Read { sources, .. } = &mut protocol {
        *sources = input.spans(source_count)?;
    }
    Some((Header::Write(Write { targets, cq_data, protocol }), identity))
}

#[inline(always)]
fn read<'a>(kind: u8, flags: u16, input: &mut Input<'a>) -> Parsed<'a> {
    let (target_count, len, receive_id, window) = (input.u32()?, input.u64()?, input.u32()?, input.u32()?);
    let targets = input.spans(target_count)?;
    let window = (kind == kind::CTS_READ).then_some(window);
    Some((Header::Read(Read { targets, len, receive_id, window }), input.options(flags)?.0))
}

#[inline(always)]
fn atomic<'a>(kind: u8, flags: u16, input: &mut Input<'a>) -> Parsed<'a> {
    let (id, target_count, datatype, op) = (input.u32()?, input.u32()?, input.u32()?, input.u32()?);
    let reply = match (kind, input.u32()?) {
        (kind::FETCH_ATOMIC, receive_id) => AtomicReply::Fetch { receive_id },
        (kind::COMPARE_ATOMIC, receive_id) => AtomicReply::Compare { receive_id },
        (kind::RECEIPTED_WRITE_ATOMIC, send_id) => AtomicReply::Receipt { send_id },
        _ => AtomicReply::None,
    };
    let targets = input.spans(target_count)?;
    let (identity, cq_data) = input.options(flags)?;
    Some((Header::Atomic(Atomic { id, targets, datatype, op, cq_data, reply }), identity))
}

/// The payload's length is always the rest of the packet, so the fields that repeat it are skipped.
#[inline(always)]
fn data<'a>(_kind: u8, flags: u16, input: &mut Input<'a>) -> Parsed<'a> {
    let (receive_id, _len, offset) = (input.u32()?, input.u64()?, input.u64()?);
    let connection = input.padded_u32_if(flags & flag::CONNECTION_ID != 0)?;
    Some((Header::Data { receive_id, offset }, connection.map_or(Identity::Anonymous, Identity::Connection)))
}

#[inline(always)]
fn response<'a>(kind: u8, flags: u16, input: &mut Input<'a>) -> Parsed<'a> {
    let (connection, first, second, _len) = (input.u32()?, input.u32()?, input.u32()?, input.u64()?);
    let header = match kind {
        kind::READ_RESPONSE => Header::ReadResponse { receive_id: first, send_id: second },
        _ => Header::AtomicResponse { receive_id: second },
    };
    Some((header, replier(flags, connection)))
}

#[inline(always)]
fn control<'a>(kind: u8, flags: u16, input: &mut Input<'a>) -> Parsed<'a> {
    let (control, connection) = match kind {
        kind::HANDSHAKE => {
            let words = (input.u32()? as usize).saturating_sub(3);
            let features = Features::from_bits_retain(Input(input.take(words * 8)?).u64().unwrap_or(0));
            let connection = input.padded_u32_if(flags & flag::CONNECTION_ID != 0)?.unwrap_or(0);
            input.u64_if(flags & flag::HOST_ID != 0)?;
            let device_version = input.padded_u32_if(flags & flag::DEVICE_VERSION != 0)?.unwrap_or(0);
            (Control::Handshake(Handshake { features, device_version }), connection)
        }
        kind::CTS => {
            let (connection, send_id, receive_id, window) = (input.u32()?, input.u32()?, input.u32()?, input.u64()?);
            let for_read = flags & flag::CTS_FOR_READ != 0;
            (Control::ClearToSend { send_id, receive_id, window, for_read }, connection)
        }
        kind::END_OF_READ | kind::READ_NACK | kind::RECEIPT | kind::ABORT => {
            let (first, second, connection) = (input.u32()?, input.u32()?, input.u32()?);
            let control = match kind {
                kind::END_OF_READ => Control::EndOfRead { send_id: first, receive_id: second },
                kind::READ_NACK => Control::ReadNack { send_id: first, receive_id: second },
                kind::RECEIPT => Control::Receipt { send_id: first, message_id: second },
                _ => {
                    let transfer = match flags & !flag::CONNECTION_ID {
                        flag::ABORT_SEND => Transfer::Send(first),
                        flag::ABORT_MESSAGE => Transfer::Message(first),
                        flag::ABORT_LOAN => Transfer::Loan(first),
                        _ => Transfer::Receive(first),
                    };
                    Control::Abort { transfer, errno: second }
                }
            };
            (control, connection)
        }
        _ => return None,
    };
    Some((Header::Control(control), replier(flags, connection)))
}

/// A reply's field for the connection id is padding unless a flag says otherwise.
#[inline(always)]
fn replier(flags: u16, connection: u32) -> Identity<'static> {
    if flags & flag::CONNECTION_ID != 0 { Identity::Connection(connection) } else { Identity::Anonymous }
}

/// Each reader gives `None` if the packet ends first.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    #[inline(always)]
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Option<&'a [u8; N]> {
        let field;
        (field, self.0) = self.0.split_first_chunk()?;
        Some(field)
    }

    #[inline(always)]
    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(*self.array()?))
    }

    #[inline(always)]
    fn u64(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.array()?))
    }

    #[inline(always)]
    fn u64_if(&mut self, present: bool) -> Option<Option<u64>> {
        if present { self.u64().map(Some) } else { Some(None) }
    }

    /// A word, and four bytes after it that do not matter.
    #[inline(always)]
    fn padded_u32(&mut self) -> Option<u32> {
        Some(self.u64()? as u32)
    }

    #[inline(always)]
    fn padded_u32_if(&mut self, present: bool) -> Option<Option<u32>> {
        if present { self.padded_u32().map(Some) } else { Some(None) }
    }

    #[inline(always)]
    fn spans(&mut self, count: u32) -> Option<&'a [Span]> {
        if count as usize > MAX_SPANS {
            return None;
        }
        <[Span]>::ref_from_bytes(self.take(count as usize * size_of::<Span>())?).ok()
    }

    /// A request's optional headers (section 3.1).
    #[inline(always)]
    fn options(&mut self, flags: u16) -> Option<(Identity<'a>, Option<u64>)> {
        let mut identity = Identity::Anonymous;
        if flags & flag::RAW_ADDRESS != 0 {
            let len = self.u32()? as usize;
            identity = Identity::Address(self.take(len)?.first_chunk::<RAW_ADDRESS_LEN>()?);
        }
        let cq_data = self.u64_if(flags & flag::CQ_DATA != 0)?;
        if flags & flag::CONNECTION_ID != 0 {
            let id = self.u32()?;
            if flags & flag::RAW_ADDRESS == 0 {
                identity = Identity::Connection(id);
            }
        }
        Some((identity, cq_data))
    }
}
