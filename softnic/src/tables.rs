//! The state of a context that its peers see. All zeros is valid for every type here.
//!
//! Raise `softnic_setup`'s layout number with any change.

use softnic_setup::port::{Gid, Path, Port};

use crate::abi::QpAttributes;
use crate::work::{Piece, Span};

pub const MAX_QPS: usize = 4096;
pub const MAX_CQS: usize = 4096;
pub const MAX_SRQS: usize = 1024;
pub const MAX_AHS: usize = 32768;
/// A key is 24 bits: this many of index, and a generation above.
pub const KEY_INDEX_BITS: u32 = 18;
pub const MAX_MRS: usize = 1 << KEY_INDEX_BITS;

#[repr(C)]
pub struct Tables {
    pub port: Port,
    pub open: bool,
    pub port_down: bool,
    pub fatal: bool,
    /// Counts freed rings, so that peers know when to unmap them.
    pub rings_freed: u64,
    /// One past the highest entries ever used, so that a scan touches few pages.
    pub qps_used: usize,
    pub ahs_used: usize,
    pub qps: [Qp; MAX_QPS],
    pub cqs: [Cq; MAX_CQS],
    pub srqs: [Srq; MAX_SRQS],
    pub ahs: [Ah; MAX_AHS],
    pub mrs: [Mr; MAX_MRS],
}

/// Where a queue lies in the context's file.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Ring {
    pub offset: u64,
    pub bytes: usize,
    /// The offset of the first entry, after the doorbell or the indices.
    pub start: usize,
    pub entries: u32,
    pub stride: u32,
}

impl Ring {
    pub fn entry(&self, count: u32) -> usize {
        self.start + (count & (self.entries - 1)) as usize * self.stride as usize
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Transport {
    #[default]
    Ud,
    Srd,
    Rc,
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Reset = 0,
    Init = 1,
    ReadyToReceive = 2,
    ReadyToSend = 3,
    Error = 6,
}

/// How libibverbs knows an object in an event, and how many events it was sent.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Subject {
    pub cookie: u64,
    pub events: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ReceiveQueue {
    pub ring: Ring,
    pub pd: u32,
    pub max_pieces: u32,
    pub taken: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Qp {
    pub live: bool,
    pub transport: Transport,
    pub state: State,
    pub unsolicited_writes: bool,
    pub has_srq: bool,
    pub has_received: bool,
    pub number: u32,
    pub pd: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub srq: u32,
    pub subject: Subject,
    pub queue: ReceiveQueue,
    pub attributes: QpAttributes,
}

/// A queue pair's place in the table, which is also its handle.
pub fn qp_slot(number: u32) -> usize {
    number as usize % MAX_QPS
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Srq {
    pub subject: Subject,
    pub queue: ReceiveQueue,
    pub limit: u32,
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Armed {
    #[default]
    No,
    ForSolicited,
    ForAny,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Cq {
    pub ring: Ring,
    pub subject: Subject,
    /// The completion channel's number, or 0.
    pub channel: u32,
    pub notifications: u32,
    /// Entries written to each sub-queue.
    pub produced: [u32; 2],
    pub sub_queues: u8,
    pub armed: Armed,
    pub doorbell_trapped: bool,
    /// Whether the program may be reading entries without telling the doorbell.
    pub may_read_silently: bool,
    pub reports_gid: bool,
    pub overrun: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ah {
    pub users: u32,
    pub pd: u32,
    pub path: Path,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Mr {
    /// The last key given out for this entry; it stays, so that the next one differs.
    pub key: u32,
    pub live: bool,
    pub pd: u32,
    pub access: u32,
    /// The address that requests use, and the one at which the owner has the memory.
    pub iova: u64,
    pub address: u64,
    pub length: u64,
}

impl Tables {
    /// Checks a piece's key, bounds and rights, and returns where its owner has it.
    pub fn resolve(&self, pd: u32, piece: &Piece, access: u32) -> Option<Span> {
        let mr = &self.mrs[piece.key as usize % MAX_MRS];
        if !mr.live || mr.key != piece.key || mr.pd != pd || mr.access & access != access {
            return None;
        }
        if piece.length == 0 {
            return Some(Span::default());
        }
        let (offset, length) = (piece.address.checked_sub(mr.iova)?, u64::from(piece.length));
        (offset.checked_add(length)? <= mr.length).then(|| Span { address: mr.address + offset, length })
    }

    pub fn find_ah(&self, pd: u32, gid: &Gid) -> Option<usize> {
        self.ahs[..self.ahs_used].iter().position(|ah| ah.users > 0 && ah.pd == pd && ah.path.dgid == *gid)
    }

    pub fn receive_queue(&mut self, qp: usize) -> &mut ReceiveQueue {
        let qp = &mut self.qps[qp];
        if qp.has_srq { &mut self.srqs[qp.srq as usize].queue } else { &mut qp.queue }
    }
}
