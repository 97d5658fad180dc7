//! A request on its way: the sender's own checks, and what the target is told.

use softnic_setup::Options;
use softnic_setup::fault::Class;

use crate::abi::access;
use crate::memory::Placement;
use crate::region::Locked;
use crate::send::SendQueue;
use crate::tables::{State, Transport, qp_slot};
use crate::work::{Operation, Request, Sender, Span, Spans, Status};
use crate::{efa, ib};

const MAX_DATAGRAM: u32 = 4096;
pub const PSN_MASK: u32 = 0xff_ffff;

/// A request whose sender's side has been checked.
pub struct Packet<'a> {
    pub request: &'a Request,
    pub local: Spans,
    pub sender: Sender,
    pub transport: Transport,
    pub to_qp: u32,
    pub qkey: u32,
    pub psn: u32,
    pub mtu: u8,
    pub unsolicited_writes: bool,
    pub placement: Placement,
}

impl Packet<'_> {
    /// The sequence number of the packet that follows this request's.
    pub fn next_psn(&self) -> u32 {
        self.psn.wrapping_add(self.request.length().div_ceil(128 << self.mtu).max(1) as u32) & PSN_MASK
    }
}

impl SendQueue {
    /// Makes the sender's own checks.
    pub fn packet<'a>(&self, context: &Locked, request: &'a Request, options: &Options) -> Result<Packet<'a>, Status> {
        let tables = &*context.tables;
        let qp = &tables.qps[qp_slot(self.number)];
        if qp.state == State::Error {
            return Err(Status::FLUSHED);
        }
        if request.defect != Status::OK {
            return Err(request.defect);
        }
        let (path, to_qp) = if self.transport == Transport::Rc {
            (qp.attributes.path, qp.attributes.peer_qp)
        } else {
            let ah = tables.ahs.get(request.to.ah as usize).filter(|ah| ah.users > 0 && ah.pd == qp.pd);
            (ah.ok_or(Status::BAD_AH)?.path, request.to.qp)
        };
        let lengths = match (self.transport, request.operation.class()) {
            (Transport::Ud, _) => 0..=MAX_DATAGRAM,
            (Transport::Srd, Class::Send) => 0..=efa::MAX_MESSAGE,
            (Transport::Srd, _) => 0..=efa::MAX_RDMA,
            (Transport::Rc, Class::Atomic) => 8..=8,
            (Transport::Rc, _) => 0..=ib::MAX_MESSAGE,
        };
        if !u32::try_from(request.length()).is_ok_and(|length| lengths.contains(&length)) {
            return Err(Status::BAD_LENGTH);
        }
        let fetches = request.operation.fetches();
        if fetches && self.transport == Transport::Rc && qp.attributes.max_reads_out == 0 {
            return Err(Status::UNSUPPORTED);
        }
        let right = if fetches { access::LOCAL_WRITE } else { 0 };
        let local = request.pieces.iter().map(|piece| tables.resolve(qp.pd, piece, right));
        let mut local: Spans = local.collect::<Option<_>>().ok_or(Status::BAD_LOCAL_KEY)?;
        if !request.inline.is_empty() {
            local.push(Span::of(&request.inline));
        }
        // On InfiniBand a key with its top bit set stands for the queue pair's own.
        let own_qkey = !context.is_efa() && request.to.qkey >> 31 != 0;
        Ok(Packet {
            request,
            local,
            sender: Sender { port: tables.port, path, qp: self.number },
            transport: self.transport,
            to_qp,
            qkey: if own_qkey { qp.attributes.qkey } else { request.to.qkey },
            psn: qp.attributes.send_psn,
            mtu: qp.attributes.mtu,
            unsolicited_writes: qp.unsolicited_writes,
            placement: match request.operation {
                _ if options.in_order => Placement::InOrder,
                Operation::Write if options.scramble => Placement::Scrambled,
                _ => Placement::Any,
            },
        })
    }
}

/// The 40 bytes with which a datagram's buffer begins. They mean nothing unless the path is global.
pub fn route_header(packet: &Packet) -> [u8; 40] {
    let Sender { port, path, .. } = &packet.sender;
    let Some(source) = port.source(path).filter(|_| path.global()) else { return [0xa5; 40] };
    let mut header = [0; 40];
    let length = packet.request.length() as u16;
    if source.roce_v2 && source.is_ipv4() {
        const UDP: u8 = 17;
        let [length_high, length_low] = length.to_be_bytes();
        header[20..30].copy_from_slice(&[
            0x45,
            path.traffic_class,
            length_high,
            length_low,
            0,
            0,
            0x40,
            0,
            path.hop_limit,
            UDP,
        ]);
        header[32..36].copy_from_slice(&source.gid[12..]);
        header[36..].copy_from_slice(&path.dgid[12..]);
        let sum: u32 = header.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
        header[30..32].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    } else {
        let first_word = 6 << 28 | u32::from(path.traffic_class) << 20 | path.flow_label & 0xf_ffff;
        header[..4].copy_from_slice(&first_word.to_be_bytes());
        header[4..6].copy_from_slice(&length.to_be_bytes());
        header[6..8].copy_from_slice(&[if source.roce_v2 { 17 } else { 0x1b }, path.hop_limit]);
        header[8..24].copy_from_slice(&source.gid);
        header[24..].copy_from_slice(&path.dgid);
    }
    header
}
